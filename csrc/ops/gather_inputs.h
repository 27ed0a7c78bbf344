// Checks the inputs of a gather.
#pragma once

#include "kernels/gather/gather.h"
#include "ops/device.h"

namespace pmd {

// A tensor of this shape stands for an absent one. See `inputs_for_backward` in _paddle/tracing.py.
inline bool IsGiven(const Tensor& input) {
  return input.defined() && input.shape() != Shape{0, 0, 0};
}

inline DataType ResultDtype(DataType rows) {
  return phi::SizeOf(rows) == 1 ? DataType::BFLOAT16 : rows;
}

GatherArgs GatherOf(const Device& device, const Tensor& y, const Tensor& scale,
                    const Tensor& row_map, const Tensor& indices, const Tensor& offsets,
                    const Tensor& weights, const Tensor& bias, const Tensor& residual,
                    const std::string& float8_format);

}  // namespace pmd
