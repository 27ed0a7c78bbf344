// The experts' activations and their derivatives, alike on the host and the device.
#pragma once

#include <cmath>

#include "kernels/common/numeric.h"

namespace pmd {

enum class Activation { kSwiGlu, kClampedSwiGlu, kGelu, kRelu };

// A gated activation takes a gate and an up value; the others take only the first.
PMD_HOST_DEVICE constexpr bool IsGated(Activation kind) {
  return kind == Activation::kSwiGlu || kind == Activation::kClampedSwiGlu;
}

template <typename Sum>
struct Activated {
  Sum value, by_gate, by_up;  // the last two are derivatives
};

template <typename T>
PMD_HOST_DEVICE SumOf<T> Sigmoid(SumOf<T> value) {
#ifdef __CUDA_ARCH__
  // Far more exact than a result in half precision. CUDA's functions would add steps for subnormal
  // values, which make no difference here.
  if constexpr (sizeof(T) == 2) {
    float power, open;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.4426950408889634f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(open) : "f"(1.0f + power));
    return open;
  }
#endif
  return 1 / (1 + std::exp(-value));
}

// For a result that will be stored as T. A NaN stays one.
template <Activation kKind, typename T, typename Sum = SumOf<T>>
PMD_HOST_DEVICE Activated<Sum> Activate(Sum gate, Sum up) {
  if constexpr (kKind == Activation::kSwiGlu) {
    const Sum open = Sigmoid<T>(gate), silu = gate * open;
    return {silu * up, up * (open + silu * (1 - open)), silu};
  } else if constexpr (kKind == Activation::kClampedSwiGlu) {
    constexpr Sum kLimit = 7, kSlope = Sum(1.702);
    const bool cuts_gate = gate > kLimit, cuts_up = up > kLimit || up < -kLimit;
    const Sum g = cuts_gate ? kLimit : gate;
    const Sum u = (!cuts_up ? up : up > 0 ? kLimit : -kLimit) + 1;
    const Sum open = Sigmoid<T>(kSlope * g), swish = g * open;
    return {swish * u, cuts_gate ? 0 : u * (open + kSlope * swish * (1 - open)),
            cuts_up ? 0 : swish};
  } else if constexpr (kKind == Activation::kGelu) {
    const Sum below = std::erfc(gate * Sum(-0.70710678118654752440)) / 2;
    const Sum density = Sum(0.39894228040143267794) * std::exp(-gate * gate / 2);
    return {gate * below, below + gate * density, 0};
  } else {
    return {gate < 0 ? 0 : gate, Sum(gate > 0), 0};
  }
}

template <Activation kKind>
using ActivationConstant = std::integral_constant<Activation, kKind>;

// Calls `body` with the activation as a constant.
template <typename Body>
void VisitActivation(Activation kind, Body&& body) {
  switch (kind) {
    case Activation::kSwiGlu:
      return body(ActivationConstant<Activation::kSwiGlu>{});
    case Activation::kClampedSwiGlu:
      return body(ActivationConstant<Activation::kClampedSwiGlu>{});
    case Activation::kGelu:
      return body(ActivationConstant<Activation::kGelu>{});
    case Activation::kRelu:
      return body(ActivationConstant<Activation::kRelu>{});
  }
}

}  // namespace pmd
