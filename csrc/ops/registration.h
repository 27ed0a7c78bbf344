// Paddle's registration macros, and short names for the types of inference functions.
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

// Each forward kernel can also be called with a plain list of arguments, by bindings/direct.cc.
using Argument = std::variant<Tensor, bool, int64_t, std::string, std::vector<int>>;
using DirectKernel = std::function<Tensors(const std::vector<Argument>&)>;

inline std::unordered_map<paddle::KernelFunc, DirectKernel>& DirectKernels() {
  static std::unordered_map<paddle::KernelFunc, DirectKernel> kernels;
  return kernels;
}

template <typename... Params, size_t... I>
Tensors CallWith(Tensors (*function)(Params...), const std::vector<Argument>& arguments,
                 std::index_sequence<I...>) {
  return function(std::get<std::decay_t<Params>>(arguments.at(I))...);
}

template <typename... Params>
DirectKernel AsDirectKernel(Tensors (*function)(Params...)) {
  return [function](const std::vector<Argument>& arguments) {
    return CallWith(function, arguments, std::index_sequence_for<Params...>{});
  };
}

template <typename Function>
paddle::KernelFunc WithDirectKernel(paddle::KernelFunc kernel, Function function) {
  DirectKernels()[kernel] = AsDirectKernel(function);
  return kernel;
}

// Functions, most with state, which are no operators and which only Python calls.
inline std::unordered_map<std::string, DirectKernel>& Procedures() {
  static std::unordered_map<std::string, DirectKernel> procedures;
  return procedures;
}

}  // namespace pmd

#define PMD_FORWARD_KERNEL(function) ::pmd::WithDirectKernel(PD_KERNEL(function), function)
