// A pack is several elements that one vectorised load or store moves.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/gather/gather.h"

namespace pmd {

// Elements per 16 bytes of the result.
template <typename T>
constexpr int kPackSize = 16 / sizeof(ResultOf<T>);

// Stored as 32-bit words, so that a loaded pack does not take a register for each element.
template <typename T, int N>
struct alignas(Min<size_t>(sizeof(T) * N, 16)) Pack {
  using Word = std::conditional_t<sizeof(T) * N % 4 == 0, uint32_t, T>;
  Word words[sizeof(T) * N / sizeof(Word)];

  __device__ static Pack Load(const void* base, int64_t at) {
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(base) + at);
  }
  __device__ void Store(void* base, int64_t at) const {
    if constexpr (sizeof(Pack) == 16) {
      Store16(static_cast<T*>(base) + at, {words[0], words[1], words[2], words[3]});
    } else {
      *reinterpret_cast<Pack*>(static_cast<T*>(base) + at) = *this;
    }
  }

  template <typename Sum>
  __device__ void WidenTo(Sum (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (sizeof(T) < 4 && N > 1) {
        constexpr int kPerWord = 4 / sizeof(T);
        const uint32_t bits = words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T));
        values[i] = Widen(T{static_cast<decltype(T::bits)>(bits)});
      } else {
        T element;
        memcpy(&element, reinterpret_cast<const char*>(words) + i * sizeof(T), sizeof(T));
        values[i] = Widen(element);
      }
    }
  }

  __device__ static Pack Narrowed(const SumOf<T> (&values)[N]) {
    Pack pack;
    if constexpr (sizeof(T) == 2 && N > 1) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        pack.words[i / 2] = std::is_same_v<T, BFloat16>
                                ? BitCast<uint32_t>(__floats2bfloat162_rn(values[i], values[i + 1]))
                                : BitCast<uint32_t>(__floats2half2_rn(values[i], values[i + 1]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const T element = Narrow<T>(values[i]);
        memcpy(reinterpret_cast<char*>(pack.words) + i * sizeof(T), &element, sizeof(T));
      }
    }
    return pack;
  }
};

// Adds N elements of a bias or a residual, which is float32 or `Result`.
template <typename Result, int N>
__device__ __forceinline__ void AddFloats(Floats from, int64_t at, SumOf<Result> (&sums)[N]) {
  SumOf<Result> values[N];
  if (sizeof(Result) < 4 && from.type == FloatType::kFloat32) {
    Pack<float, N>::Load(from.data, at).WidenTo(values);
  } else {
    Pack<Result, N>::Load(from.data, at).WidenTo(values);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] += values[i];
}

// Widens a pack of a row, and applies its scale and its bias.
template <bool kBias, typename T, int N>
__device__ __forceinline__ void RowValues(const GatherArgs& args, const Pack<T, N>& pack, int row,
                                          int64_t column, SumOf<T> (&values)[N]) {
  pack.WidenTo(values);
  if constexpr (kIsFloat8<T>) {
    const float scale = args.scales.At(row, column);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= scale;
  }
  if constexpr (kBias) {
    const int64_t bias = args.BiasOf(row);
    if (bias >= 0) AddFloats<ResultOf<T>>(args.bias, bias + column, values);
  }
}

template <typename T, typename... Pointers>
bool FitsPacks(int64_t hidden, Pointers... pointers) {
  return hidden % kPackSize<T> == 0 && CommonAlignment(pointers...) == 16;
}

}  // namespace pmd
