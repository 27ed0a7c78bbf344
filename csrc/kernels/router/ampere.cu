// The router's products on the tensor cores of sm_80 and later: mma.sync, fed by cp.async.
#include "kernels/router/results.cuh"
#include "kernels/router/tiles.cuh"

namespace pmd::router {
namespace {

// A warp computes 64 x 32 results, as 4 x 4 products of 16 x 8.
constexpr int kWarpRows = 64, kWarpColumns = 32;
constexpr int kDown = kWarpRows / 16, kAcross = kWarpColumns / 8;
using WarpSums = float[kDown][kAcross][4];

// x, or its transpose, times a matrix of kTerms terms.
template <int kTerms, bool kTransposed>
struct Exact {
  static constexpr int kRows = 256, kColumns = 64;
  using ATile = Tile<kRows, 1, !kTransposed>;
  using BTile = Tile<kColumns, kTerms, false>;
};

template <typename Form>
__global__ void __launch_bounds__(kMmaThreads, 1)
    ExactKernel(Terms a, Terms b, Tiling tiling, ExactResult result) {
  using ATile = typename Form::ATile;
  using BTile = typename Form::BTile;
  constexpr int kWarpsDown = Form::kRows / kWarpRows;
  const BlockWork work = tiling.At(blockIdx.x);
  const int warp = threadIdx.x / kWarpSize;
  const int top = warp % kWarpsDown * kWarpRows, left = warp / kWarpsDown * kWarpColumns;
  const bool has_work = work.row + top < result.rows && work.column + left < result.columns;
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
            MultiplyAdd<BFloat16>(term == 0 ? sums[m][half] : trailing[m][n + half], x[m][k], w,
                                  half);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * kDown; ++i) {
        leading[i / 8][n + i / 4 % 2][i % 4] += sums[i / 8][i / 4 % 2][i % 4];
      }
    }
  });

#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) {
    const int m = i % kDown, n = i / kDown;
    result.Store(work, top + m * 16, left + n * 8, leading[m][n], trailing[m][n]);
  }
}

template <typename Form>
void ExactProduct(const CudaContext& ctx, const Product& product, const Terms& a, const Terms& b) {
  const Tiling tiling(product, Form::kRows, Form::kColumns, TraitsOf(ctx).num_sms, 4);
  const Grid grid{tiling.Blocks(), kMmaThreads,
                  kStagesBytes<typename Form::ATile, typename Form::BTile>};
  WithExactResult(ctx, product, tiling.parts, [&](const ExactResult& result) {
    Launch(ctx, ExactKernel<Form>, grid, a, b, tiling, result);
  });
}

void LogitsOf(const CudaContext& ctx, const Product& product, const Terms& x, const Terms& weight) {
  if (weight.count == 1) return ExactProduct<Exact<1, false>>(ctx, product, x, weight);
  ExactProduct<Exact<kExactTerms, false>>(ctx, product, x, weight);
}

constexpr int kXGradTile = 128;
template <int kTerms>
using XGradTile = Tile<kXGradTile, kTerms, true>;

template <int kWeightTerms>
__global__ void __launch_bounds__(kMmaThreads, 2)
    XGradKernel(Terms grad, Terms weight, Tiling tiling, RoundedResult result) {
  using ATile = XGradTile<kXGradTerms>;
  using BTile = XGradTile<kWeightTerms>;
  constexpr int kWarpsDown = kXGradTile / kWarpRows;
  const BlockWork work = tiling.At(blockIdx.x);
  const int warp = threadIdx.x / kWarpSize;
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
          for (int n = 0; n < kAcross; ++n)
            MultiplyAdd<BFloat16>(sums[m][n], g, w[term][n / 2], n % 2);
        }
      }
    }
  });

#pragma unroll
  for (int i = 0; i < kDown * kAcross; i += 2) {
    const int m = i / kAcross, n = i % kAcross;
    result.Store(work, top + m * 16, left + n * 8, sums[m][n], sums[m][n + 1]);
  }
}

void XGradOf(const CudaContext& ctx, const Product& product, const Terms& grad,
             const Terms& weight) {
  const Tiling tiling(product, kXGradTile, kXGradTile, 1, 1);  // in one part
  VisitBucket<1, kXGradTerms>(weight.count, [&](auto terms) {
    constexpr int kTerms = decltype(terms)::value;
    Launch(ctx, XGradKernel<kTerms>,
           {tiling.Blocks(), kMmaThreads, kStagesBytes<XGradTile<kXGradTerms>, XGradTile<kTerms>>},
           grad, weight, tiling, RoundedResult(product));
  });
}

}  // namespace

TermProducts AmpereProducts() {
  return {LogitsOf, ExactProduct<Exact<kExactTerms, true>>, XGradOf};
}

}  // namespace pmd::router
