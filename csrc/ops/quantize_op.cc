// pmd_quantize, pmd_quantize_permute and pmd_dequantize.
#include "kernels/quantize/quantize.h"
#include "ops/modules.h"
#include "ops/quantize.h"
#include "ops/registration.h"
#include "paddle/float8.h"

namespace pmd {
namespace {

// The shape of the scales of rows [..., H], where each number covers `columns`.
Shape ScaleShape(Shape rows, int64_t columns = kColumnsPerScale) {
  if (!rows.empty() && rows.back() > 0) rows.back() = (rows.back() - 1) / columns + 1;
  return rows;
}

// Checks rows [..., H], and returns H.
int64_t RequireWidth(const Tensor& rows, const char* name) {
  const Shape shape = rows.shape();
  PMD_REQUIRE(!shape.empty() && shape.back() >= 1, name, " has shape ", ShapeText(shape),
              "; expected [..., H] with H of at least 1");
  return shape.back();
}

Tensors QuantizeInto(const Shape& shape, const Device& device, const RowMap& map, const Tensor& x,
                     bool power_of_two) {
  QuantizeArgs args{map, FloatsOf(x, "x"), shape.back(), power_of_two};
  const Tensor rows = device.Empty(shape, kE4M3Dtype);
  const Tensor scale = device.Empty(ScaleShape(shape), DataType::FLOAT32);
  args.rows = {DataOf<char>(rows), args.hidden};
  args.scales = {DataOf<char>(scale), 4 * scale.shape().back()};
  device.Run([&](auto ctx) { PMD_MODULE(quantize).quantize(ctx, args); });
  return {rows, scale};
}

Tensors QuantizeOp(const Tensor& x, bool power_of_two) {
  const Device device(x, "x");
  const int64_t num_rows = x.numel() / RequireWidth(x, "x");
  RequireRange(num_rows, "the number of rows", 0, kMaxRows);
  const RowMap in_order{nullptr, nullptr, num_rows, 1, num_rows};
  return QuantizeInto(x.shape(), device, in_order, x, power_of_two);
}

Tensors QuantizePermuteOp(const Tensor& x, const Tensor& row_map, const Tensor& expert_indices,
                          bool power_of_two) {
  const Device device(x, "x");
  for (const Tensor* part : {&row_map, &expert_indices}) device.RequireHere(*part, "the route");
  const RowMap map = RowMapOf(row_map, expert_indices);
  RequireTokens(x, Tensor(), map.num_tokens);
  return QuantizeBy(device, map, x, power_of_two);
}

// UNDEFINED for any other name.
DataType FloatNamed(const std::string& name) {
  for (auto dtype : {DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32, DataType::FLOAT64}) {
    if (NameOf(dtype) == name) return dtype;
  }
  return DataType::UNDEFINED;
}

Tensors DequantizeOp(const Tensor& rows, const Tensor& scale, const std::string& dtype) {
  const Device device(rows, "rows");
  device.RequireHere(scale, "scale");
  PMD_REQUIRE(FloatNamed(dtype) != DataType::UNDEFINED, "dtype is ", dtype,
              "; expected float16, bfloat16, float32 or float64");
  const bool is_e5m2 = NameOf(rows.dtype()) == "float8_e5m2";
  if (!is_e5m2) RequireDtype(rows, "rows", {kE4M3Dtype, DataType::UINT8});
  const int64_t hidden = RequireWidth(rows, "rows");

  RequireDtype(scale, "scale", {DataType::FLOAT32, DataType::INT32});
  const bool is_ue8m0 = scale.dtype() == DataType::INT32;
  const int per_number = is_ue8m0 ? 4 : 1;
  const Shape scale_shape =
      RequireShape(scale, "scale", is_ue8m0 ? "[..., ceil(H / 512)]" : "[..., ceil(H / 128)]",
                   ScaleShape(rows.shape(), per_number * kColumnsPerScale));

  const Tensor out = device.Empty(rows.shape(), FloatNamed(dtype));
  const DequantizeArgs args{{DataOf(rows), is_e5m2 ? FloatType::kE5M2 : FloatType::kE4M3},
                            {DataOf(scale), per_number * scale_shape.back(), is_ue8m0},
                            rows.numel() / hidden,
                            hidden,
                            FloatsOf(out, "the result")};
  device.Run([&](auto ctx) { PMD_MODULE(quantize).dequantize(ctx, args); });
  return {out};
}

Shapes QuantizeShapes(const Shape& x) { return {x, ScaleShape(x)}; }
Dtypes QuantizeDtypes(DataType) { return {kE4M3Dtype, DataType::FLOAT32}; }

Shapes QuantizePermuteShapes(const Shape& x, const Shape&, const Shape& indices) {
  return QuantizeShapes({Dim(indices, 0), Dim(x, 1)});
}
Dtypes QuantizePermuteDtypes(DataType x, DataType, DataType) { return QuantizeDtypes(x); }

Shapes DequantizeShapes(const Shape& rows, const Shape&) { return {rows}; }
Dtypes DequantizeDtypes(DataType, DataType, const std::string& dtype) {
  return {FloatNamed(dtype)};
}

}  // namespace

Tensors QuantizeBy(const Device& device, const RowMap& map, const Tensor& x, bool power_of_two) {
  return QuantizeInto({map.num_rows, x.shape()[1]}, device, map, x, power_of_two);
}

}  // namespace pmd

PMD_BUILD_OP(pmd_quantize)
    .Inputs({"X"})
    .Outputs({"Rows", "Scale"})
    .Attrs({"power_of_two: bool"})
    .SetKernelFn(PMD_KERNEL(pmd::QuantizeOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::QuantizeShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::QuantizeDtypes));

PMD_BUILD_GRAD_OP(pmd_quantize)
    .Inputs({"X", paddle::Grad("Scale")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PMD_KERNEL(pmd::RefuseGradient));

PMD_BUILD_OP(pmd_quantize_permute)
    .Inputs({"X", "RowMap", "ExpertIndices"})
    .Outputs({"Y", "YScale"})
    .Attrs({"power_of_two: bool"})
    .SetKernelFn(PMD_KERNEL(pmd::QuantizePermuteOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::QuantizePermuteShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::QuantizePermuteDtypes));

PMD_BUILD_GRAD_OP(pmd_quantize_permute)
    .Inputs({"X", paddle::Grad("YScale")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PMD_KERNEL(pmd::RefuseGradient));

PMD_BUILD_OP(pmd_dequantize)
    .Inputs({"Rows", "Scale"})
    .Outputs({"Out"})
    .Attrs({"dtype: std::string"})
    .SetKernelFn(PMD_KERNEL(pmd::DequantizeOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::DequantizeShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::DequantizeDtypes));

PMD_BUILD_GRAD_OP(pmd_dequantize)
    .Inputs({"Scale", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Scale")})
    .SetKernelFn(PMD_KERNEL(pmd::RefuseGradient));
