#include "paddle/eager_python.h"

#include <stdexcept>

// Exported by Paddle. Its header for the first three would bring in all of pybind11.
#pragma GCC visibility push(default)
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
paddle::Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t position);
PyObject* ToPyObject(const paddle::Tensor& tensor, bool none_if_uninitialized);
void ThrowExceptionToPython(std::exception_ptr error);
}  // namespace paddle::pybind
#pragma GCC visibility pop

namespace pmd {
namespace {

PyObject* StopGradient() {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  return name;
}

}  // namespace

bool IsTensor(PyObject* object) { return paddle::pybind::PyCheckTensor(object); }

Tensor& TensorOf(PyObject* object) { return paddle::pybind::CastPyArg2Tensor(object, 0); }

Object ToPython(const Tensor& tensor) {
  return Own(tensor.defined() ? paddle::pybind::ToPyObject(tensor, false) : Py_BuildValue(""));
}

bool NeedsGradient(PyObject* tensor) {
  return Own(PyObject_GetAttr(tensor, StopGradient())).get() == Py_False;
}

void SetNeedsGradient(PyObject* tensor) {
  if (PyObject_SetAttr(tensor, StopGradient(), Py_False) != 0) throw PythonError{};
}

void SetPythonError() {
  try {
    try {
      throw;
    } catch (const PythonError&) {
    } catch (...) {
      paddle::pybind::ThrowExceptionToPython(std::current_exception());
    }
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {  // none of Paddle's
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

void RaisePythonError() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Object owned[] = {Object(type), Object(value), Object(traceback)};
  const Object text(PyUnicode_FromFormat("%s: %S", PyExceptionClass_Name(type), value));
  const char* message = text ? PyUnicode_AsUTF8(text.get()) : nullptr;
  PyErr_Clear();
  RaiseRuntimeError(message ? message : PyExceptionClass_Name(type));
}

}  // namespace pmd
