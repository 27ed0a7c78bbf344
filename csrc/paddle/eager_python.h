// Paddle's tensors and errors as Python objects. Unless noted, the caller holds the GIL.
#pragma once

#include <Python.h>

#include <memory>

#include "paddle/internals.h"

namespace pmd {

struct WithGil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~WithGil() { PyGILState_Release(state); }
};

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// An owned reference.
struct DropReference {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, DropReference>;

// Thrown while Python's error indicator is set.
struct PythonError {};

// Takes the new reference that a call into Python returned, or throws PythonError.
inline Object Own(PyObject* object) {
  if (!object) throw PythonError{};
  return Object(object);
}

bool IsTensor(PyObject* object);
Tensor& TensorOf(PyObject* object);
// None for an undefined tensor.
Object ToPython(const Tensor& tensor);

bool NeedsGradient(PyObject* tensor);
void SetNeedsGradient(PyObject* tensor);

// In a catch block: sets Python's error indicator from the exception, as Paddle's own calls do.
void SetPythonError();

// The reverse, for code that Paddle calls: clears the indicator and throws it as Paddle's error.
[[noreturn]] void RaisePythonError();

}  // namespace pmd
