// On Hopper, a ring of stages in shared memory, which a producer fills and consumers multiply.
// Each stage has two barriers: `full` opens when it has arrived, and `empty` when it has been used.
#pragma once

#include <dlfcn.h>

#include <string>

#include "kernels/common/hopper_ptx.cuh"

namespace pmd {

constexpr int RingBarrierBytes(int stages) { return 16 * stages; }

// A place in the ring. A stage holds Shape::kPanelsOfA panels of one operand, then the other's.
template <typename Shape>
struct Ring {
  uint32_t base;
  int stage = 0;
  uint32_t parity = 0;

  __device__ static uint32_t Base() {
    extern __shared__ __align__(1024) char ring_memory[];  // the swizzle's period
    // Without the shuffle, the compiler would read a slow special register at each use.
    return __shfl_sync(kAllLanes, SharedAddress(ring_memory), 0);
  }

  // The whole block calls this. The arguments are the arrivals that open each barrier.
  __device__ static Ring Create(int to_fill, int to_empty) {
    const uint32_t base = Base();
    if (threadIdx.x < Shape::kStages) {
      const Ring one{base, static_cast<int>(threadIdx.x)};
      InitBarrier(one.full(), to_fill);
      InitBarrier(one.empty(), to_empty);
      FenceSharedForAsyncProxy();
    }
    __syncthreads();
    return {base};
  }

  __device__ uint32_t a() const { return base + stage * Shape::kStageBytes; }
  __device__ uint32_t b() const { return a() + Shape::kPanelsOfA * kPanelBytes; }
  __device__ uint32_t full() const { return base + Shape::kBarriersAt + 16 * stage; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ void Advance() {
    if (++stage == Shape::kStages) stage = 0, parity ^= 1;
  }
};

// One arrival for a whole warp.
__device__ __forceinline__ void ArriveAsWarp(uint32_t barrier) {
  if (threadIdx.x % kWarpSize == 0) Arrive(barrier);
}

// The shuffle tells the compiler that a warp agrees on this.
__device__ __forceinline__ int WarpNumber() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

// For TMA to move panels of `count` half-precision matrices that lie end to end.
inline CUtensorMap MapOfPanels(const void* data, uint64_t count, uint64_t height, uint64_t width,
                               uint32_t panel_rows = kPanelSide) {
  // The driver is already loaded. Linking to it would keep a machine with no GPU from loading this.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  if (!encode) throw std::runtime_error("the Hopper kernels need a driver for CUDA 12 or later");
  CUtensorMap map{};
  const cuuint64_t sizes[] = {width, height, count}, strides[] = {2 * width, 2 * width * height};
  const cuuint32_t panel[] = {kPanelSide, panel_rows, 1}, ones[] = {1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(data), sizes, strides,
             panel, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return map;
  throw std::runtime_error("CUDA failed describing a matrix to TMA: error " +
                           std::to_string(result));
}

}  // namespace pmd
