// The operands of the tensor-core products, on their way through shared memory.
#pragma once

#include "kernels/common/mma.cuh"
#include "kernels/router/product.cuh"
#include "kernels/router/term_products.h"

namespace pmd::router {

constexpr int kMmaThreads = 256;
constexpr int kStages = 3;

// One step of an operand in shared memory: kOuter by kStepDepth values of each term. Its rows are
// those of the matrix, so they run along the depth if kAlongDepth, and across it if not.
template <int kOuter, int kNumTerms, bool kAlongDepth>
struct Tile {
  static constexpr int kTerms = kNumTerms;
  static constexpr int kRowChunks = (kAlongDepth ? kStepDepth : kOuter) / kChunk;
  static constexpr int kTermBytes = kOuter * kStepDepth * sizeof(BFloat16);
  static constexpr int kBytes = kTerms * kTermBytes;
  static constexpr int kRowsAtOnce = kMmaThreads / kRowChunks;
  static constexpr int kCopies = kTermBytes / 16 / kMmaThreads;
  static_assert(kCopies > 0 && (kRowChunks == 4 || kRowChunks % 8 == 0));

  // Chunks change places within a row, so that a chunk of eight rows in a row covers all banks.
  __device__ static uint32_t Offset(int row, int chunk) {
    return 16 * (row * kRowChunks + (chunk ^ (kRowChunks == 4 ? row / 2 % 4 : row % 8)));
  }

  // Zeros stand in for whatever lies outside the matrix.
  __device__ static void Copy(uint32_t tile, const Terms& from, int64_t outer, int64_t step) {
    const int row = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
    const int64_t first_row = (kAlongDepth ? outer : step * kStepDepth) + row;
    const int64_t column = (kAlongDepth ? step * kStepDepth : outer) + chunk * kChunk;
    const BFloat16* first = from.data + first_row * from.width + column;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const bool inside = first_row + i * kRowsAtOnce < from.rows && column < from.width;
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        const BFloat16* source = first + (term * from.rows + i * kRowsAtOnce) * from.width;
        CopyAsync(tile + term * kTermBytes + Offset(row + i * kRowsAtOnce, chunk), source, inside);
      }
    }
  }

  // `outer` and `inner` are multiples of 16.
  __device__ static Fragment Read(uint32_t tile, int term, int outer, int inner) {
    const int row = threadIdx.x % 8;
    outer += threadIdx.x / 8 % 2 * 8;
    inner += threadIdx.x / 16 % 2 * 8;
    const uint32_t offset =
        kAlongDepth ? Offset(outer + row, inner / kChunk) : Offset(inner + row, outer / kChunk);
    return LoadMatrices<!kAlongDepth>(tile + term * kTermBytes + offset);
  }
};

// Calls multiply(a_tile, b_tile) for each of the block's steps, while later ones are on their way.
template <typename ATile, typename BTile, typename Multiply>
__device__ __forceinline__ void ForEachStep(const Terms& a, const Terms& b, const BlockWork& work,
                                            Multiply multiply) {
  extern __shared__ __align__(128) uint4 router_stages[];
  const uint32_t stages = SharedAddress(router_stages);
  const auto stage_of = [&](int step) {
    return stages + step % kStages * (ATile::kBytes + BTile::kBytes);
  };
  // A group is closed even if it is empty, so that each step is a fixed number of groups back.
  const auto start = [&](int step) {
    if (step < work.steps) {
      ATile::Copy(stage_of(step), a, work.row, work.first_step + step);
      BTile::Copy(stage_of(step) + ATile::kBytes, b, work.column, work.first_step + step);
    }
    CommitCopies();
  };
  for (int step = 0; step < kStages - 1; ++step) start(step);
  for (int step = 0; step < work.steps; ++step) {
    AwaitCopies<kStages - 2>();
    __syncthreads();  // this step has arrived, and every warp is done with the stage of the last
    start(step + kStages - 1);
    multiply(stage_of(step), stage_of(step) + ATile::kBytes);
  }
}

template <typename ATile, typename BTile>
constexpr size_t kStagesBytes = kStages * (ATile::kBytes + BTile::kBytes);

}  // namespace pmd::router
