// Records an eager call of an operator for autograd, from its gradient operator's declaration.
#pragma once

#include "bindings/arguments.h"

namespace pmd {

class Gradient {
 public:
  Gradient(const Operator& forward, const Operator& backward);

  // Does nothing unless a gradient is needed. `given` are the call's arguments, `results` its list.
  void Record(PyObject* const* given, PyObject* results) const;

 private:
  // Where one of the gradient operator's arguments comes from.
  struct Source {
    enum Kind { kInput, kOutput, kOutputGradient, kAttribute } kind;
    size_t index;  // in the forward call's arguments or results
    bool may_be_absent = false;
  };

  const DirectKernel& kernel_;
  std::vector<Source> sources_;
  std::vector<size_t> targets_;  // for each of its results, the input whose gradient that is
};

}  // namespace pmd
