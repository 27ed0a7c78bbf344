// Named wrappers for the PTX that the Hopper kernels use. Addresses are in shared memory.
#pragma once

#include <cuda.h>

#include "kernels/common/panels.cuh"

namespace pmd {

constexpr int kWarpgroup = 4 * kWarpSize;

__device__ __forceinline__ void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void Arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// True in one lane of a warp. Unlike a test of the lane's number, it tells the compiler so.
__device__ __forceinline__ bool IsElected() {
  uint32_t is_elected;
  asm volatile("{\n.reg .pred is;\nelect.sync _|is, 0xffffffff;\nselp.u32 %0, 1, 0, is;\n}"
               : "=r"(is_elected));
  return is_elected;
}

// Also keeps the barrier's phase open until TMA has delivered this many bytes.
__device__ __forceinline__ void ArriveAndExpect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier cp.async copies are done.
__device__ __forceinline__ void ArriveAfterCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns once the phase of this parity is complete. Before any phase, parity 1 counts as complete.
__device__ __forceinline__ void WaitForPhase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "WAIT:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra WAIT;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders this thread's ordinary accesses to shared memory with those of TMA and wgmma.
__device__ __forceinline__ void FenceSharedForAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Has TMA copy one panel of matrix number `matrix`. Whatever lies outside it becomes zeros.
__device__ __forceinline__ void LoadPanel(const CUtensorMap& map, int matrix, int row, int column,
                                          uint32_t to, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier)
      : "memory");
}

// Makes L2 drop a line before others.
__device__ __forceinline__ uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// LoadPanel() for a panel that is unlikely to be read again.
__device__ __forceinline__ void LoadPanelOnce(const CUtensorMap& map, int matrix, int row,
                                              int column, uint32_t to, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "l"(EvictFirst())
      : "memory");
}

// LoadPanel() into both blocks of a cluster of two, each of which counts the bytes at its barrier.
__device__ __forceinline__ void LoadPanelForPair(const CUtensorMap& map, int matrix, int row,
                                                 int column, uint32_t to, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

// Has TMA write one panel of a single matrix. Whatever lies outside it is left out.
__device__ __forceinline__ void StorePanel(const CUtensorMap& map, int row, int column,
                                           uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(0), "r"(from)
      : "memory");
}

// Waits until TMA has read the panels that this thread stored, or until it has written them.
__device__ __forceinline__ void AwaitPanelsRead() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
__device__ __forceinline__ void AwaitPanelsWritten() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// The same address in another block of the cluster, or in this one.
__device__ __forceinline__ uint32_t InBlock(uint32_t address, uint32_t block) {
  uint32_t there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address), "r"(block));
  return there;
}

__device__ __forceinline__ void ArriveInBlock(uint32_t barrier, uint32_t block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(barrier, block))
               : "memory");
}

constexpr bool kCanSendToBlock = CUDART_VERSION >= 12010;

// Stores 16 bytes in a block of the cluster, and arrives at a barrier there, which waits for them.
__device__ __forceinline__ void SendToBlock(uint4 words, uint32_t to, uint32_t barrier,
                                            uint32_t block) {
#if CUDART_VERSION >= 12010
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%5], 16;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%4], {%0, %1, %2, %3}, [%5];" ::"r"(words.x),
      "r"(words.y), "r"(words.z), "r"(words.w), "r"(InBlock(to, block)),
      "r"(InBlock(barrier, block))
      : "memory");
#endif
}

// Waits for every thread of this warpgroup.
__device__ __forceinline__ void SyncWarpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / kWarpgroup) : "memory");
}

// Waits for every thread of the cluster.
__device__ __forceinline__ void SyncCluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Stores four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void StoreMatrices(uint32_t address, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// A whole warpgroup gives up registers, or takes those that another gave up.
template <int kCount>
__device__ __forceinline__ void KeepRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Describes neighbouring panels to wgmma, from term `k` of the sum on. Groups of 8 rows are 1,024
// bytes apart. Where the sum runs down the rows, the result's side goes on in the next panel.
template <bool kSumsRows>
__device__ __forceinline__ uint64_t DescribePanels(uint32_t panels, int k) {
  constexpr uint32_t kSwizzle128 = 1, kLeadingBytes = kSumsRows ? kPanelBytes : 16;
  // Sums rather than masks, so that a step's descriptions differ by constants.
  const uint32_t low = ((panels & 0x3ffff) >> 4) + (kLeadingBytes >> 4 << 16) +
                       k * (kSumsRows ? kPanelRowBytes : 2) / 16;
  return uint64_t{1024 >> 4 | kSwizzle128 << 30} << 32 | low;
}

__device__ __forceinline__ void BeginWgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void CommitWgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Waits until at most kPending committed groups are still running.
template <int kPending>
__device__ __forceinline__ void WaitForWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across this point.
template <int kCount>
__device__ __forceinline__ void PinSums(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// clang-format off
#define PMD_FIRST_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PMD_NEXT_64 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PMD_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define PMD_SUMS_16(i) PMD_SUMS_4(i), PMD_SUMS_4(i + 4), PMD_SUMS_4(i + 8), PMD_SUMS_4(i + 12)
#define PMD_SUMS_64(i) PMD_SUMS_16(i), PMD_SUMS_16(i + 16), PMD_SUMS_16(i + 32), PMD_SUMS_16(i + 48)
#define PMD_WGMMA_INPUTS "l"(a), "l"(b), "r"(int{adds}), "n"(int{kSumsRowsOfA}), "n"(int{kSumsRowsOfB})
#define PMD_WGMMA(type)                                                                   \
  if constexpr (kCount == 64) {                                                           \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %66, 0;\n"                       \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type             \
                 " {" PMD_FIRST_64 "}, %64, %65, adds, 1, 1, %67, %68;\n}"                \
                 : PMD_SUMS_64(0) : PMD_WGMMA_INPUTS);                                    \
  } else {                                                                                \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %130, 0;\n"                      \
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type             \
                 " {" PMD_FIRST_64 ", " PMD_NEXT_64 "},"                                  \
                 " %128, %129, adds, 1, 1, %131, %132;\n}"                                \
                 : PMD_SUMS_64(0), PMD_SUMS_64(64) : PMD_WGMMA_INPUTS);                   \
  }
// clang-format on

// A warpgroup adds 16 terms to its 64 rows of 2 * kCount sums. A warp has 16 of the rows. For each
// 8 columns, a lane holds two neighbouring sums of row lane / 4, then two of the row 8 below.
// Without `adds`, the sums start from zero.
template <typename T, bool kSumsRowsOfA, bool kSumsRowsOfB, int kCount>
__device__ __forceinline__ void Wgmma(float (&sums)[kCount], uint64_t a, uint64_t b,
                                      bool adds = true) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    PMD_WGMMA("bf16")
  } else {
    PMD_WGMMA("f16")
  }
}

// The same for 32 terms of e4m3, which must run along the rows of both operands.
template <bool kAdds>
__device__ __forceinline__ void WgmmaE4M3(float (&sums)[64], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" PMD_FIRST_64
               "}, %64, %65, %66, 1, 1;"
               : PMD_SUMS_64(0)
               : "l"(a), "l"(b), "n"(int{kAdds}));
}

}  // namespace pmd
