#include "bindings/arguments.h"

#include <algorithm>

namespace pmd {
namespace {

template <typename Item>
auto ItemsOf(PyObject* sequence, Item item) {
  const Object items = Own(PySequence_Fast(sequence, "expected a list or a tuple"));
  std::vector<decltype(item(sequence))> values;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.get()); ++i) {
    values.push_back(item(PySequence_Fast_GET_ITEM(items.get(), i)));
  }
  return values;
}

int64_t IntegerOf(PyObject* value) {
  const int64_t integer = PyLong_AsLongLong(value);
  if (integer == -1 && PyErr_Occurred()) throw PythonError{};
  return integer;
}

}  // namespace

bool IsGradEnabled() { return Own(PyObject_CallNoArgs(helpers.is_grad_enabled)).get() == Py_True; }

Argument ArgumentOf(PyObject* value) {
  if (value == Py_None) return Tensor();
  if (PyBool_Check(value)) return value == Py_True;
  if (PyLong_Check(value)) return IntegerOf(value);
  if (PyFloat_CheckExact(value)) return static_cast<float>(PyFloat_AS_DOUBLE(value));
  if (PyList_Check(value)) {
    return ItemsOf(value, [](PyObject* item) { return static_cast<int>(IntegerOf(item)); });
  }
  if (!PyUnicode_Check(value)) return TensorOf(value);
  const char* text = PyUnicode_AsUTF8(value);
  if (!text) throw PythonError{};
  return std::string(text);
}

Tensors TensorsOf(PyObject* sequence) {
  return ItemsOf(sequence, [](PyObject* one) { return one == Py_None ? Tensor() : TensorOf(one); });
}

Object ToPython(const Tensors& tensors) {
  Object list = Own(PyList_New(tensors.size()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyList_SET_ITEM(list.get(), i, ToPython(tensors[i]).release());
  }
  return list;
}

void MakeReadable(Arguments& arguments) {
  const auto needs_copy = [](const Argument& argument) {
    const Tensor* tensor = std::get_if<Tensor>(&argument);
    return tensor && NeedsCopy(*tensor);
  };
  if (std::none_of(arguments.begin(), arguments.end(), needs_copy)) return;
  Tensors given;
  for (const Argument& argument : arguments) {
    const Tensor* tensor = std::get_if<Tensor>(&argument);
    given.push_back(tensor ? Detached(*tensor) : Tensor());
  }
  const WithGil locked;
  const Object copies = Own(PyObject_CallOneArg(helpers.readable, ToPython(given).get()));
  const Tensors readable = TensorsOf(copies.get());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (needs_copy(arguments[i])) arguments[i] = readable.at(i);
  }
}

}  // namespace pmd
