// Hopper's float8 products with nothing but a bias after them.
#include "kernels/experts/float8/hopper.cuh"

namespace pmd {

void MultiplyOnHopper(const CudaContext& ctx, const Float8Product& product,
                      const Schedule& schedule) {
  if (product.form == Form::kWeights) {
    return LaunchFloat8<Form::kWeights>(ctx, product, schedule, StoreSums{});
  }
  LaunchFloat8<Form::kRowsTransposed>(ctx, product, schedule, StoreSums{});
}

}  // namespace pmd
