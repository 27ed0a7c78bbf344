#include "bindings/gradient.h"

#include <algorithm>
#include <optional>

#include "paddle/eager_autograd.h"

namespace pmd {
namespace {

std::optional<size_t> Find(const Names& names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return {};
  return found - names.begin();
}

// For paddle::Grad(name), the name.
std::optional<std::string> WithoutGradSuffix(std::string name) {
  const std::string suffix = paddle::Grad("");
  const size_t at = name.find(suffix);
  if (at == std::string::npos) return {};
  return name.erase(at, suffix.size());
}

// Enough of a result to make zeros in place of a gradient that did not come.
struct Like {
  Shape shape;
  DataType dtype;
  phi::Place place;
};

}  // namespace

Gradient::Gradient(const Operator& forward, const Operator& backward) : kernel_(backward.kernel) {
  for (const std::string& name : backward.inputs) {
    if (const auto output = WithoutGradSuffix(name)) {
      sources_.push_back({Source::kOutputGradient, Find(forward.outputs, *output).value(),
                          Find(backward.may_lack, name).has_value()});
    } else if (const auto input = Find(forward.inputs, name)) {
      sources_.push_back({Source::kInput, *input});
    } else {
      sources_.push_back({Source::kOutput, Find(forward.outputs, name).value()});
    }
  }
  for (const std::string& name : backward.attributes) {
    const size_t index = forward.inputs.size() + Find(forward.attributes, name).value();
    sources_.push_back({Source::kAttribute, index});
  }
  for (const std::string& name : backward.outputs) {
    targets_.push_back(Find(forward.inputs, WithoutGradSuffix(name).value()).value());
  }
}

void Gradient::Record(PyObject* const* given, PyObject* results) const {
  Step step;
  std::vector<size_t> wanted;  // among the gradient operator's results
  for (size_t i = 0; i < targets_.size(); ++i) {
    PyObject* input = given[targets_[i]];
    if (input == Py_None || !NeedsGradient(input)) continue;
    wanted.push_back(i);
    step.inputs.push_back(TensorOf(input));
  }
  if (wanted.empty() || !IsGradEnabled()) return;

  std::vector<PyObject*> differentiable;
  std::vector<Like> likes;
  Arguments attributes;
  for (const auto [kind, index, _] : sources_) {
    if (kind == Source::kAttribute) {
      attributes.push_back(ArgumentOf(given[index]));
    } else if (kind == Source::kInput) {
      step.saved.push_back(given[index] == Py_None ? Tensor() : TensorOf(given[index]));
    } else if (kind == Source::kOutput) {
      step.saved.push_back(TensorOf(PyList_GET_ITEM(results, index)));
    } else {
      const Tensor& result = TensorOf(differentiable.emplace_back(PyList_GET_ITEM(results, index)));
      likes.push_back({result.shape(), result.dtype(), result.place()});
    }
  }
  step.backward = [this, wanted = std::move(wanted), likes = std::move(likes),
                   attributes = std::move(attributes)](const Tensors& gradients,
                                                       const Tensors& saved) {
    Arguments arguments;
    arguments.reserve(sources_.size());
    size_t next_saved = 0, next_gradient = 0;
    for (const Source& source : sources_) {
      if (source.kind == Source::kOutputGradient) {
        const auto& [shape, dtype, place] = likes[next_gradient];
        const Tensor& gradient = gradients[next_gradient++];
        const bool needs_zeros = !gradient.defined() && !source.may_be_absent;
        arguments.push_back(needs_zeros ? Zeros(shape, dtype, place) : gradient);
      } else if (source.kind != Source::kAttribute) {
        arguments.push_back(saved[next_saved++]);
      }
    }
    arguments.insert(arguments.end(), attributes.begin(), attributes.end());
    ForPaddle([&] { MakeReadable(arguments); });
    const Tensors all = kernel_(arguments);
    Tensors found;
    for (size_t i : wanted) found.push_back(all[i]);
    return found;
  };
  pmd::Record(std::move(step), differentiable);
}

}  // namespace pmd
