// A warp as a team: its lanes share one item's work. OneThread stands in for it on the CPU.
#pragma once

#include "kernels/common/launch.cuh"

namespace pmd {

template <typename Sum>
__device__ __forceinline__ Sum WarpTotal(Sum value) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

struct Warp {
  static constexpr int kSize = kWarpSize;
  int lane;

  template <typename T>
  __device__ T Total(T value) const {
    return WarpTotal(value);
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

}  // namespace pmd
