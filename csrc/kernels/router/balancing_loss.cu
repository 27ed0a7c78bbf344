// The balancing loss on the GPU. One kernel sums shares and counts slots over chunks of tokens. A
// second sums the chunks and multiplies the two. Every sum of floats has a fixed order.
#include "kernels/router/top_k.h"
#include "kernels/router/warp.cuh"

namespace pmd::router {
namespace {

constexpr int kChunkTokens = 32;
constexpr int kWarps = 16;

template <typename Sum>
struct Chunks {
  int64_t per_sequence;
  Sum* shares;         // [num_sequences, per_sequence, num_experts]
  int32_t* counts;     // the same
  double* products;    // one for each block of LossKernel
  unsigned* finished;  // how many of those blocks have written theirs
};

// A block takes one chunk. Each warp adds its tokens' shares to its own row of shared memory.
template <typename Sum, int kHeld>
__global__ void __launch_bounds__(kWarps* kWarpSize) ChunkKernel(Routing args, Chunks<Sum> chunks) {
  const int num_experts = args.num_experts, warps = blockDim.x / kWarpSize;
  Sum* sums = SharedCells<Sum>();
  int32_t* counts = reinterpret_cast<int32_t*>(sums + warps * num_experts);
  for (int i = threadIdx.x; i < warps * num_experts; i += blockDim.x) sums[i] = 0;
  for (int e = threadIdx.x; e < num_experts; e += blockDim.x) counts[e] = 0;
  const int64_t begin = blockIdx.x % chunks.per_sequence * kChunkTokens;
  const int64_t first = blockIdx.x / chunks.per_sequence * args.SeqLen() + begin;
  const int tokens = Min<int64_t>(args.SeqLen() - begin, kChunkTokens);
  __syncthreads();
  WaitForPriorKernel();
  ReleaseNextKernel();

  if (blockIdx.x == 0 && threadIdx.x == 0) *chunks.finished = 0;
  for (int slot = threadIdx.x; slot < tokens * args.top_k; slot += blockDim.x) {
    const int64_t expert = args.expert_idx[first * args.top_k + slot];
    if (InRange(expert, num_experts)) atomicAdd(&counts[expert], 1);
  }
  const int warp = threadIdx.x / kWarpSize;
  for (int t = warp; t < tokens; t += warps) {
    AddShares<kHeld>(ThisWarp(), args, first + t, sums + warp * num_experts);
  }
  __syncthreads();

  for (int e = threadIdx.x; e < num_experts; e += blockDim.x) {
    Sum total = 0;
    for (int w = 0; w < warps; ++w) total += sums[w * num_experts + e];
    chunks.shares[int64_t{blockIdx.x} * num_experts + e] = total;
    chunks.counts[int64_t{blockIdx.x} * num_experts + e] = counts[e];
  }
}

// A block takes 32 experts of one sequence, and its warps share out the chunks. The block that
// finishes last adds up all blocks' products.
template <typename Sum>
__global__ void __launch_bounds__(kWarps* kWarpSize) LossKernel(Routing args, Chunks<Sum> chunks) {
  __shared__ Sum shares[kWarps][kWarpSize];
  __shared__ int32_t counts[kWarps][kWarpSize];
  const Warp team = ThisWarp();
  const int warp = threadIdx.x / kWarpSize, runs = CeilDiv(args.num_experts, kWarpSize);
  const int64_t sequence = blockIdx.x / runs;
  const int expert = blockIdx.x % runs * kWarpSize + team.lane;
  WaitForPriorKernel();
  ReleaseNextKernel();

  Sum share = 0;
  int32_t count = 0;
  if (expert < args.num_experts) {
#pragma unroll 8
    for (int64_t chunk = warp; chunk < chunks.per_sequence; chunk += kWarps) {
      const int64_t at = (sequence * chunks.per_sequence + chunk) * args.num_experts + expert;
      share += chunks.shares[at];
      count += chunks.counts[at];
    }
  }
  shares[warp][team.lane] = share;
  counts[warp][team.lane] = count;
  __syncthreads();
  if (warp > 0) return;

  for (int w = 1; w < kWarps; ++w) {
    share += shares[w][team.lane];
    count += counts[w][team.lane];
  }
  if (expert < args.num_experts) args.counts[sequence * args.num_experts + expert] = count;
  const double product = team.Total(static_cast<double>(share) * count);
  volatile double* products = chunks.products;
  unsigned earlier = 0;
  if (team.lane == 0) {
    products[blockIdx.x] = product;
    __threadfence();  // the product is visible before the block counts as finished
    earlier = atomicAdd(chunks.finished, 1);
  }
  if (__shfl_sync(kAllLanes, earlier, 0) + 1 < gridDim.x) return;

  __syncwarp();  // the other lanes read after lane 0's atomic
  __threadfence();
  double total = 0;
  for (unsigned block = team.lane; block < gridDim.x; block += kWarpSize) total += products[block];
  total = team.Total(total);
  if (team.lane == 0) args.loss.Store(0, total * args.LossFactor());
}

// Float32 logits stay in registers if a lane has at most 16 of them.
template <typename Sum>
auto ChunkKernelFor(const Routing& args) {
  if constexpr (std::is_same_v<Sum, float>) {
    const bool is_float32 = args.logits.type == FloatType::kFloat32;
    if (is_float32 && args.num_experts <= 4 * kWarpSize) return ChunkKernel<Sum, 4>;
    if (is_float32 && args.num_experts <= 16 * kWarpSize) return ChunkKernel<Sum, 16>;
  }
  return ChunkKernel<Sum, 0>;
}

void Clear(const CudaContext& ctx, void* data, size_t bytes) {
  CheckCuda(cudaMemsetAsync(data, 0, bytes, StreamOf(ctx)), "clearing memory");
}

}  // namespace

void BalancingLoss(const CudaContext& ctx, const Routing& args) {
  if (args.num_tokens == 0) {
    Clear(ctx, args.counts, args.num_sequences * args.num_experts * sizeof(int32_t));
    return Clear(ctx, args.loss.data, args.loss.ItemBytes());
  }
  VisitSum(args.logits.type, [&](auto sum) {
    using Sum = decltype(sum);
    const int64_t per_sequence = CeilDiv(args.SeqLen(), kChunkTokens);
    const int64_t num_chunks = args.num_sequences * per_sequence;
    const int64_t blocks = args.num_sequences * CeilDiv(args.num_experts, kWarpSize);
    const int64_t cells = num_chunks * args.num_experts;
    // One allocation, with the widest type first.
    char* scratch = ctx.Scratch<char>(blocks * sizeof(double) + cells * sizeof(Sum) +
                                      (cells + 1) * sizeof(int32_t));
    Chunks<Sum> chunks{per_sequence};
    chunks.products = reinterpret_cast<double*>(scratch);
    chunks.shares = reinterpret_cast<Sum*>(chunks.products + blocks);
    chunks.counts = reinterpret_cast<int32_t*>(chunks.shares + cells);
    chunks.finished = reinterpret_cast<unsigned*>(chunks.counts + cells);

    const int warps = WarpsThatFit(args.num_experts * sizeof(Sum), kWarps);
    const size_t shared_bytes = args.num_experts * (warps * sizeof(Sum) + sizeof(int32_t));
    Launch(ctx, ChunkKernelFor<Sum>(args), {num_chunks, warps * kWarpSize, shared_bytes}, args,
           chunks);
    Launch(ctx, LossKernel<Sum>, {blocks, kWarps * kWarpSize}, args, chunks);
  });
}

}  // namespace pmd::router
