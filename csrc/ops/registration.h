// Registers an operator twice: with Paddle, for static programs and saved models, and in a table of
// our own, from which bindings/direct.cc runs it eagerly.
// Exported models store each operator's name, inputs, outputs and attributes: never change them.
#pragma once

#include <unordered_map>
#include <variant>

#include "ops/routing.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pmd {

// Kernel functions take an optional input as a plain Tensor, and ask defined(): Paddle would turn
// a tensor of no elements into an absent paddle::optional.
using Shapes = std::vector<Shape>;
using Dtypes = std::vector<DataType>;
using MaybeShape = paddle::optional<Shape>;
using MaybeDtype = paddle::optional<DataType>;

// A kernel function that takes its inputs and attributes as one list.
using Argument = std::variant<Tensor, bool, int64_t, float, std::string, std::vector<int>>;
using Arguments = std::vector<Argument>;
using DirectKernel = std::function<Tensors(const Arguments&)>;

template <typename... Params, size_t... I>
Tensors CallWith(Tensors (*function)(Params...), const Arguments& arguments,
                 std::index_sequence<I...>) {
  return function(std::get<std::decay_t<Params>>(arguments.at(I))...);
}

template <typename... Params>
DirectKernel AsDirectKernel(Tensors (*function)(Params...)) {
  return [function](const Arguments& arguments) {
    return CallWith(function, arguments, std::index_sequence_for<Params...>{});
  };
}

using Names = std::vector<std::string>;

struct Operator {
  Names inputs, outputs, attributes;
  DirectKernel kernel;
  Names may_lack;  // see OperatorBuilder::MayLack

  // The positions of the inputs that may not be absent.
  std::vector<size_t> RequiredInputs() const;
};

// By name. The gradient of `name` is `name_grad`.
std::unordered_map<std::string, Operator>& Operators();

// Functions that only Python calls. They are never traced, so Paddle need not know them.
std::unordered_map<std::string, DirectKernel>& Procedures();

// Paddle's builder, which also fills in Operators().
class OperatorBuilder {
 public:
  OperatorBuilder(const std::string& name, bool is_gradient);

  OperatorBuilder& Inputs(Names names);
  OperatorBuilder& Outputs(Names names);
  OperatorBuilder& Attrs(Names declarations);
  // For a gradient operator: in eager mode these results' gradients are absent if none came, where
  // others are filled with zeros.
  OperatorBuilder& MayLack(Names gradients);
  OperatorBuilder& SetKernelFn(paddle::KernelFunc kernel, DirectKernel direct);
  OperatorBuilder& SetInferShapeFn(paddle::InferShapeFunc function);
  OperatorBuilder& SetInferDtypeFn(paddle::InferDtypeFunc function);

 private:
  paddle::OpMetaInfoBuilder paddles_;
  Operator& ours_;
};

}  // namespace pmd

#define PMD_BUILD_OP(name) static const auto name##_builder = ::pmd::OperatorBuilder(#name, false)
#define PMD_BUILD_GRAD_OP(name) \
  static const auto name##_grad_builder = ::pmd::OperatorBuilder(#name, true)
#define PMD_KERNEL(function) PD_KERNEL(function), ::pmd::AsDirectKernel(function)
