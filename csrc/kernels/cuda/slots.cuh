// How a warp walks a token's slots: each lane holds one, and a ballot skips the empty ones.
#pragma once

#include "kernels/cuda/launch.cuh"

namespace pmd {

// TopK buckets up to a warp's width load their slots at once. The general one loops.
template <int TopK>
__device__ __forceinline__ int SlotsToWalk(const RowMap& map) {
  return TopK <= kWarpSize ? 1 : map.top_k;
}

// The row of slot k of `token`, or -1.
__device__ __forceinline__ int LoadRow(const RowMap& map, int64_t token, int k) {
  const int row = k < map.top_k && token < map.num_tokens ? map.rows[token * map.top_k + k] : -1;
  return InRange(row, map.num_rows) ? row : -1;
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

// Padding is zeroed by whoever moves the tokens: each worker checks a run of at most 32 rows.
struct PaddingShare {
  int64_t workers;
  int rows;

  static PaddingShare Among(int64_t workers, const RowMap& map) {
    if (!map.expert_indices || map.num_rows == 0) return {workers, 0};
    workers = Max(workers, CeilDiv(map.num_rows, kWarpSize));
    return {workers, static_cast<int>(CeilDiv(map.num_rows, workers))};
  }

  // The row that this lane checks for `worker` if it is padding, else -1.
  __device__ int Load(const RowMap& map, int64_t worker, int lane) const {
    const int64_t row = worker * rows + lane;
    return lane < rows && row < map.num_rows && map.expert_indices[row] < 0 ? row : -1;
  }
};

// Splits a grid's warps into (token, chunk of its row). A token's chunks are neighbours.
struct WarpTask {
  int64_t token;
  uint32_t chunk;

  __device__ static WarpTask Of(int warps_per_block, uint32_t chunks) {
    const uint64_t task = uint64_t{blockIdx.x} * warps_per_block + threadIdx.x / kWarpSize;
    const int64_t token = task / chunks;
    return {token, static_cast<uint32_t>(task - token * chunks)};
  }
};

}  // namespace pmd
