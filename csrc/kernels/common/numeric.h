// Floating-point storage types and their conversions, alike on the host and the device.
#pragma once

#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

#include "kernels/common/common.h"

namespace pmd {

enum class FloatType { kFloat16, kBFloat16, kFloat32, kFloat64, kE4M3, kE5M2 };

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct E4M3 {
  uint8_t bits;
};
struct E5M2 {
  uint8_t bits;
};

template <typename T>
constexpr bool kIsFloat8 = sizeof(T) == 1;
// The type in which rows of T are summed, and the type of the result.
template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <typename T>
using ResultOf = std::conditional_t<kIsFloat8<T>, BFloat16, T>;

template <typename To, typename From>
PMD_HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

PMD_HOST_DEVICE float Widen(float value) { return value; }
PMD_HOST_DEVICE double Widen(double value) { return value; }
PMD_HOST_DEVICE float Widen(BFloat16 value) { return BitCast<float>(uint32_t{value.bits} << 16); }

PMD_HOST_DEVICE float Widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = value.bits & 0x7fffu;
  const uint32_t rebias = magnitude >= 0x7c00u ? 224u : 112u;  // infinities and NaNs stay so
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return BitCast<float>((value.bits & 0x8000u) << 16 | (magnitude < 0x400u ? subnormal : normal));
#endif
}

PMD_HOST_DEVICE float Widen(E5M2 value) {
  return Widen(Float16{static_cast<uint16_t>(value.bits << 8)});
}

PMD_HOST_DEVICE float Widen(E4M3 value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return Widen(Float16{__nv_cvt_fp8_to_halfraw(value.bits, __NV_E4M3).x});
#else
  // Shifted into a float16's fields, the value is 2^8 too small. E4M3 has one NaN and no infinity.
  const uint32_t magnitude = value.bits & 0x7fu;
  const uint32_t half = (value.bits & 0x80u) << 8 | (magnitude == 0x7fu ? 0x7e00u : magnitude << 7);
  return Widen(Float16{static_cast<uint16_t>(half)}) * 256.0f;
#endif
}

// Rounds to the nearest T, ties to even.
template <typename T>
PMD_HOST_DEVICE T Narrow(SumOf<T> value) {
  return value;
}

template <>
PMD_HOST_DEVICE BFloat16 Narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  // CUDA 11.8 and 12.0 declare __bfloat16_as_ushort only for sm_80 and later.
  return {static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(value)).x};
#else
  const uint32_t bits = BitCast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fffu : rounded)};
#endif
}

template <>
PMD_HOST_DEVICE Float16 Narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t bits = BitCast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffu;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  // A float near 0.5 has float16's subnormal spacing, so adding 0.5 does the rounding.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - (126u << 23);
  const uint32_t finite = magnitude < (113u << 23) ? subnormal : Min(normal, 0x7c00u);
  return {
      static_cast<uint16_t>(magnitude > 0x7f800000u ? 0x7fffu : (bits >> 16 & 0x8000u) | finite)};
#endif
}

// An array of float16, bfloat16, float32 or float64, for operands whose type is not a template's.
struct Floats {
  void* data = nullptr;
  FloatType type = FloatType::kFloat32;

  PMD_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // Like Load and Store, not for float8.
  PMD_HOST_DEVICE int ItemBytes() const {
    return type == FloatType::kFloat64 ? 8 : type == FloatType::kFloat32 ? 4 : 2;
  }

  template <typename Sum>
  PMD_HOST_DEVICE Sum Load(int64_t i) const {
    if (type == FloatType::kFloat32) return static_cast<const float*>(data)[i];
    if (type == FloatType::kBFloat16) return Widen(static_cast<const BFloat16*>(data)[i]);
    if (type == FloatType::kFloat16) return Widen(static_cast<const Float16*>(data)[i]);
    return static_cast<Sum>(static_cast<const double*>(data)[i]);
  }

  template <typename Sum>
  PMD_HOST_DEVICE void Store(int64_t i, Sum value) const {
    if (type == FloatType::kFloat32) {
      static_cast<float*>(data)[i] = static_cast<float>(value);
    } else if (type == FloatType::kBFloat16) {
      static_cast<BFloat16*>(data)[i] = Narrow<BFloat16>(static_cast<float>(value));
    } else if (type == FloatType::kFloat16) {
      static_cast<Float16*>(data)[i] = Narrow<Float16>(static_cast<float>(value));
    } else {
      static_cast<double*>(data)[i] = value;
    }
  }
};

// An unsigned key that sorts as `value` does, with NaN lowest and -0 equal to 0.
template <typename T>
using KeyOf = std::conditional_t<std::is_same_v<T, double>, uint64_t, uint32_t>;

template <typename T>
PMD_HOST_DEVICE KeyOf<T> OrderKey(T value) {
  constexpr KeyOf<T> kSign = KeyOf<T>{1} << (8 * sizeof(T) - 1);
  if (value != value) return 0;
  const auto bits = BitCast<KeyOf<T>>(value);
  return value < 0 ? ~bits : bits | kSign;
}

// Calls `body` with a value of the storage type that `type` names.
template <typename Body>
void VisitFloat(FloatType type, Body&& body) {
  switch (type) {
    case FloatType::kFloat16:
      return body(Float16{});
    case FloatType::kBFloat16:
      return body(BFloat16{});
    case FloatType::kFloat32:
      return body(float{});
    case FloatType::kFloat64:
      return body(double{});
    default:
      throw std::logic_error("this kernel takes no float8");
  }
}

template <typename Body>
void VisitFloatOrFloat8(FloatType type, Body&& body) {
  if (type == FloatType::kE4M3) return body(E4M3{});
  if (type == FloatType::kE5M2) return body(E5M2{});
  VisitFloat(type, body);
}

// Calls `body` with a value of the type in which `type` is summed.
template <typename Body>
void VisitSum(FloatType type, Body&& body) {
  if (type == FloatType::kFloat64) return body(double{});
  body(float{});
}

}  // namespace pmd
