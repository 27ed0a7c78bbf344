// How the tensor-core kernels hold operands in shared memory, and copy them there with cp.async.
//
// A panel is 64 rows of 64 half-precision values, cut from a row-major matrix. Each row is eight
// pieces of 16 bytes, and piece p of row r lies at position p ^ (r % 8). That is the 128-byte
// swizzle of TMA and wgmma, and it keeps ldmatrix free of bank conflicts.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/experts/cuda_products.h"

namespace pmd {

constexpr int kPanelSide = 64, kPanelRowBytes = 128, kPanelBytes = kPanelSide * kPanelRowBytes;

// Rows past 63 go on into the next panel.
__device__ __forceinline__ uint32_t PieceOffset(int row, int piece) {
  return row * kPanelRowBytes + ((piece ^ (row & 7)) << 4);
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes, or of zeros if not `is_real`. `from` must be valid either way.
__device__ __forceinline__ void CopyPiece(uint32_t to, const void* from, bool is_real) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_real ? 16 : 0)
               : "memory");
#endif
}

// One thread's rows of a window, when kThreads threads copy its first kRows rows. Eight threads
// share a row, a piece each.
template <int kRows, int kThreads>
struct ThreadRows {
  static constexpr int kStep = kThreads / 8, kCount = kRows / kStep;
  int found[kCount];  // rows of the data; out of range where there is none

  // Nothing here waits for the picks, so that they can load well before Copy().
  __device__ __forceinline__ ThreadRows(const int32_t* picks, int64_t first, int count) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = threadIdx.x % kThreads / 8 + i * kStep;
      found[i] = row < count ? first + row : -1;
      if (picks && row < count) found[i] = picks[first + row];
    }
  }

  // Copies the 64 columns from `column` on. Whatever lies outside the matrix becomes zeros.
  __device__ __forceinline__ void Copy(const Matrix& matrix, int column, uint32_t to) const {
    const int piece = threadIdx.x % 8, width = matrix.width;
    to += PieceOffset(threadIdx.x % kThreads / 8, piece);
    const auto* base = static_cast<const uint16_t*>(matrix.data) + column + piece * 8;
    const bool has_column = piece * 8 < width - column;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_real = has_column && InRange(found[i], matrix.height);
      const void* from = base + int64_t{found[i]} * width;
      CopyPiece(to + i * kStep * kPanelRowBytes, is_real ? from : matrix.data, is_real);
    }
  }
};

// Two sums as two values of T, the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t NarrowPair(float first, float second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return BitCast<uint32_t>(__floats2bfloat162_rn(first, second));
  } else {
    return BitCast<uint32_t>(__floats2half2_rn(first, second));
  }
}

template <typename T>
__device__ __forceinline__ float2 LoadPair(const void* data, int64_t at) {
  const uint32_t bits = *reinterpret_cast<const uint32_t*>(static_cast<const T*>(data) + at);
  return {Widen(T{static_cast<uint16_t>(bits)}), Widen(T{static_cast<uint16_t>(bits >> 16)})};
}

}  // namespace pmd
