// The arithmetic of quantising, which gives the same bits on the host and the device.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/numeric.h"

namespace pmd {

constexpr uint32_t kInfinityBits = 0x7f800000u;

// As integers, these sort as the magnitudes do, with NaN highest.
PMD_HOST_DEVICE uint32_t MagnitudeBits(float value) {
  return BitCast<uint32_t>(value) & 0x7fffffffu;
}

// The largest MagnitudeBits, though any NaN may stand for another.
template <int kCount>
PMD_HOST_DEVICE uint32_t PeakOf(const float (&values)[kCount]) {
  float peak = 0;
  PMD_UNROLL
  for (const float value : values) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
#else
    peak = BitCast<float>(Max(BitCast<uint32_t>(peak), MagnitudeBits(value)));
#endif
  }
  return BitCast<uint32_t>(peak);
}

// A block's scale, from its largest MagnitudeBits. There is one NaN, whatever the block held.
PMD_HOST_DEVICE float ScaleOf(uint32_t peak, bool power_of_two) {
  const float scale = Max(BitCast<float>(Min(peak, kInfinityBits)), 1e-10f) / 448.0f;
  const uint32_t fraction = power_of_two ? 0x7fffffu : 0u;
  const uint32_t rounded_up = (BitCast<uint32_t>(scale) + fraction) & ~fraction;
  return BitCast<float>(peak > kInfinityBits ? 0x7fc00000u : rounded_up);
}

// Rounds to the nearest e4m3, ties to even, for a magnitude below 464 or NaN. NaN loses its sign.
PMD_HOST_DEVICE uint8_t E4M3Bits(float value) {
  const uint32_t magnitude = MagnitudeBits(value);
  const uint32_t normal = (magnitude - (120u << 23) + 0x7ffffu + (magnitude >> 20 & 1u)) >> 20;
  // A float near 2^14 has e4m3's subnormal spacing, so adding 2^14 does the rounding.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0x1p14f) - (141u << 23);
  // Masks, since GCC does not vectorise a choice that could skip a float operation.
  const uint32_t is_small = -uint32_t{magnitude < (121u << 23)};
  const uint32_t is_nan = -uint32_t{magnitude > kInfinityBits};
  const uint32_t sign = BitCast<uint32_t>(value) >> 24 & 0x80u;
  return ((sign | (subnormal & is_small) | (normal & ~is_small)) & ~is_nan) | (0x7fu & is_nan);
}

// Divides many values by one divisor, with the bits of a true division, on a GPU in three
// instructions each. The product with the correctly rounded reciprocal is nearly right, and one
// fused multiply-add finds the remainder that corrects it (Markstein's method). A quotient below
// 2^-60 may be inexact, but keeps its sign, and is zero as e4m3 either way.
struct Divisor {
  float value, reciprocal;

  // For a `value` from 2^-43 to 2^120, infinity or NaN.
  PMD_HOST_DEVICE static Divisor Of(float value) {
#ifdef __CUDA_ARCH__
    // With infinity in the remainder, every quotient would be NaN.
    return {fminf(value, FLT_MAX), 1.0f / value};
#else
    return {value};
#endif
  }

  PMD_HOST_DEVICE float Into(float dividend) const {
#ifdef __CUDA_ARCH__
    const float near = dividend * reciprocal;
    // With the remainder's signs the other way round, -0 would become 0.
    return fmaf(fmaf(near, value, -dividend), -reciprocal, near);
#else
    return dividend / value;
#endif
  }
};

// The codes of four values, each divided by `scale`. The first goes in the low byte.
PMD_HOST_DEVICE uint32_t FourE4M3(const float* values, const Divisor& scale) {
  const float a = scale.Into(values[0]), b = scale.Into(values[1]);
  const float c = scale.Into(values[2]), d = scale.Into(values[3]);
#if __CUDA_ARCH__ >= 900 || \
    (__CUDA_ARCH__ == 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
  // Written so, the second conversion also packs the word. CUDA's functions take three more steps.
  uint32_t codes;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n"
      "}"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
#else
  return E4M3Bits(a) | E4M3Bits(b) << 8 | E4M3Bits(c) << 16 | uint32_t{E4M3Bits(d)} << 24;
#endif
}

}  // namespace pmd
