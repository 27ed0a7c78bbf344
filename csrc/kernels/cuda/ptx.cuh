// Named wrappers for PTX. Those that need sm_90 compile to nothing for older GPUs.
#pragma once

#include <cstdint>

namespace pmd {

// Returns once every earlier kernel of the stream has finished and its writes are visible.
__device__ __forceinline__ void WaitForPriorKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start and run as far as its own WaitForPriorKernel().
__device__ __forceinline__ void ReleaseNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Fetches a range into L2, by the copy engine. Address and size are multiples of 16. It is safe
// before WaitForPriorKernel(): every write goes through L2, so a line there is never stale.
__device__ __forceinline__ void BulkPrefetchToL2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

__device__ __forceinline__ uint64_t NanosecondClock() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace pmd
