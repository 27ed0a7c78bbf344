// Named wrappers for PTX. Those that need sm_90 compile to nothing for older GPUs.
#pragma once

#include <cstdint>

namespace pmd {

// For programmatic dependent launch. Returns once the previous kernel in the stream has finished
// and its writes are visible. That kernel has waited in the same way, or did not start early, so
// all earlier kernels have finished too.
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

// Fetches one line into L2. It is safe before WaitForPriorKernel(): every write goes through L2, so
// a line there is never stale.
__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Prefetches a range into L2 with one bulk asynchronous copy. Address and size are multiples of 16.
__device__ __forceinline__ void BulkPrefetchToL2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// One store of 16 bytes. Written in C++, nvcc 13.0 splits some of them into four.
__device__ __forceinline__ void Store16(void* address, uint4 words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w));
}

__device__ __forceinline__ uint64_t NanosecondClock() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace pmd
