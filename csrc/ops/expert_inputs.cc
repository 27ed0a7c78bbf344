#include "ops/expert_inputs.h"

#include "ops/modules.h"
#include "ops/routing.h"
#include "paddle/float8.h"

namespace pmd {
namespace {

// Tiles count columns in 32 bits.
constexpr int64_t kMaxWidth = 1 << 30;

Activation ActivationOf(const std::string& name) {
  if (name == "swiglu") return Activation::kSwiGlu;
  if (name == "clamped_swiglu") return Activation::kClampedSwiGlu;
  if (name == "gelu") return Activation::kGelu;
  PMD_REQUIRE(name == "relu", "activation is ", name,
              "; expected swiglu, clamped_swiglu, gelu or relu");
  return Activation::kRelu;
}

// The last `blocked` axes of the codes have a scale for each 128 values.
Float8Array Float8ArrayOf(const Device& device, Float8Pair pair, const std::string& name,
                          int blocked) {
  device.RequireHere(pair.scale, name.c_str());
  RequireDtype(pair.scale, name.c_str(), {DataType::FLOAT32});
  Shape blocks = pair.codes.shape();
  for (auto size = blocks.end() - blocked; size != blocks.end(); ++size) {
    *size = CeilDiv(*size, int64_t{kColumnsPerScale});
  }
  RequireShape(pair.scale, name.c_str(), "one scale for each block", blocks);
  return {DataOf<uint8_t>(pair.codes), DataOf<float>(pair.scale)};
}

Float8Array Float8RowsOf(const Device& device, Float8Pair rows, const Shape& shape) {
  device.RequireHere(rows.codes, "rows");
  RequireDtype(rows.codes, "rows", {kE4M3Dtype, DataType::UINT8});
  RequireShape(rows.codes, "rows", "x's shape", shape);
  return Float8ArrayOf(device, rows, "the rows' scale", 1);
}

}  // namespace

Shape RequireMatrices(const Device& device, const Tensor& matrices, const char* name,
                      const char* form, const Shape& expected, DataType dtype) {
  PMD_REQUIRE(matrices.defined(), name, " is missing");
  device.RequireHere(matrices, name);
  PMD_REQUIRE(matrices.dtype() == dtype, name, " has dtype ", NameOf(matrices.dtype()),
              "; expected ", NameOf(dtype), ", which x has");
  const Shape shape = RequireShape(matrices, name, form, expected);
  PMD_REQUIRE(InRange(shape[0] - 1, kMaxExperts), name, " has ", shape[0],
              " experts; expected 1 to ", kMaxExperts);
  PMD_REQUIRE(InRange(shape[1] - 1, kMaxWidth) && InRange(shape[2] - 1, kMaxWidth), name,
              " has shape ", ShapeText(shape), "; expected widths from 1 to 2^30");
  return shape;
}

Shape RequireFloat8Matrices(const Device& device, Float8Pair matrices, const std::string& name,
                            const char* form, const Shape& expected, Float8Array& found) {
  const std::string codes = name + "_codes";
  RequireDtype(matrices.codes, codes.c_str(), {DataType::UINT8});
  const Shape shape = RequireMatrices(device, matrices.codes, codes.c_str(), form,
                                      {expected[0], expected[2], expected[1]}, DataType::UINT8);
  found = Float8ArrayOf(device, matrices, name + "_scale", 2);
  return {shape[0], shape[2], shape[1]};
}

const void* BiasOf(const Device& device, const Tensor& bias, const char* name, const char* form,
                   const Shape& expected, DataType dtype) {
  if (!IsGiven(bias)) return nullptr;
  device.RequireHere(bias, name);
  RequireDtype(bias, name, {dtype});
  RequireShape(bias, name, form, expected);
  return DataOf(bias);
}

ExpertRows ExpertRowsOf(const Device& device, const Tensor& offsets, int64_t num_experts,
                        int64_t num_rows) {
  device.RequireHere(offsets, "expert_offsets");
  RequireDtype(offsets, "expert_offsets", {DataType::INT32});
  RequireShape(offsets, "expert_offsets", "[E + 1]", {num_experts + 1});
  RequireRange(num_rows, "the number of rows", 0, kMaxRows);
  return {DataOf<int32_t>(offsets), static_cast<int>(num_experts), num_rows};
}

MlpArgs MlpOf(const Device& device, const Tensor& x, const MlpTensors& mlp,
              const std::string& activation) {
  device.RequireHere(x, "x");
  MlpArgs args{};
  args.hidden = RequireShape(x, "x", "[T, H]", {kAny, kAny})[1];
  args.type = FloatsOf(x, "x").type;
  args.activation = ActivationOf(activation);
  const DataType dtype = x.dtype();
  const bool is_gated = IsGated(args.activation);
  Shape down{kAny, kAny, args.hidden};
  if (Float8Tensors* const given = mlp.float8) {
    Float8Operands& found = given->operands;
    found.x = Float8RowsOf(device, given->x, x.shape());
    down = RequireFloat8Matrices(device, given->down, "down", "[E, H, I]", down, found.down);
    RequireFloat8Matrices(device, given->gate_up, "gate_up", is_gated ? "[E, 2I, H]" : "[E, I, H]",
                          {down[0], args.hidden, down[1] * (1 + is_gated)}, found.gate_up);
    found.quantize = PMD_MODULE(quantize).quantize;
    args.float8 = &found;
    args.x = &found.x, args.gate_up = &found.gate_up, args.down = &found.down;
  } else {
    args.x = DataOf(x), args.gate_up = DataOf(mlp.gate_up), args.down = DataOf(mlp.down);
  }
  if (!mlp.float8 || IsGiven(mlp.down)) {
    down = RequireMatrices(device, mlp.down, "down", "[E, I, H]", down, dtype);
  }
  const int64_t experts = args.rows.num_experts = down[0];
  args.inner = down[1];
  if (!mlp.float8 || IsGiven(mlp.gate_up)) {
    RequireMatrices(device, mlp.gate_up, "gate_up", is_gated ? "[E, H, 2I]" : "[E, H, I]",
                    {experts, args.hidden, args.gate_up_width()}, dtype);
  }
  args.gate_up_bias =
      BiasOf(device, mlp.gate_up_bias, "gate_up_bias", is_gated ? "[E, 2I]" : "[E, I]",
             {experts, args.gate_up_width()}, dtype);
  args.down_bias =
      BiasOf(device, mlp.down_bias, "down_bias", "[E, H]", {experts, args.hidden}, dtype);
  return args;
}

void* Wanted::Next(const Tensor& input) {
  const bool is_wanted = bits_ >> results.size() & 1;
  if (!input.defined()) return results.emplace_back(), nullptr;
  return DataOf(
      results.emplace_back(is_wanted ? device_.Empty(input.shape(), input.dtype()) : Absent()));
}

}  // namespace pmd
