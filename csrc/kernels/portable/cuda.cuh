// ForEach and SelectTop on the GPU. Kernels in `*_impl.h` files are written once, on top of these.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/portable/select.cuh"

#define PMD_LAMBDA __device__

namespace pmd {

template <typename Body>
__global__ void ForEachKernel(int64_t count, Body body) {
  WaitForPriorKernel();
  ReleaseNextKernel();
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) body(i);
}

template <typename Body>
void ForEach(const CudaContext& ctx, int64_t count, Body body) {
  constexpr int kThreads = 256;
  Launch(ctx, ForEachKernel<Body>, {LoopingBlocks(ctx, CeilDiv(count, kThreads)), kThreads}, count,
         body);
}

}  // namespace pmd
