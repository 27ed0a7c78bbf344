// pmd_float8_expert_mlp and pmd_float8_expert_rows. They take the inputs of the operators without
// float8, and then those that they multiply in place of X, GateUp and Down. X is never read, so the
// gradient operators have the result's gradient stand for it, and X can be freed.
#include "ops/expert_calls.h"

// Paddle takes an operator's inputs one by one.
#define PMD_MATRIX_NAMES                                                                           \
  paddle::Optional("GateUp"), paddle::Optional("Down"), paddle::Optional("GateUpBias"),            \
      paddle::Optional("DownBias"), "Rows", "RowScale", "GateUpCodes", "GateUpScale", "DownCodes", \
      "DownScale"
#define PMD_MATRICES(Maybe, Given)                                                             \
  Maybe gate_up, Maybe down, Maybe gate_up_bias, Maybe down_bias, Given rows, Given row_scale, \
      Given gate_up_codes, Given gate_up_scale, Given down_codes, Given down_scale
#define PMD_TENSORS PMD_MATRICES(const Tensor&, const Tensor&)
#define PMD_SHAPES PMD_MATRICES(const MaybeShape&, const Shape&)
#define PMD_DTYPES PMD_MATRICES(const MaybeDtype&, DataType)
#define PMD_DECLARE_MLP                                                             \
  Float8Tensors float8{                                                             \
      {rows, row_scale}, {gate_up_codes, gate_up_scale}, {down_codes, down_scale}}; \
  const MlpTensors mlp { gate_up, down, gate_up_bias, down_bias, &float8 }
#define PMD_GRAD_NAMES                                                              \
  paddle::Grad(paddle::Optional("GateUp")), paddle::Grad(paddle::Optional("Down")), \
      paddle::Grad(paddle::Optional("GateUpBias")), paddle::Grad(paddle::Optional("DownBias"))

namespace pmd {
namespace {

Tensors Routed(const Tensor& x, const Tensor& expert_idx, const Tensor& weights, PMD_TENSORS,
               const std::string& activation, int64_t capacity, int64_t wanted) {
  PMD_DECLARE_MLP;
  return RoutedMlp(x, expert_idx, weights, mlp, activation, capacity, wanted);
}

Tensors RoutedGrad(const Tensor& weights, PMD_TENSORS, const Tensor& pre_activation,
                   const Tensor& row_map, const Tensor& offsets, const Tensor& out_grad,
                   const std::string& activation, int64_t wanted) {
  PMD_DECLARE_MLP;
  return RoutedMlpGrad(out_grad, weights, mlp, pre_activation, row_map, offsets, out_grad,
                       activation, wanted);
}

Tensors Grouped(const Tensor& x, const Tensor& offsets, PMD_TENSORS, const std::string& activation,
                int64_t wanted) {
  PMD_DECLARE_MLP;
  return GroupedMlp(x, offsets, mlp, activation, wanted);
}

Tensors GroupedGrad(const Tensor& offsets, PMD_TENSORS, const Tensor& pre_activation,
                    const Tensor& out_grad, const std::string& activation, int64_t wanted) {
  PMD_DECLARE_MLP;
  return GroupedMlpGrad(out_grad, offsets, mlp, pre_activation, out_grad, activation, wanted);
}

Shapes RoutedShapes(const Shape& x, const Shape& expert_idx, const Shape&, PMD_SHAPES) {
  return RoutedMlpShapes(x, expert_idx, Dim(gate_up_codes, 0), Dim(gate_up_codes, 1));
}

Dtypes RoutedDtypes(DataType x, DataType, DataType, PMD_DTYPES) { return RoutedMlpDtypes(x); }

Shapes GroupedShapes(const Shape& x, const Shape&, PMD_SHAPES) {
  return {x, {kAny, Dim(gate_up_codes, 1)}};
}

Dtypes GroupedDtypes(DataType x, DataType, PMD_DTYPES) { return {x, x}; }

Shapes RoutedGradShapes(const Shape& weights, PMD_SHAPES, const Shape&, const Shape&, const Shape&,
                        const Shape& x) {
  return {x,
          weights,
          ShapeOrNone(gate_up),
          ShapeOrNone(down),
          ShapeOrNone(gate_up_bias),
          ShapeOrNone(down_bias)};
}

Shapes GroupedGradShapes(const Shape&, PMD_SHAPES, const Shape&, const Shape& x) {
  return {x, ShapeOrNone(gate_up), ShapeOrNone(down), ShapeOrNone(gate_up_bias),
          ShapeOrNone(down_bias)};
}

// A stand-in for an absent input has a dtype of its own.
Dtypes RoutedGradDtypes(DataType weights, PMD_DTYPES, DataType, DataType, DataType, DataType x) {
  return {x,
          weights,
          gate_up.get_value_or(x),
          down.get_value_or(x),
          gate_up_bias.get_value_or(x),
          down_bias.get_value_or(x)};
}

Dtypes GroupedGradDtypes(DataType, PMD_DTYPES, DataType, DataType x) {
  return {x, gate_up.get_value_or(x), down.get_value_or(x), gate_up_bias.get_value_or(x),
          down_bias.get_value_or(x)};
}

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_float8_expert_mlp)
    .Inputs({"X", "ExpertIdx", "Weights", PMD_MATRIX_NAMES})
    .Outputs({"Out", "Counts", "PreActivation", "RowMap", "Offsets"})
    .Attrs({"activation: std::string", "capacity: int64_t", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::Routed))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::RoutedShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::RoutedDtypes));

PMD_BUILD_GRAD_OP(pmd_float8_expert_mlp)
    .Inputs({"Weights", PMD_MATRIX_NAMES, "PreActivation", "RowMap", "Offsets",
             paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weights"), PMD_GRAD_NAMES})
    .Attrs({"activation: std::string", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::RoutedGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::RoutedGradShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::RoutedGradDtypes));

PMD_BUILD_OP(pmd_float8_expert_rows)
    .Inputs({"X", "Offsets", PMD_MATRIX_NAMES})
    .Outputs({"Out", "PreActivation"})
    .Attrs({"activation: std::string", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::Grouped))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::GroupedShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::GroupedDtypes));

PMD_BUILD_GRAD_OP(pmd_float8_expert_rows)
    .Inputs({"Offsets", PMD_MATRIX_NAMES, "PreActivation", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), PMD_GRAD_NAMES})
    .Attrs({"activation: std::string", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::GroupedGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::GroupedGradShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::GroupedGradDtypes));
