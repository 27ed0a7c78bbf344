// Hopper's float8 products with the activation, or its gradient, in their epilogues.
#include "kernels/experts/float8/hopper.cuh"

namespace pmd {

constexpr Form kForm = Form::kRowsTransposed;

void MultiplyOnHopper(const CudaContext& ctx, const Float8Product& product,
                      const Schedule& schedule, const ActivationStep& step) {
  if (IsGated(step.kind)) {
    return LaunchFloat8<kForm>(ctx, product, schedule, ActivateSums<true>{{}, step});
  }
  LaunchFloat8<kForm>(ctx, product, schedule, ActivateSums<false>{{}, step});
}

void MultiplyOnHopper(const CudaContext& ctx, const Float8Product& product,
                      const Schedule& schedule, const GradientStep& step) {
  if (IsGated(step.kind)) {
    return LaunchFloat8<kForm>(ctx, product, schedule, DifferentiateSums<true>{step});
  }
  LaunchFloat8<kForm>(ctx, product, schedule, DifferentiateSums<false>{step});
}

}  // namespace pmd
