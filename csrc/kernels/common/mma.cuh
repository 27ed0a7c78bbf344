// Named wrappers for the PTX of sm_80's tensor cores. They compile to nothing for older GPUs.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.h"

namespace pmd {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes to shared memory. If not `inside`, it reads nothing and writes zeros.
// L2 fetches 256 bytes at once, since the next step needs the rest.
__device__ __forceinline__ void CopyAsync(uint32_t to, const void* from, bool inside) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{\n.reg .pred outside;\nsetp.eq.u32 outside, %2, 0;\n"
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, outside;\n}" ::"r"(to),
      "l"(from), "r"(uint32_t{inside})
      : "memory");
#endif
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all groups of this thread but the latest kPending.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

__device__ __forceinline__ uint4 LoadShared16(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ __forceinline__ void StoreShared4(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ __forceinline__ void StoreShared16(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// 16 outer by 16 inner indices of an operand, as four 8 x 8 matrices. Matrix j has outer half j % 2
// and inner half j / 2. Of each, a lane holds outer index lane / 4 and inner pair lane % 4.
struct Fragment {
  uint32_t matrix[4];
};

// Lane l gives the address of row l % 8 of matrix l / 8. A row is eight inner indices, or with
// kTranspose eight outer ones.
template <bool kTranspose>
__device__ __forceinline__ Fragment LoadMatrices(uint32_t row) {
  Fragment f{};
#if __CUDA_ARCH__ >= 800
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.matrix[0]), "=r"(f.matrix[1]), "=r"(f.matrix[2]), "=r"(f.matrix[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.matrix[0]), "=r"(f.matrix[1]), "=r"(f.matrix[2]), "=r"(f.matrix[3])
                 : "r"(row)
                 : "memory");
  }
#endif
  return f;
}

#define PMD_MMA(type)                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                    \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])              \
               : "r"(a.matrix[0]), "r"(a.matrix[1]), "r"(a.matrix[2]), "r"(a.matrix[3]), \
                 "r"(b.matrix[half]), "r"(b.matrix[half + 2]))

// Adds the product of `a` and one outer half of `b` to 16 x 8 sums. A lane holds column pair
// lane % 4 of row lane / 4, and then of the row 8 below.
template <typename T>
__device__ __forceinline__ void MultiplyAdd(float (&sums)[4], const Fragment& a, const Fragment& b,
                                            int half) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, BFloat16>) {
    PMD_MMA("bf16");
  } else {
    PMD_MMA("f16");
  }
#endif
}

// Two sums as two values of T, the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t NarrowPair(float first, float second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return BitCast<uint32_t>(__floats2bfloat162_rn(first, second));
  } else {
    return BitCast<uint32_t>(__floats2half2_rn(first, second));
  }
}

}  // namespace pmd
