// The quantising scatter, for the operators and for a dispatch.
#pragma once

#include "ops/device.h"

namespace pmd {

// The e4m3 rows [N, H] and their scales, from `x` [T, H], whose shape and place have been checked.
Tensors QuantizeBy(const Device& device, const RowMap& map, const Tensor& x, bool power_of_two);

}  // namespace pmd
