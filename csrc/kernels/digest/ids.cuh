// How a block reads expert ids and counts them.
#pragma once

#include "kernels/common/common.h"
#include "kernels/common/ptx.cuh"

namespace pmd {

struct InvalidIds {
  int count;
  uint32_t first_slot;

  __device__ void Add(int more, uint32_t slot) {
    atomicAdd(&count, more);
    atomicMin(&first_slot, slot);
  }
};

// Each thread prefetches one cache line of the ids in [begin, end).
__device__ __forceinline__ void PrefetchIds(Integers ids, uint32_t begin, uint32_t end) {
  const uint32_t slot = begin + threadIdx.x * (32 >> ids.is_int64);
  if (slot < end) PrefetchToL2(static_cast<const int*>(ids.data) + (slot << ids.is_int64));
}

// Loads the ids of the slots first, first + step, ..., with -1 from `end` on. An int64 id that does
// not fit in 32 bits becomes another invalid id.
//
// All loads are issued before any result is used, since even a predicated-off instruction would
// stall on one. They bypass L1, which may be stale before WaitForPriorKernel().
template <int N>
__device__ __forceinline__ void LoadIds(Integers ids, uint32_t first, uint32_t step, uint32_t end,
                                        int (&loaded)[N]) {
  if (ids.is_int64) {
    const auto* from = static_cast<const long long*>(ids.data) + first;
    long long wide[N];
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = first + i * step < end ? __ldcg(from + i * step) : -1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      loaded[i] = wide[i] == static_cast<int>(wide[i]) ? wide[i] : INT32_MIN;
    }
  } else {
    const int* from = static_cast<const int*>(ids.data) + first;
#pragma unroll
    for (int i = 0; i < N; ++i) loaded[i] = first + i * step < end ? __ldcg(from + i * step) : -1;
  }
}

// Adds each slot of [begin, end) to histogram_of(slot), in no order. A slot that names no expert
// goes to one more bin after the experts', which saves a branch.
template <int kThreads, int kInFlight, typename HistogramOf>
__device__ __forceinline__ void CountSlots(Integers ids, uint32_t num_experts, uint32_t begin,
                                           uint32_t end, InvalidIds& invalid,
                                           HistogramOf histogram_of) {
#pragma unroll 1
  for (uint32_t first = begin + threadIdx.x; first < end; first += kInFlight * kThreads) {
    int loaded[kInFlight];
    LoadIds(ids, first, kThreads, end, loaded);
    unsigned wrong = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t bin = Min<uint32_t>(loaded[i], num_experts);
      atomicAdd(histogram_of(first + i * kThreads) + bin, 1);
      wrong |= (bin == num_experts && loaded[i] != -1) << i;
    }
    if (wrong) invalid.Add(__popc(wrong), first + (__ffs(wrong) - 1) * kThreads);
  }
}

}  // namespace pmd
