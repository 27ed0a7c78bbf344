// The logits and their gradients on the GPU: the choice of a kernel, and the plain one.
#include "kernels/router/product.cuh"

namespace pmd::router {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 64;  // rows and columns of a block
constexpr int kOwn = 4;    // rows and columns of a thread
constexpr int kLoads = kTile * kStepDepth / kThreads;

template <typename Sum>
struct alignas(16) Run {
  Sum at[kOwn];
};

// One step of an operand in shared memory, as [depth][outer]. The padding spreads the banks.
template <typename Sum>
using SharedStep = Run<Sum>[kStepDepth][kTile / kOwn + 1];

// Brings an operand's steps through registers, so that one loads while the last is multiplied.
// Neighbouring threads read along the axis that is contiguous.
template <typename Item>
struct Loader {
  using Sum = SumOf<Item>;
  const Item* values;
  int outer, inner, outer_step, inner_step;  // of this thread's first item, and to its next
  int outers;                                // how many of the tile's are in range
  int64_t offset, item_stride, inner_stride;
  Item items[kLoads];

  __device__ Loader(const Operand& from, int64_t first, int64_t size) {
    const bool along_depth = from.inner_stride == 1;
    values = static_cast<const Item*>(from.values.data);
    outer = along_depth ? threadIdx.x / kStepDepth : threadIdx.x % kTile;
    inner = along_depth ? threadIdx.x % kStepDepth : threadIdx.x / kTile;
    outer_step = along_depth ? kThreads / kStepDepth : 0;
    inner_step = along_depth ? 0 : kThreads / kTile;
    outers = Min<int64_t>(size - first, kTile);
    offset = (first + outer) * from.outer_stride + inner * from.inner_stride;
    item_stride = outer_step * from.outer_stride + inner_step * from.inner_stride;
    inner_stride = from.inner_stride;
  }

  __device__ void Load(int64_t step, int64_t depth) {
    const int inners = Min<int64_t>(depth - step * kStepDepth, kStepDepth);
    const int64_t first = offset + step * kStepDepth * inner_stride;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool inside = outer + i * outer_step < outers && inner + i * inner_step < inners;
      items[i] = inside && values ? values[first + i * item_stride] : Item{};
    }
  }

  // Ones past the depth do no harm, since the other operand has zeros there.
  __device__ void Store(SharedStep<Sum>& to) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = outer + i * outer_step;
      to[inner + i * inner_step][at / kOwn].at[at % kOwn] = values ? Widen(items[i]) : Sum{1};
    }
  }
};

// Writes to `parts` if there is such an array, and otherwise the result itself.
template <typename A, typename B>
__global__ void __launch_bounds__(kThreads)
    PlainKernel(Product product, Tiling tiling, SumOf<A>* parts) {
  using Sum = SumOf<A>;
  __shared__ SharedStep<Sum> a_step, b_step;
  const BlockWork work = tiling.At(blockIdx.x);
  Loader<A> a(product.a, work.row, product.rows);
  Loader<B> b(product.b, work.column, product.columns);
  const int down = threadIdx.x / (kTile / kOwn), across = threadIdx.x % (kTile / kOwn);
  const int64_t row = work.row + down * kOwn, column = work.column + across * kOwn;
  Sum sums[kOwn][kOwn] = {};
  WaitForPriorKernel();
  ReleaseNextKernel();

  a.Load(work.first_step, product.depth);
  b.Load(work.first_step, product.depth);
  for (int step = 0; step < work.steps; ++step) {
    a.Store(a_step);
    b.Store(b_step);
    __syncthreads();
    if (step + 1 < work.steps) {
      a.Load(work.first_step + step + 1, product.depth);
      b.Load(work.first_step + step + 1, product.depth);
    }
    if (row < product.rows) {
#pragma unroll 8
      for (int k = 0; k < kStepDepth; ++k) {
        const Run<Sum> left = a_step[k][down], right = b_step[k][across];
#pragma unroll
        for (int i = 0; i < kOwn * kOwn; ++i) {
          sums[i / kOwn][i % kOwn] += left.at[i / kOwn] * right.at[i % kOwn];
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) {
    const int64_t m = row + i / kOwn, n = column + i % kOwn;
    if (m >= product.rows || n >= product.columns) continue;
    const Sum sum = sums[i / kOwn][i % kOwn];
    if (parts) {
      parts[(work.part * product.rows + m) * product.columns + n] = sum;
    } else {
      product.out.Store(m * product.columns + n,
                        product.bias ? sum + product.bias.Load<Sum>(n) : sum);
    }
  }
}

// kWays threads share the parts of each result.
template <typename Sum, int kWays>
__global__ void __launch_bounds__(kThreads)
    AddPartsKernel(Product product, const Sum* sums, int parts) {
  constexpr int kResults = kThreads / kWays;
  const int way = threadIdx.x / kResults, own = threadIdx.x % kResults;
  const int64_t size = product.rows * product.columns, at = int64_t{blockIdx.x} * kResults + own;
  WaitForPriorKernel();
  ReleaseNextKernel();
  Sum total = 0;
  if (at < size) {
#pragma unroll 8
    for (int part = way; part < parts; part += kWays) total += sums[part * size + at];
  }
  if constexpr (kWays > 1) {
    __shared__ Sum totals[kWays][kResults];
    totals[way][own] = total;
    __syncthreads();
    for (int other = 1; other < kWays; ++other) total += totals[other][own];
  }
  if (way > 0 || at >= size) return;
  product.out.Store(at,
                    product.bias ? total + product.bias.Load<Sum>(at % product.columns) : total);
}

template <typename A, typename B>
void LaunchPlain(const CudaContext& ctx, const Product& product) {
  using Sum = SumOf<A>;
  const Tiling tiling(product, kTile, kTile, 2 * TraitsOf(ctx).num_sms, 1);
  Sum* parts = nullptr;
  if (tiling.parts > 1) parts = ctx.Scratch<Sum>(tiling.parts * product.rows * product.columns);
  Launch(ctx, PlainKernel<A, B>, {tiling.Blocks(), kThreads}, product, tiling, parts);
  if (parts) AddParts(ctx, product, parts, tiling.parts);
}

}  // namespace

template <typename Sum>
void AddParts(const CudaContext& ctx, const Product& product, const Sum* sums, int64_t parts) {
  const int64_t size = product.rows * product.columns;
  VisitBucket<1, 8>(parts / 16, [&](auto ways) {
    constexpr int kWays = decltype(ways)::value;
    Launch(ctx, AddPartsKernel<Sum, kWays>, {CeilDiv(size, kThreads / kWays), kThreads}, product,
           sums, static_cast<int>(parts));
  });
}
template void AddParts(const CudaContext&, const Product&, const float*, int64_t);

void PlainProduct(const CudaContext& ctx, const Product& product) {
  if (product.rows == 0) return;
  VisitFloat(product.a.values.type, [&](auto a) {
    using A = decltype(a);
    VisitFloat(product.b.values.type, [&](auto b) {
      using B = decltype(b);
      if constexpr (std::is_same_v<A, B> || sizeof(A) + sizeof(B) == 6) {  // a half and a float
        LaunchPlain<A, B>(ctx, product);
      } else {
        throw std::logic_error("the router cannot multiply these two types");
      }
    });
  });
}

void Logits(const CudaContext& ctx, const LogitsArgs& args) {
  if (FitsTensorCores(ctx, args)) return LogitsOnTensorCores(ctx, args);
  PlainProduct(ctx, LogitsProduct(args));
}

void LogitsGrad(const CudaContext& ctx, const LogitsGradArgs& args) {
  if (FitsTensorCores(ctx, args)) {
    LogitsGradOnTensorCores(ctx, args);
  } else {
    PlainProduct(ctx, XGradProduct(args));
    PlainProduct(ctx, WeightGradProduct(args));
  }
  if (args.bias_grad) PlainProduct(ctx, BiasGradProduct(args));
}

}  // namespace pmd::router
