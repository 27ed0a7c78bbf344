// How the tensor-core kernels hold operands in shared memory.
//
// A panel is 64 rows of 64 half-precision values, cut from a row-major matrix. Each row is eight
// pieces of 16 bytes, and piece p of row r lies at position p ^ (r % 8). That is the 128-byte
// swizzle of TMA and wgmma, and it keeps ldmatrix free of bank conflicts.
#pragma once

#include "kernels/common/mma.cuh"

namespace pmd {

constexpr int kPanelSide = 64, kPanelRowBytes = 128, kPanelBytes = kPanelSide * kPanelRowBytes;

// Rows past 63 go on into the next panel.
__device__ __forceinline__ uint32_t PieceOffset(int row, int piece) {
  return row * kPanelRowBytes + ((piece ^ (row & 7)) << 4);
}

}  // namespace pmd
