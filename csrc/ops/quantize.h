// What the quantising operators share with each other and with a dispatch.
#pragma once

#include "ops/device.h"

namespace pmd {

// The e4m3 rows [N, H] and their scales, from `x` [T, H], whose shape and place have been checked.
Tensors QuantizeBy(const Device& device, const RowMap& map, const Tensor& x, bool power_of_two);

// Paddle 2.6 cannot trace a function that returns the result of an operator with no gradient
// operator, even if nothing needs a gradient. So each that quantises has this one.
inline Tensors RefuseGradient(const Tensor&, const Tensor&) {
  RaiseValueError("float8 values and their scales carry no gradient");
}

}  // namespace pmd
