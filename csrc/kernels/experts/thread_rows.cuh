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
      CopyAsync(to + i * kStep * kPanelRowBytes, is_real ? from : matrix.data, is_real);
    }
  }
};

}  // namespace pmd
