#include "ops/expert_inputs.h"

#include "ops/routing.h"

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

}  // namespace

Shape RequireMatrices(const Device& device, const Tensor& matrices, const char* name,
                      const char* form, const Shape& expected, DataType dtype) {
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
  const Shape down =
      RequireMatrices(device, mlp.down, "down", "[E, I, H]", {kAny, kAny, args.hidden}, dtype);
  const int64_t experts = args.rows.num_experts = down[0];
  args.inner = down[1];
  const bool is_gated = IsGated(args.activation);
  RequireMatrices(device, mlp.gate_up, "gate_up", is_gated ? "[E, H, 2I]" : "[E, H, I]",
                  {experts, args.hidden, args.gate_up_width()}, dtype);
  args.gate_up_bias =
      BiasOf(device, mlp.gate_up_bias, "gate_up_bias", is_gated ? "[E, 2I]" : "[E, I]",
             {experts, args.gate_up_width()}, dtype);
  args.down_bias =
      BiasOf(device, mlp.down_bias, "down_bias", "[E, H]", {experts, args.hidden}, dtype);
  args.x = DataOf(x);
  args.gate_up = DataOf(mlp.gate_up);
  args.down = DataOf(mlp.down);
  return args;
}

void* Wanted::Next(const Tensor& input) {
  const bool is_wanted = bits_ >> results.size() & 1;
  if (!input.defined()) return results.emplace_back(), nullptr;
  return DataOf(
      results.emplace_back(is_wanted ? device_.Empty(input.shape(), input.dtype()) : Absent()));
}

}  // namespace pmd
