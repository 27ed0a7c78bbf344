// Hopper's products with nothing but a bias after them. Each epilogue has a file of its own, so
// that they compile side by side.
#include "kernels/experts/hopper.cuh"

namespace pmd {

void MultiplyOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule) {
  switch (product.form) {
    case Form::kRows:
      return LaunchForward(ctx, product, schedule, StoreSums{});
    case Form::kRowsTransposed:
      return LaunchOnHopper<Form::kRowsTransposed, false>(ctx, product, schedule, StoreSums{});
    case Form::kWeights:
      return LaunchOnHopper<Form::kWeights, false>(ctx, product, schedule, StoreSums{});
  }
}

}  // namespace pmd
