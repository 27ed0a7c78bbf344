// The products of sm_80 with nothing but a bias after them.
#include "kernels/experts/ampere.cuh"

namespace pmd {

// What counts is what the code was compiled for: older PTX may run on a newer GPU.
bool HasAmpereKernels() {
  cudaFuncAttributes code{};
  CheckCuda(cudaFuncGetAttributes(&code, ampere::Kernel<BFloat16, Form::kRows, StoreSums>),
            "loading the kernels for this GPU");
  return code.ptxVersion >= 80;
}

void MultiplyOnAmpere(const CudaContext& ctx, const Product& product, const Schedule& schedule) {
  VisitForm(product.form, [&](auto form) {
    ampere::Multiply<decltype(form)::value>(ctx, product, schedule, StoreSums{});
  });
}

}  // namespace pmd
