// Here alone a multiply and an add may fuse, which doubles the speed.
#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "kernels/experts/cpu_block.h"

namespace pmd {
namespace {

#define PMD_INLINE __attribute__((always_inline)) inline

// kRows rows by two vectors of sums stay in registers for the whole depth.
template <typename Sum, int kBytes, int kRows, bool kByColumns>
PMD_INLINE void MultiplyInRegisters(const Block<Sum>& block) {
  typedef Sum Vector __attribute__((vector_size(kBytes), aligned(sizeof(Sum)), may_alias));
  constexpr int kLanes = kBytes / sizeof(Sum);
  constexpr int kDown = kByColumns ? 1 : kBlockStride, kAlong = kByColumns ? kBlockStride : 1;
  for (int j = 0; j < block.width; j += 2 * kLanes) {
    for (int i = 0; i < block.height; i += kRows) {
      Sum* const sums = block.sums + i * kBlockStride + j;
      Vector left[kRows], right[kRows];
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Vector* old = reinterpret_cast<const Vector*>(sums + r * kBlockStride);
        left[r] = block.adds ? old[0] : Vector{};
        right[r] = block.adds ? old[1] : Vector{};
      }
      const Sum *scalars = block.scalars + i * kDown, *vectors = block.vectors + j;
      for (int k = 0; k < block.depth; ++k, scalars += kAlong, vectors += kBlockStride) {
        const Vector first = reinterpret_cast<const Vector*>(vectors)[0];
        const Vector second = reinterpret_cast<const Vector*>(vectors)[1];
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          left[r] += scalars[r * kDown] * first;
          right[r] += scalars[r * kDown] * second;
        }
      }
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        reinterpret_cast<Vector*>(sums + r * kBlockStride)[0] = left[r];
        reinterpret_cast<Vector*>(sums + r * kBlockStride)[1] = right[r];
      }
    }
  }
}

template <typename Sum, int kBytes, int kRows>
PMD_INLINE void MultiplyWith(const Block<Sum>& block) {
  if (block.by_columns) return MultiplyInRegisters<Sum, kBytes, kRows, true>(block);
  MultiplyInRegisters<Sum, kBytes, kRows, false>(block);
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
