// The logits of a bfloat16 x, and their gradients, on the tensor cores of sm_80 and later.
//
// A float32 is exactly the sum of three bfloat16 terms, and the product of two bfloat16 values is
// exact in float32. So three bfloat16 products with float32 sums are a true float32 product.
#include <cfloat>

#include "kernels/router/tiles.cuh"

namespace pmd::router {
namespace {

constexpr int kFewTokens = 64;  // up to here the plain kernel, which needs no split, is used
constexpr int kExactTerms = 3;
// A warp computes 64 x 32 results, as 4 x 4 products of 16 x 8.
constexpr int kWarpRows = 64, kWarpColumns = 32;
constexpr int kDown = kWarpRows / 16, kAcross = kWarpColumns / 8;
using WarpSums = float[kDown][kAcross][4];

__device__ __forceinline__ bool IsFinite(float value) { return fabsf(value) <= FLT_MAX; }

// Takes the leading bfloat16 term off `rest`. An infinity or a NaN goes into it whole.
__device__ __forceinline__ uint32_t TakeTerm(float& rest) {
  BFloat16 term = Narrow<BFloat16>(rest);
  if (IsFinite(rest) && !IsFinite(Widen(term))) --term.bits;  // it was rounded up to infinity
  rest = IsFinite(rest) ? rest - Widen(term) : 0.0f;
  return term.bits;
}

// A thread writes two neighbouring values of each term. Columns past `columns` are zeros.
__global__ void SplitKernel(Floats from, int columns, Terms to, int num_terms) {
  const int64_t pairs = to.rows * to.width / 2;
  const int64_t pair = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t row = 2 * pair / to.width, column = 2 * pair - row * to.width;
  WaitForPriorKernel();
  ReleaseNextKernel();
  if (pair >= pairs) return;
  float first = column < columns ? from.Load<float>(row * columns + column) : 0.0f;
  float second = column + 1 < columns ? from.Load<float>(row * columns + column + 1) : 0.0f;
  uint32_t* words = reinterpret_cast<uint32_t*>(const_cast<BFloat16*>(to.data));
  for (int term = 0; term < num_terms; ++term) {
    words[term * pairs + pair] = TakeTerm(first) | TakeTerm(second) << 16;
  }
}

Terms Split(const CudaContext& ctx, Floats matrix, int64_t rows, int columns, int num_terms) {
  const int64_t width = RoundUp(columns, kChunk);
  if (matrix.type == FloatType::kBFloat16 && CommonAlignment(matrix.data, 2 * columns) == 16) {
    return {static_cast<const BFloat16*>(matrix.data), rows, width};
  }
  const Terms terms{ctx.Scratch<BFloat16>(num_terms * rows * width), rows, width};
  Launch(ctx, SplitKernel, {CeilDiv(rows * width / 2, kMmaThreads), kMmaThreads}, matrix, columns,
         terms, num_terms);
  return terms;
}

// x, or its transpose, times a matrix of kTerms terms.
template <int kTerms, bool kTransposed>
struct Exact {
  static constexpr int kRows = 256, kColumns = 64;
  using ATile = Tile<kRows, 1, !kTransposed>;
  using BTile = Tile<kColumns, kTerms, false>;
};

// Writes `out` [parts, rows, columns]. `bias` is for a product of one part.
template <typename Form>
__global__ void __launch_bounds__(kMmaThreads, 1)
    ExactKernel(Terms a, Terms b, Tiling tiling, int64_t rows, int columns, Floats bias,
                float* out) {
  using ATile = typename Form::ATile;
  using BTile = typename Form::BTile;
  constexpr int kWarpsDown = Form::kRows / kWarpRows;
  const BlockWork work = tiling.OfThisBlock();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int top = warp % kWarpsDown * kWarpRows, left = warp / kWarpsDown * kWarpColumns;
  const bool has_work = work.row + top < rows && work.column + left < columns;
  // The leading term's products are kept apart from the others'. An infinity in x makes NaNs of
  // those, where a term is 0 or has the other sign.
  WarpSums leading = {}, trailing = {};
  WaitForPriorKernel();

  ForEachStep<ATile, BTile>(a, b, work, [&](uint32_t a_tile, uint32_t b_tile) {
    if (!has_work) return;
    Fragment x[kDown][2];
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
      x[i / 2][i % 2] = ATile::Read(a_tile, 0, top + i / 2 * 16, i % 2 * 16);
    }
#pragma unroll
    for (int n = 0; n < kAcross; n += 2) {
      // Tensor cores round their sums toward zero, which would add up over a long depth. So they
      // sum only one step of the leading term, and an ordinary addition does the rest.
      float sums[kDown][2][4] = {};
#pragma unroll
      for (int term = 0; term < BTile::kTerms; ++term) {
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const Fragment w = BTile::Read(b_tile, term, left + n * 8, k * 16);
#pragma unroll
          for (int i = 0; i < 2 * kDown; ++i) {
            const int m = i / 2, half = i % 2;
            MultiplyAdd(term == 0 ? sums[m][half] : trailing[m][n + half], x[m][k], w, half);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * kDown; ++i) {
        leading[i / 8][n + i / 4 % 2][i % 4] += sums[i / 8][i / 4 % 2][i % 4];
      }
    }
  });

  out += work.part * rows * columns;
#pragma unroll
  for (int n = 0; n < kAcross; ++n) {
    const int column = work.column + left + n * 8 + lane % 4 * 2;
    if (column >= columns) continue;
    const bool has_second = column + 1 < columns;
    const float biases[2] = {bias ? bias.Load<float>(column) : 0.0f,
                             bias && has_second ? bias.Load<float>(column + 1) : 0.0f};
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
      const int64_t row = work.row + top + i * 8 + lane / 4;
      if (row >= rows) continue;
      const auto result = [&](int j) {
        const float lead = leading[i / 2][n][i % 2 * 2 + j];
        return (IsFinite(lead) ? lead + trailing[i / 2][n][i % 2 * 2 + j] : lead) + biases[j];
      };
      float* target = out + row * columns + column;
      if (columns % 2 == 0) {
        *reinterpret_cast<float2*>(target) = {result(0), result(1)};
      } else {
        target[0] = result(0);
        if (has_second) target[1] = result(1);
      }
    }
  }
}

template <typename Form>
void ExactProduct(const CudaContext& ctx, const Product& product, const Terms& a, const Terms& b) {
  const Tiling tiling(product, Form::kRows, Form::kColumns, TraitsOf(ctx).num_sms, 4);
  const bool is_direct = tiling.parts == 1 && product.out.type == FloatType::kFloat32;
  float* out = is_direct ? static_cast<float*>(product.out.data)
                         : ctx.Scratch<float>(tiling.parts * product.rows * product.columns);
  Launch(ctx, ExactKernel<Form>,
         {tiling.Blocks(), kMmaThreads, kStagesBytes<typename Form::ATile, typename Form::BTile>},
         a, b, tiling, product.rows, static_cast<int>(product.columns),
         is_direct ? product.bias : Floats{}, out);
  if (!is_direct) AddParts(ctx, product, out, tiling.parts);
}

// The gradient of x is rounded to 8 bits. Two terms of each operand, without the product of the two
// second terms, give 16.
constexpr int kXGradTile = 128;
template <int kTerms>
using XGradTile = Tile<kXGradTile, kTerms, true>;

__device__ __forceinline__ uint32_t NarrowPair(float first, float second) {
  return Narrow<BFloat16>(first).bits | uint32_t{Narrow<BFloat16>(second).bits} << 16;
}

template <int kWeightTerms>
__global__ void __launch_bounds__(kMmaThreads, 2)
    XGradKernel(Terms grad, Terms weight, Tiling tiling, BFloat16* out) {
  using ATile = XGradTile<2>;
  using BTile = XGradTile<kWeightTerms>;
  constexpr int kWarpsDown = kXGradTile / kWarpRows;
  const BlockWork work = tiling.OfThisBlock();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int top = warp % kWarpsDown * kWarpRows, left = warp / kWarpsDown * kWarpColumns;
  WarpSums sums = {};
  WaitForPriorKernel();

  ForEachStep<ATile, BTile>(grad, weight, work, [&](uint32_t a_tile, uint32_t b_tile) {
#pragma unroll 1
    for (int k = 0; k < kStepDepth; k += 16) {
      Fragment w[kWeightTerms][kAcross / 2];
#pragma unroll
      for (int i = 0; i < 2 * kWeightTerms; ++i) {
        w[i / 2][i % 2] = BTile::Read(b_tile, i / 2, left + i % 2 * 16, k);
      }
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) {
        const int m = i % kDown, grad_term = i / kDown;
        const Fragment g = ATile::Read(a_tile, grad_term, top + m * 16, k);
#pragma unroll
        for (int term = 0; term < kWeightTerms; ++term) {
          if (term + grad_term > 1) continue;
#pragma unroll
          for (int n = 0; n < kAcross; ++n) MultiplyAdd(sums[m][n], g, w[term][n / 2], n % 2);
        }
      }
    }
  });

  // Neighbouring lanes swap pairs, so that each holds four columns and a row's stores fill a
  // sector.
  const bool is_odd = lane % 2;
  const int64_t hidden = weight.rows;
#pragma unroll
  for (int i = 0; i < 2 * kDown; ++i) {
    const int64_t row = work.row + top + i * 8 + lane / 4;
#pragma unroll
    for (int n = 0; n < kAcross; n += 2) {
      const int m = i / 2, j = i % 2 * 2;
      const uint32_t near = NarrowPair(sums[m][n][j], sums[m][n][j + 1]);
      const uint32_t far = NarrowPair(sums[m][n + 1][j], sums[m][n + 1][j + 1]);
      const uint32_t other = __shfl_xor_sync(kAllLanes, is_odd ? near : far, 1);
      const int64_t column = work.column + left + (n + is_odd) * 8 + lane % 4 / 2 * 4;
      if (row < grad.rows && column < hidden) {
        *reinterpret_cast<uint2*>(out + row * hidden + column) =
            is_odd ? uint2{other, far} : uint2{near, other};
      }
    }
  }
}

template <int kWeightTerms>
void XGrad(const CudaContext& ctx, const LogitsGradArgs& args, const Terms& grad) {
  const Terms weight = Split(ctx, args.weight, args.hidden, args.num_experts, kWeightTerms);
  const Tiling tiling(XGradProduct(args), kXGradTile, kXGradTile, 1, 1);  // in one part
  Launch(ctx, XGradKernel<kWeightTerms>,
         {tiling.Blocks(), kMmaThreads, kStagesBytes<XGradTile<2>, XGradTile<kWeightTerms>>}, grad,
         weight, tiling, static_cast<BFloat16*>(args.x_grad.data));
}

Terms TermsOfX(const LogitsArgs& args) {
  return {static_cast<const BFloat16*>(args.x.data), args.num_tokens, args.hidden};
}

template <int kTerms>
void LogitsWith(const CudaContext& ctx, const LogitsArgs& args) {
  ExactProduct<Exact<kTerms, false>>(
      ctx, LogitsProduct(args), TermsOfX(args),
      Split(ctx, args.weight, args.hidden, args.num_experts, kTerms));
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
  if (args.weight.type == FloatType::kBFloat16) return LogitsWith<1>(ctx, args);
  LogitsWith<kExactTerms>(ctx, args);
}

void LogitsGradOnTensorCores(const CudaContext& ctx, const LogitsGradArgs& args) {
  const Terms grad = Split(ctx, args.logits, args.num_tokens, args.num_experts, kExactTerms);
  ExactProduct<Exact<kExactTerms, true>>(ctx, WeightGradProduct(args), TermsOfX(args), grad);
  if (args.weight.type == FloatType::kBFloat16) return XGrad<1>(ctx, args, grad);
  XGrad<2>(ctx, args, grad);
}

}  // namespace pmd::router
