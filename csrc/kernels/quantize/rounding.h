// The arithmetic of quantising, which gives the same bits on the host and the device.
#pragma once

#include "kernels/common/numeric.h"

namespace pmd {

constexpr uint32_t kInfinityBits = 0x7f800000u;

// As integers, these sort as the magnitudes do, with NaN highest.
PMD_HOST_DEVICE uint32_t MagnitudeBits(float value) {
  return BitCast<uint32_t>(value) & 0x7fffffffu;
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

}  // namespace pmd
