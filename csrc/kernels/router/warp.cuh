// A warp for each token, and the shared memory that it works in.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/common/warp.cuh"

namespace pmd::router {

// For a kernel in which each warp takes one token.
__device__ __forceinline__ int64_t TokenOfWarp() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
}

// The block's dynamic shared memory.
template <typename T>
__device__ __forceinline__ T* SharedCells() {
  extern __shared__ uint4 router_cells[];
  return reinterpret_cast<T*>(router_cells);
}

// How many warps a block gets, if each needs this much shared memory.
inline int WarpsThatFit(size_t bytes_each, int most) {
  constexpr size_t kBudget = 32 << 10;
  return static_cast<int>(Min<size_t>(Max<size_t>(kBudget / Max<size_t>(bytes_each, 1), 1), most));
}

}  // namespace pmd::router
