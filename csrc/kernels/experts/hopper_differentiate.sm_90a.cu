// Hopper's first product of the backward pass, with the activation's gradient in its epilogue.
#include "kernels/experts/hopper.cuh"

namespace pmd {

void MultiplyOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                      const GradientStep& step) {
  constexpr Form kForm = Form::kRowsTransposed;
  if (IsGated(step.kind)) {
    return LaunchOnHopper<kForm, false>(ctx, product, schedule, DifferentiateSums<true>{step});
  }
  LaunchOnHopper<kForm, false>(ctx, product, schedule, DifferentiateSums<false>{step});
}

}  // namespace pmd
