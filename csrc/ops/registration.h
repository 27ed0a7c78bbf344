// Paddle's registration macros, and short names for the types of inference functions.
// Exported models store each operator's name, inputs, outputs and attributes: never change them.
#pragma once

#include "ops/routing.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pmd {

// Kernel functions take an optional input as a plain Tensor, and ask defined(): Paddle would turn
// a tensor of no elements into an absent paddle::optional.
using Shapes = std::vector<Shape>;
using Dtypes = std::vector<DataType>;
using MaybeShape = paddle::optional<Shape>;
using MaybeDtype = paddle::optional<DataType>;

}  // namespace pmd
