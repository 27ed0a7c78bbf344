#include "ops/gather_inputs.h"

namespace pmd {
namespace {

// `float8_format` says how to read uint8 rows, for Paddles with no float8 dtypes.
Floats RowsOf(const Tensor& y, const std::string& float8_format) {
  std::string format = float8_format;
  if (IsFloat8(y.dtype())) {
    format = NameOf(y.dtype()).substr(7, 4);
    PMD_REQUIRE(float8_format.empty() || float8_format == format, "float8_format is ",
                float8_format, ", but y has dtype ", NameOf(y.dtype()));
  } else if (format.empty()) {
    return FloatsOf(y, "y");
  } else {
    RequireDtype(y, "y, given a float8_format,", {DataType::UINT8});
  }
  PMD_REQUIRE(format == "e4m3" || format == "e5m2", "float8_format is ", format,
              "; expected e4m3 or e5m2");
  return {DataOf(y), format == "e4m3" ? FloatType::kE4M3 : FloatType::kE5M2};
}

Scales ScalesOf(const Tensor& scale, const Tensor& y) {
  if (!IsGiven(scale)) return {};
  PMD_REQUIRE(ItemBytes(y) == 1, "y has dtype ", NameOf(y.dtype()),
              "; expected float8 beside a scale");
  RequireDtype(scale, "scale", {DataType::FLOAT32, DataType::INT32});
  const int64_t rows = y.shape()[0], count = CeilDiv(y.shape()[1], kColumnsPerScale);
  if (scale.dtype() == DataType::FLOAT32) {
    RequireShape(scale, "scale", "[N, ceil(H / 128)]", {rows, count});
    return {DataOf(scale), count, false};
  }
  RequireShape(scale, "scale", "[N, ceil(H / 512)]", {rows, CeilDiv(count, 4)});
  return {DataOf(scale), RoundUp(count, 4), true};
}

// Weights, a bias or a residual: of the result's dtype, or float32 beside half precision.
Floats OperandOf(const Device& device, const Tensor& operand, const char* name, DataType result) {
  if (!IsGiven(operand)) return {};
  device.RequireHere(operand, name);
  RequireDtype(operand, name, {result, phi::SizeOf(result) == 2 ? DataType::FLOAT32 : result});
  return FloatsOf(operand, name);
}

}  // namespace

GatherArgs GatherOf(const Device& device, const Tensor& y, const Tensor& scale,
                    const Tensor& row_map, const Tensor& indices, const Tensor& offsets,
                    const Tensor& weights, const Tensor& bias, const Tensor& residual,
                    const std::string& float8_format) {
  device.RequireHere(y, "y");
  device.RequireHere(scale, "scale");
  for (const Tensor* part : {&row_map, &indices, &offsets}) device.RequireHere(*part, "the route");
  GatherArgs args{RowMapOf(row_map, indices), RowsOf(y, float8_format)};
  args.hidden = RequireShape(y, "y", "[N, H]", {args.map.num_rows, kAny})[1];
  PMD_REQUIRE(args.hidden >= 1, "y has shape ", ShapeText(y.shape()), "; expected H of at least 1");
  args.scales = ScalesOf(scale, y);

  const DataType result = ResultDtype(y.dtype());
  args.weights = OperandOf(device, weights, "weights", result);
  args.bias = OperandOf(device, bias, "bias", result);
  args.residual = OperandOf(device, residual, "residual", result);
  if (IsGiven(weights)) RequirePerSlot(weights, "weights", args.map.num_tokens, args.map.top_k);
  if (IsGiven(bias)) {
    RequireDtype(offsets, "expert_offsets", {DataType::INT32});
    const int64_t num_experts = RequireShape(offsets, "expert_offsets", "[E + 1]", {kAny})[0] - 1;
    RequireRange(num_experts, "the route's number of experts", 1, kMaxExperts);
    RequireShape(bias, "bias", "[E, H]", {num_experts, args.hidden});
    args.num_experts = num_experts;
  }
  if (IsGiven(residual)) {
    RequireShape(residual, "residual", "[T, H]", {args.map.num_tokens, args.hidden});
  }
  return args;
}

}  // namespace pmd
