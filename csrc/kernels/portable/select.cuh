// The top values of each segment, by a radix select with one block per segment.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.h"
#include "kernels/common/ptx.cuh"
#include "kernels/portable/segment.h"

namespace pmd {

template <typename Sum, int kThreads, typename Segments>
__global__ void __launch_bounds__(kThreads) SelectTopKernel(Segments segments) {
  using Key = KeyOf<Sum>;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  constexpr int kDigits = 256, kItems = 4;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ int histogram[kDigits], found_digit, found_ties;

  WaitForPriorKernel();
  const Segment<Sum> segment = segments.At(blockIdx.x);
  if (segment.length == 0) return;

  // Find the lowest kept key, a byte at a time. `ties` is how many keys with the prefix found so
  // far are still to be kept. With nothing to keep, no key is above the threshold and no tie
  // counts.
  Key threshold = segment.keep > 0 ? 0 : ~Key{0};
  int ties = segment.keep;
  for (int shift = 8 * sizeof(Key) - 8; shift >= 0 && segment.keep > 0; shift -= 8) {
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < segment.length; i += kThreads) {
      const Key key = OrderKey(segment.values[i]) >> shift;
      if (key >> 8 == threshold) atomicAdd(&histogram[key % kDigits], 1);
    }
    __syncthreads();
    const int digit = kDigits - 1 - static_cast<int>(threadIdx.x);
    const int count = digit >= 0 ? histogram[digit] : 0;
    int higher;
    Scan(scan_storage).ExclusiveSum(count, higher);
    if (higher < ties && ties <= higher + count) {
      found_digit = digit;
      found_ties = ties - higher;
    }
    __syncthreads();
    threshold = threshold << 8 | found_digit;
    ties = found_ties;
  }

  // Walk the segment in order. One scan counts both the keys above the threshold, in the low half
  // of a word, and those equal to it, in the high half.
  int above_before = 0, equal_before = 0;
  for (uint32_t first = 0; first < segment.length; first += kThreads * kItems) {
    int marks[kItems], sums[kItems], total;
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      const uint32_t i = first + threadIdx.x * kItems + j;
      marks[j] = 0;
      if (i >= segment.length) continue;
      const Key key = OrderKey(segment.values[i]);
      marks[j] = (key > threshold) | (key == threshold) << 16;
    }
    Scan(scan_storage).ExclusiveSum(marks, sums, total);
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      const uint32_t i = first + threadIdx.x * kItems + j;
      if (i >= segment.length) break;
      const int above = above_before + (sums[j] & 0xffff), equal = equal_before + (sums[j] >> 16);
      const bool kept = marks[j] == 1 || (marks[j] > 1 && equal < ties);
      segments.Emit(blockIdx.x, i, kept ? above + Min(equal, ties) : -1);
    }
    above_before += total & 0xffff;
    equal_before += total >> 16;
    __syncthreads();
  }
}

template <typename Sum, typename Segments>
void SelectTop(const CudaContext& ctx, int64_t num_segments, int64_t usual_length,
               const Segments& segments) {
  if (usual_length <= 2048) {
    Launch(ctx, SelectTopKernel<Sum, 256, Segments>, {num_segments, 256}, segments);
  } else {
    Launch(ctx, SelectTopKernel<Sum, 1024, Segments>, {num_segments, 1024}, segments);
  }
}

}  // namespace pmd
