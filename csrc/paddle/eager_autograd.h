// Adds nodes to Paddle's eager autograd graph. Only the Python bindings use this.
//
// Paddle offers two kinds of node, and neither serves. A custom operator's node copies the table of
// all custom operators on every call. A PyLayer's node crashes in a second backward pass.
#pragma once

#include <functional>

#include "paddle/eager_python.h"

namespace pmd {

// From the results' gradients and the saved tensors to one gradient for each input. A gradient that
// is absent, in either direction, is an undefined tensor.
using Backward = std::function<Tensors(const Tensors& gradients, const Tensors& saved)>;

struct Step {
  Tensors inputs;  // those that need a gradient
  // Kept as Paddle's operators keep them: `recompute` may drop them, and a change in place raises.
  Tensors saved;
  Backward backward;
  // Whether `backward` uses values that autograd cannot see, such as other ranks' gradients.
  bool has_hidden_inputs = false;
};

// Makes `results`, which are Python tensors with no history, the outputs of `step`. Differentiating
// their gradients again raises. The caller holds the GIL; `backward` runs without it.
void Record(Step step, const std::vector<PyObject*>& results);

// Whether a backward pass has freed the step that `result` came from.
bool IsFreed(const Tensor& result);

// Whether this Paddle's nodes have the virtual functions that eager_autograd.cc declares.
bool CanRecord();

}  // namespace pmd
