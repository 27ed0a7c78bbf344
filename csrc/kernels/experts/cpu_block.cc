// Here alone a multiply and an add may fuse, which doubles the speed.
#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "kernels/experts/cpu_block.h"

#include <algorithm>

namespace pmd {
namespace {

#define PMD_INLINE __attribute__((always_inline)) inline

// Where the first factor of a block's product lies.
enum class Scalars { kPacked, kPackedByColumns, kInPlace };

// Operands in place come from memory. They are prefetched this many rows ahead.
constexpr int kAhead = 16;

template <typename Sum>
PMD_INLINE void Prefetch(const Sum* from, int64_t offset) {  // it may lie past the array's end
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + offset * sizeof(Sum)), 0, 2);
}

// Scalars are in place only for narrow blocks.
constexpr int VectorsFor(Scalars layout) { return layout == Scalars::kInPlace ? 1 : 2; }

// kRows rows of sums, from (i, j) on, stay in registers for the terms from `begin` to `end`.
template <typename Sum, int kBytes, int kRows, Scalars kLayout>
PMD_INLINE void MultiplyInRegisters(const Block<Sum>& block, int i, int j, int begin, int end) {
  typedef Sum Vector __attribute__((vector_size(kBytes), aligned(sizeof(Sum)), may_alias));
  constexpr int kLanes = kBytes / sizeof(Sum), kVectors = VectorsFor(kLayout);
  constexpr bool kByColumns = kLayout == Scalars::kPackedByColumns;
  constexpr int kAlong = kByColumns ? kBlockStride : 1;
  const int64_t down = kLayout == Scalars::kInPlace ? block.scalars.stride
                       : kByColumns                 ? 1
                                                    : kBlockStride;
  const int64_t stride = block.vectors.stride, sums_stride = block.sums.stride;
  const bool adds = block.adds || begin > 0, prefetches = block.vectors.is_in_place;
  Sum* const sums = block.sums.data + i * sums_stride + j;
  const auto stored = [&](int n) {
    return sums + n / kVectors * sums_stride + n % kVectors * kLanes;
  };
  Vector held[kRows * kVectors];
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    held[n] = adds ? *reinterpret_cast<const Vector*>(stored(n)) : Vector{};
  }
  for (int k = begin; k < end; ++k) {
    const Sum* const scalars = block.scalars.data + i * down + k * kAlong;
    const Sum* const vectors = block.vectors.data + k * stride + j;
    if (kLayout == Scalars::kInPlace) Prefetch(scalars, (kRows + k % kAhead) * down);
    if (kLayout == Scalars::kPacked && prefetches) {
      Prefetch(vectors, kAhead * stride);
      Prefetch(vectors, kAhead * stride + kLanes);
    }
#pragma GCC unroll 24
    for (int n = 0; n < kRows * kVectors; ++n) {
      held[n] +=
          scalars[n / kVectors * down] * reinterpret_cast<const Vector*>(vectors)[n % kVectors];
    }
  }
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) *reinterpret_cast<Vector*>(stored(n)) = held[n];
}

// The last rows take a register tile of a third or two thirds of the usual height.
template <typename Sum, int kBytes, int kRows, Scalars kLayout>
PMD_INLINE void MultiplyInTiles(const Block<Sum>& block) {
  constexpr int kColumns = VectorsFor(kLayout) * kBytes / sizeof(Sum), kThird = kRows / 3;
  static_assert(kWholeRows % kThird == 0 && kWholeColumns % kColumns == 0);
  const int down = (block.height + kRows - 1) / kRows,
            across = (block.width + kColumns - 1) / kColumns;
  // Packed vectors are used a strip at a time, which stays in the L1 cache. Arrays in place are
  // gone through row by row, a few at once.
  const bool by_rows = block.scalars.is_in_place || (block.sums.is_in_place && block.depth <= 32);
  const int piece = block.vectors.is_in_place ? kAhead : kBlockSide;
  for (int begin = 0; begin == 0 || begin < block.depth; begin += piece) {
    const int end = std::min(begin + piece, block.depth);
    for (int outer = 0; outer < (by_rows ? down : across); ++outer) {
      for (int inner = 0; inner < (by_rows ? across : down); ++inner) {
        const int i = (by_rows ? outer : inner) * kRows, j = (by_rows ? inner : outer) * kColumns;
        if (block.height - i > 2 * kThird) {
          MultiplyInRegisters<Sum, kBytes, kRows, kLayout>(block, i, j, begin, end);
        } else if (block.height - i > kThird) {
          MultiplyInRegisters<Sum, kBytes, 2 * kThird, kLayout>(block, i, j, begin, end);
        } else {
          MultiplyInRegisters<Sum, kBytes, kThird, kLayout>(block, i, j, begin, end);
        }
      }
    }
  }
}

template <typename Sum, int kBytes, int kRows>
PMD_INLINE void MultiplyWith(const Block<Sum>& block) {
  if (block.by_columns)
    return MultiplyInTiles<Sum, kBytes, kRows, Scalars::kPackedByColumns>(block);
  if (block.scalars.is_in_place)
    return MultiplyInTiles<Sum, kBytes, kRows, Scalars::kInPlace>(block);
  MultiplyInTiles<Sum, kBytes, kRows, Scalars::kPacked>(block);
}

#ifdef __x86_64__
template <typename Sum>
__attribute__((target("avx512f"))) void MultiplyWithAvx512(const Block<Sum>& block) {
  MultiplyWith<Sum, 64, 12>(block);
}

template <typename Sum>
__attribute__((target("avx2,fma"))) void MultiplyWithAvx2(const Block<Sum>& block) {
  MultiplyWith<Sum, 32, 6>(block);
}
#endif

template <typename Sum>
void MultiplyWithWidest(const Block<Sum>& block) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return MultiplyWithAvx512(block);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return MultiplyWithAvx2(block);
  }
#endif
  MultiplyWith<Sum, 16, 6>(block);
}

}  // namespace

void MultiplyBlock(const Block<float>& block) { MultiplyWithWidest(block); }
void MultiplyBlock(const Block<double>& block) { MultiplyWithWidest(block); }

}  // namespace pmd
