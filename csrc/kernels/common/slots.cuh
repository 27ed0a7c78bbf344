// How a warp loops over a token's slots: each lane loads one, and a ballot skips the empty ones.
#pragma once

#include "kernels/common/launch.cuh"

namespace pmd {

// With TopK up to 32, a warp loads all of a token's slots at once. With more, it loops.
template <int TopK>
__device__ __forceinline__ int SlotsToWalk(const RowMap& map) {
  return TopK <= kWarpSize ? 1 : map.top_k;
}

// Loading and checking are separate, so that a warp can issue all its loads before it uses any.
__device__ __forceinline__ int LoadSlot(const RowMap& map, int64_t token, int k) {
  return k < map.top_k && token < map.num_tokens ? map.rows[token * map.top_k + k] : -1;
}
__device__ __forceinline__ int CheckedRow(const RowMap& map, int row) {
  return static_cast<uint32_t>(row) < static_cast<uint32_t>(map.num_rows) ? row : -1;
}

// Removes the lowest lane from `lanes` and returns it, or -1 if there is none.
__device__ __forceinline__ int PopLane(unsigned& lanes) {
  const int lane = __ffs(lanes) - 1;
  lanes &= lanes - 1;
  return lane;
}

// Calls body(row, lane) on the whole warp for each lane whose `row` is not negative.
template <typename Body>
__device__ __forceinline__ void ForEachRow(int row, Body body) {
  for (unsigned lanes = __ballot_sync(kAllLanes, row >= 0); lanes;) {
    const int lane = PopLane(lanes);
    body(__shfl_sync(kAllLanes, row, lane), lane);
  }
}

// The kernel that moves the tokens also zeroes the padding rows. Each worker, a warp or a block,
// checks up to 32 consecutive rows.
struct PaddingShare {
  int64_t workers;
  int rows;

  PMD_HOST_DEVICE static PaddingShare Among(int64_t workers, const RowMap& map) {
    if (!map.expert_indices || map.num_rows == 0) return {workers, 0};
    workers = Max(workers, CeilDiv(map.num_rows, kWarpSize));
    return {workers, static_cast<int>(CeilDiv(map.num_rows, workers))};
  }

  // The expert of the row that this lane checks for `worker`.
  __device__ int LoadExpert(const RowMap& map, int64_t worker, int lane) const {
    const int64_t row = worker * rows + lane;
    return lane < rows && row < map.num_rows ? map.expert_indices[row] : 0;
  }
  // That row if it is padding, else -1.
  __device__ int PaddingRow(int expert, int64_t worker, int lane) const {
    return expert < 0 ? worker * rows + lane : -1;
  }
};

constexpr int kMaxLoopingThreads = 512;

struct WarpTask {
  int64_t token;
  uint32_t chunk;
};

// Gives each warp a token and one chunk of its columns. A token's chunks go to consecutive warps.
struct WarpTasks {
  uint32_t chunks;
  uint64_t reciprocal;  // a division would cost as much as all the rest of a warp's work

  static WarpTasks Of(int64_t chunks) {
    return {static_cast<uint32_t>(chunks), (uint64_t{1} << 63) / chunks + 1};
  }

  __device__ WarpTask Mine(int warps_per_block) const {
    return At(uint64_t{blockIdx.x} * warps_per_block + threadIdx.x / kWarpSize);
  }

  // The grid-stride loop, for a grid with fewer warps than tasks.
  template <typename Body>
  __device__ void ForEach(int64_t num_tokens, Body body) const {
    const uint64_t warps = blockDim.x / kWarpSize;
    for (uint64_t task = blockIdx.x * warps + threadIdx.x / kWarpSize; task < num_tokens * chunks;
         task += gridDim.x * warps) {
      body(At(task));
    }
  }

  // When ctx.max_blocks limits the grid, larger blocks make up for it.
  Grid LoopingGrid(const CudaContext& ctx, int64_t num_tokens) const {
    const int threads = ctx.max_blocks > 0 ? kMaxLoopingThreads : 128;
    return {LoopingBlocks(ctx, CeilDiv(num_tokens * chunks, threads / kWarpSize)), threads};
  }

  __device__ WarpTask At(uint64_t task) const {
    const int64_t token = __umul64hi(2 * task, reciprocal);
    return {token, static_cast<uint32_t>(task - token * chunks)};
  }
};

}  // namespace pmd
