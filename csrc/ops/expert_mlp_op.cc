// pmd_expert_mlp, from tokens to their weighted sums, and pmd_expert_rows, for rows that a dispatch
// has already grouped.
#include "ops/expert_calls.h"

namespace pmd {
namespace {

Tensors ExpertMlp(const Tensor& x, const Tensor& expert_idx, const Tensor& weights,
                  const Tensor& gate_up, const Tensor& down, const Tensor& gate_up_bias,
                  const Tensor& down_bias, const std::string& activation, int64_t capacity,
                  int64_t wanted) {
  const MlpTensors mlp{gate_up, down, gate_up_bias, down_bias};
  return RoutedMlp(x, expert_idx, weights, mlp, activation, capacity, wanted);
}

Tensors ExpertMlpGrad(const Tensor& x, const Tensor& weights, const Tensor& gate_up,
                      const Tensor& down, const Tensor& gate_up_bias, const Tensor& down_bias,
                      const Tensor& pre_activation, const Tensor& row_map, const Tensor& offsets,
                      const Tensor& out_grad, const std::string& activation, int64_t wanted) {
  const MlpTensors mlp{gate_up, down, gate_up_bias, down_bias};
  return RoutedMlpGrad(x, weights, mlp, pre_activation, row_map, offsets, out_grad, activation,
                       wanted);
}

Tensors ExpertRowsOp(const Tensor& x, const Tensor& offsets, const Tensor& gate_up,
                     const Tensor& down, const Tensor& gate_up_bias, const Tensor& down_bias,
                     const std::string& activation, int64_t wanted) {
  return GroupedMlp(x, offsets, {gate_up, down, gate_up_bias, down_bias}, activation, wanted);
}

Tensors ExpertRowsGrad(const Tensor& x, const Tensor& offsets, const Tensor& gate_up,
                       const Tensor& down, const Tensor& gate_up_bias, const Tensor& down_bias,
                       const Tensor& pre_activation, const Tensor& out_grad,
                       const std::string& activation, int64_t wanted) {
  const MlpTensors mlp{gate_up, down, gate_up_bias, down_bias};
  return GroupedMlpGrad(x, offsets, mlp, pre_activation, out_grad, activation, wanted);
}

Shapes MlpShapes(const Shape& x, const Shape& expert_idx, const Shape&, const Shape& gate_up,
                 const Shape&, const MaybeShape&, const MaybeShape&) {
  return RoutedMlpShapes(x, expert_idx, Dim(gate_up, 0), Dim(gate_up, 2));
}

Dtypes MlpDtypes(DataType x, DataType, DataType, DataType, DataType, const MaybeDtype&,
                 const MaybeDtype&) {
  return RoutedMlpDtypes(x);
}

Shapes MlpGradShapes(const Shape& x, const Shape& weights, const Shape& gate_up, const Shape& down,
                     const MaybeShape& gate_up_bias, const MaybeShape& down_bias, const Shape&,
                     const Shape&, const Shape&, const Shape&) {
  return {x, weights, gate_up, down, ShapeOrNone(gate_up_bias), ShapeOrNone(down_bias)};
}

Shapes RowsShapes(const Shape& x, const Shape&, const Shape& gate_up, const Shape&,
                  const MaybeShape&, const MaybeShape&) {
  return {x, {kAny, Dim(gate_up, 2)}};
}

Dtypes RowsDtypes(DataType x, DataType, DataType, DataType, const MaybeDtype&, const MaybeDtype&) {
  return {x, x};
}

Shapes RowsGradShapes(const Shape& x, const Shape&, const Shape& gate_up, const Shape& down,
                      const MaybeShape& gate_up_bias, const MaybeShape& down_bias, const Shape&,
                      const Shape&) {
  return {x, gate_up, down, ShapeOrNone(gate_up_bias), ShapeOrNone(down_bias)};
}

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_expert_mlp)
    .Inputs({"X", "ExpertIdx", "Weights", "GateUp", "Down", paddle::Optional("GateUpBias"),
             paddle::Optional("DownBias")})
    .Outputs({"Out", "Counts", "PreActivation", "RowMap", "Offsets"})
    .Attrs({"activation: std::string", "capacity: int64_t", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::ExpertMlp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::MlpShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::MlpDtypes));

PMD_BUILD_GRAD_OP(pmd_expert_mlp)
    .Inputs({"X", "Weights", "GateUp", "Down", paddle::Optional("GateUpBias"),
             paddle::Optional("DownBias"), "PreActivation", "RowMap", "Offsets",
             paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weights"), paddle::Grad("GateUp"),
              paddle::Grad("Down"), paddle::Grad(paddle::Optional("GateUpBias")),
              paddle::Grad(paddle::Optional("DownBias"))})
    .Attrs({"activation: std::string", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::ExpertMlpGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::MlpGradShapes));

PMD_BUILD_OP(pmd_expert_rows)
    .Inputs({"X", "Offsets", "GateUp", "Down", paddle::Optional("GateUpBias"),
             paddle::Optional("DownBias")})
    .Outputs({"Out", "PreActivation"})
    .Attrs({"activation: std::string", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::ExpertRowsOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::RowsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::RowsDtypes));

PMD_BUILD_GRAD_OP(pmd_expert_rows)
    .Inputs({"X", "Offsets", "GateUp", "Down", paddle::Optional("GateUpBias"),
             paddle::Optional("DownBias"), "PreActivation", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("GateUp"), paddle::Grad("Down"),
              paddle::Grad(paddle::Optional("GateUpBias")),
              paddle::Grad(paddle::Optional("DownBias"))})
    .Attrs({"activation: std::string", "wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::ExpertRowsGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::RowsGradShapes));
