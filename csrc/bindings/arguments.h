// Between Python's values and those of the kernel functions.
#pragma once

#include "ops/registration.h"
#include "paddle/eager_python.h"

namespace pmd {

// The Python functions that the bindings call. `configure` sets them once, on import.
struct Helpers {
  PyObject* is_grad_enabled = nullptr;
  PyObject* readable = nullptr;  // copies the tensors of a list that NeedsCopy() picks out
};
inline Helpers helpers;

bool IsGradEnabled();

// None is an absent tensor.
Argument ArgumentOf(PyObject* value);

// The tensors of a Python sequence, and the reverse.
Tensors TensorsOf(PyObject* sequence);
Object ToPython(const Tensors& tensors);

// Replaces each tensor that a kernel cannot read as it is by a copy. It takes the GIL if need be.
void MakeReadable(Arguments& arguments);

// Runs `body`, which returns an Object, for a function that Python called.
template <typename Body>
PyObject* ForPython(Body body) {
  try {
    return body().release();
  } catch (...) {
    SetPythonError();
    return nullptr;
  }
}

// Runs `body`, which calls Python, for a backward pass that Paddle called.
template <typename Body>
auto ForPaddle(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
    const WithGil locked;
    RaisePythonError();
  }
}

}  // namespace pmd
