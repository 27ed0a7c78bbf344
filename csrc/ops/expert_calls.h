// What the experts' operators do, in float8 or not. Beside their inputs, they save only the
// pre-activation and a few integers.
#pragma once

#include "ops/expert_inputs.h"
#include "ops/registration.h"

namespace pmd {

// From tokens to their weighted sums. Then come the counts (each expert's kept slots, and the
// number dropped), the pre-activation, the row map and the offsets.
Tensors RoutedMlp(const Tensor& x, const Tensor& expert_idx, const Tensor& weights,
                  const MlpTensors& mlp, const std::string& activation, int64_t capacity,
                  int64_t wanted);
Tensors RoutedMlpGrad(const Tensor& x, const Tensor& weights, const MlpTensors& mlp,
                      const Tensor& pre_activation, const Tensor& row_map, const Tensor& offsets,
                      const Tensor& out_grad, const std::string& activation, int64_t wanted);

// For rows that a dispatch has already grouped. Gives their results and the pre-activation.
Tensors GroupedMlp(const Tensor& x, const Tensor& offsets, const MlpTensors& mlp,
                   const std::string& activation, int64_t wanted);
Tensors GroupedMlpGrad(const Tensor& x, const Tensor& offsets, const MlpTensors& mlp,
                       const Tensor& pre_activation, const Tensor& out_grad,
                       const std::string& activation, int64_t wanted);

inline Shapes RoutedMlpShapes(const Shape& x, const Shape& expert_idx, int64_t num_experts,
                              int64_t gate_up_width) {
  const Shape per_expert{num_experts < 0 ? kAny : num_experts + 1};
  return {x, per_expert, {kAny, gate_up_width}, {Dim(x, 0), Dim(expert_idx, 1, 1)}, per_expert};
}

inline Dtypes RoutedMlpDtypes(DataType x) {
  return {x, DataType::INT32, x, DataType::INT32, DataType::INT32};
}

inline Shape ShapeOrNone(const MaybeShape& shape) { return shape ? *shape : Shape{}; }

}  // namespace pmd
