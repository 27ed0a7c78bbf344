// The logits of a bfloat16 x, and their gradients, on the tensor cores of sm_80 and later.
//
// A float32 is exactly the sum of three bfloat16 terms, and the product of two bfloat16 values is
// exact in float32. So three bfloat16 products with float32 sums are a true float32 product.
#include "kernels/router/results.cuh"
#include "kernels/router/term_products.h"

namespace pmd::router {
namespace {

constexpr int kFewTokens = 64;  // up to here the plain kernel, which needs no split, is used
constexpr int kThreads = 256;

// Takes the leading bfloat16 term off `rest`. An infinity or a NaN goes into it whole.
__device__ __forceinline__ uint32_t TakeTerm(float& rest) {
  BFloat16 term = Narrow<BFloat16>(rest);
  if (IsFinite(rest) && !IsFinite(Widen(term))) --term.bits;  // it was rounded up to infinity
  rest = IsFinite(rest) ? rest - Widen(term) : 0.0f;
  return term.bits;
}

// A thread writes two neighbouring values of each term. Columns past `columns` are zeros.
__global__ void SplitKernel(Floats from, int columns, Terms to) {
  const int64_t pairs = to.rows * to.width / 2;
  const int64_t pair = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t row = 2 * pair / to.width, column = 2 * pair - row * to.width;
  WaitForPriorKernel();
  ReleaseNextKernel();
  if (pair >= pairs) return;
  float first = column < columns ? from.Load<float>(row * columns + column) : 0.0f;
  float second = column + 1 < columns ? from.Load<float>(row * columns + column + 1) : 0.0f;
  uint32_t* words = reinterpret_cast<uint32_t*>(const_cast<BFloat16*>(to.data));
  for (int term = 0; term < to.count; ++term) {
    words[term * pairs + pair] = TakeTerm(first) | TakeTerm(second) << 16;
  }
}

Terms Split(const CudaContext& ctx, Floats matrix, int64_t rows, int columns, int num_terms) {
  const int64_t width = RoundUp(columns, kChunk);
  if (matrix.type == FloatType::kBFloat16 && CommonAlignment(matrix.data, 2 * columns) == 16) {
    return {static_cast<const BFloat16*>(matrix.data), rows, width, 1};
  }
  const Terms terms{ctx.Scratch<BFloat16>(num_terms * rows * width), rows, width, num_terms};
  Launch(ctx, SplitKernel, {CeilDiv(rows * width / 2, kThreads), kThreads}, matrix, columns, terms);
  return terms;
}

Terms TermsOfX(const LogitsArgs& args) {
  return {static_cast<const BFloat16*>(args.x.data), args.num_tokens, args.hidden, 1};
}

Terms TermsOfWeight(const CudaContext& ctx, const LogitsArgs& args, int most) {
  const int count = args.weight.type == FloatType::kBFloat16 ? 1 : most;
  return Split(ctx, args.weight, args.hidden, args.num_experts, count);
}

TermProducts ProductsFor(const CudaContext& ctx, const LogitsArgs& args) {
#ifdef PMD_WITH_SM_90A
  // With few experts most of a Hopper tile would be empty. TMA's coordinates have 32 bits.
  if (TraitsOf(ctx).runs_sm_90a && args.num_experts > 32 &&
      Max<int64_t>(args.num_tokens, args.hidden) < 1 << 30)
    return HopperProducts();
#endif
  return AmpereProducts();
}

// Asks what the code was compiled for: PTX for an older GPU has no products, wherever it runs.
bool HasTensorCores(const CudaContext& ctx) {
  thread_local int device = -1;
  thread_local bool answer = false;
  if (device != ctx.device) {
    cudaFuncAttributes code{};
    CheckCuda(cudaFuncGetAttributes(&code, SplitKernel), "loading the kernels for this GPU");
    answer = code.ptxVersion >= 80;
    device = ctx.device;
  }
  return answer;
}

}  // namespace

bool FitsTensorCores(const CudaContext& ctx, const LogitsArgs& args) {
  return args.x.type == FloatType::kBFloat16 && args.num_tokens > kFewTokens &&
         CommonAlignment(args.x.data, args.hidden * sizeof(BFloat16)) == 16 && HasTensorCores(ctx);
}

void LogitsOnTensorCores(const CudaContext& ctx, const LogitsArgs& args) {
  ProductsFor(ctx, args).logits(ctx, LogitsProduct(args), TermsOfX(args),
                                TermsOfWeight(ctx, args, kExactTerms));
}

void LogitsGradOnTensorCores(const CudaContext& ctx, const LogitsGradArgs& args) {
  const TermProducts products = ProductsFor(ctx, args);
  const Terms grad = Split(ctx, args.logits, args.num_tokens, args.num_experts, kExactTerms);
  products.weight_grad(ctx, WeightGradProduct(args), TermsOfX(args), grad);
  products.x_grad(ctx, XGradProduct(args), grad, TermsOfWeight(ctx, args, kXGradTerms));
}

}  // namespace pmd::router
