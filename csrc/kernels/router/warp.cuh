// A warp as the team of top_k.h, and the shared memory that it works in.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"

namespace pmd::router {

struct Warp {
  static constexpr int kSize = kWarpSize;
  int lane;

  template <typename T>
  __device__ T Total(T value) const {
#pragma unroll
    for (int step = kSize / 2; step > 0; step /= 2) {
      value += __shfl_xor_sync(kAllLanes, value, step);
    }
    return value;
  }
  template <typename T>
  __device__ T Largest(T value) const {
#pragma unroll
    for (int step = kSize / 2; step > 0; step /= 2) {
      value = Max(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  }
#if __CUDA_ARCH__ >= 800
  __device__ uint32_t Largest(uint32_t value) const { return __reduce_max_sync(kAllLanes, value); }
#endif
  __device__ void Sync() const { __syncwarp(); }
};

__device__ __forceinline__ Warp ThisWarp() { return {static_cast<int>(threadIdx.x % kWarpSize)}; }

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
