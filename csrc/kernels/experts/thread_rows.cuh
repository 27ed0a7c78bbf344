// Copies rows of a matrix, which may be picked from anywhere in it, into panels.
#pragma once

#include "kernels/common/panels.cuh"
#include "kernels/experts/product.h"

namespace pmd {

// One thread's rows of a window, when kThreads threads copy its first kRows rows. Eight threads
// share a row, a piece each.
template <int kRows, int kThreads>
struct ThreadRows {
  static constexpr int kStep = kThreads / 8, kCount = kRows / kStep;
  uint32_t found[kCount];  // rows of the data; out of range where there is none

  // Nothing here waits for the picks, so that they can load well before Copy().
  __device__ __forceinline__ ThreadRows(const int32_t* picks, uint32_t first, int count) {
    const int own = threadIdx.x % kThreads / 8;
    first += own, count -= own;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      found[i] = i * kStep < count ? first + i * kStep : ~0u;
      if (picks && i * kStep < count) found[i] = (picks + first)[i * kStep];
    }
  }

  // Copies kPanels times 64 columns, from `column` on. Whatever lies outside the matrix becomes
  // zeros. The loading warps set the pace, so this takes three instructions a copy, in 32 bits.
  template <int kPanels = 1>
  __device__ __forceinline__ void Copy(const Matrix& matrix, int column, uint32_t to) const {
    const int piece = threadIdx.x % 8, left = static_cast<int>(matrix.width) - column - piece * 8;
    const uint32_t height = matrix.height, row_bytes = 2 * static_cast<uint32_t>(matrix.width);
    const char* base = static_cast<const char*>(matrix.data) + 2u * (column + piece * 8);
    to += PieceOffset(threadIdx.x % kThreads / 8, piece);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const char* from = base + uint64_t{found[i]} * row_bytes;
#pragma unroll
      for (int j = 0; j < kPanels; ++j) {
        CopyAsync(to + i * kStep * kPanelRowBytes + j * kPanelBytes, from + j * kPanelRowBytes,
                  found[i] < height && j * kPanelSide < left);
      }
    }
  }
};

}  // namespace pmd
