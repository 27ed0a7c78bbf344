// Hopper's first product of the forward pass, with the activation in its epilogue.
#include "kernels/experts/hopper.cuh"

namespace pmd {

void MultiplyOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                      const ActivationStep& step) {
  if (IsGated(step.kind))
    return LaunchForward(ctx, product, schedule, ActivateSums<true>{{}, step});
  LaunchForward(ctx, product, schedule, ActivateSums<false>{{}, step});
}

}  // namespace pmd
