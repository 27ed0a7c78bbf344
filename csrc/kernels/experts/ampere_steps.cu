// The products of sm_80 with the activation, or its gradient, in their epilogue.
#include "kernels/experts/ampere.cuh"

namespace pmd {

void MultiplyOnAmpere(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                      const ActivationStep& step) {
  VisitBucket<0, 1>(IsGated(step.kind), [&](auto gated) {
    ampere::Multiply<Form::kRows>(ctx, product, schedule,
                                  ActivateSums<decltype(gated)::value>{{}, step});
  });
}

void MultiplyOnAmpere(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                      const GradientStep& step) {
  VisitBucket<0, 1>(IsGated(step.kind), [&](auto gated) {
    ampere::Multiply<Form::kRowsTransposed>(ctx, product, schedule,
                                            DifferentiateSums<decltype(gated)::value>{step});
  });
}

}  // namespace pmd
