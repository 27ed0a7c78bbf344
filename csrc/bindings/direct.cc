// Runs a registered operator from Python when autograd has nothing to record.
//
// Paddle's own entry copies the whole table of custom operators on every call, which costs more
// than the rest of a small call. This one declines whatever is not plain, errors included, and the
// caller then goes through Paddle's. It is also the entry to the procedures, which are no
// operators.
#include <Python.h>

#include <cstring>
#include <optional>

#include "ops/registration.h"
#include "paddle/utils/pybind.h"

namespace pmd {
namespace {

bool NeedsGradient(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  PyObject* stops = PyObject_GetAttr(tensor, name);
  Py_XDECREF(stops);  // True and False outlive this
  return stops != Py_True;
}

std::optional<Argument> ArgumentOf(PyObject* value, bool records) {
  if (value == Py_None) return Tensor();
  if (PyBool_Check(value)) return value == Py_True;
  if (PyLong_Check(value)) return static_cast<int64_t>(PyLong_AsLongLong(value));
  if (PyUnicode_Check(value) && PyUnicode_AsUTF8(value))
    return std::string(PyUnicode_AsUTF8(value));
  if (PyList_Check(value)) {
    std::vector<int> items(PyList_GET_SIZE(value));
    for (size_t i = 0; i < items.size(); ++i) {
      if (!PyArg_Parse(PyList_GET_ITEM(value, i), "i", &items[i])) return {};
    }
    return items;
  }
  if (!paddle::pybind::PyCheckTensor(value) || (records && NeedsGradient(value))) return {};
  const Tensor& tensor = paddle::pybind::CastPyArg2Tensor(value, 0);
  if (!IsDenseAndContiguous(tensor)) return {};
  return tensor;
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// Returns null to decline.
PyObject* Run(const DirectKernel& kernel, bool records, PyObject* values) {
  std::vector<Argument> arguments;
  arguments.reserve(PyTuple_GET_SIZE(values));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(values); ++i) {
    auto argument = ArgumentOf(PyTuple_GET_ITEM(values, i), records);
    if (!argument || PyErr_Occurred()) return nullptr;
    arguments.push_back(std::move(*argument));
  }
  Tensors tensors;
  {
    const WithoutGil unlocked;
    tensors = kernel(arguments);
  }
  PyObject* results = PyList_New(tensors.size());
  for (size_t i = 0; results && i < tensors.size(); ++i) {
    PyList_SET_ITEM(results, i, paddle::pybind::ToPyObject(tensors[i]));
  }
  return results;
}

// try_run(name, grad_enabled, arguments) -> the results, or None
PyObject* TryRun(PyObject*, PyObject* args) {
  const char* name;
  int grad_enabled;
  PyObject* arguments;
  if (!PyArg_ParseTuple(args, "spO!", &name, &grad_enabled, &PyTuple_Type, &arguments)) {
    return nullptr;
  }
  try {
    const auto& infos = paddle::OpMetaInfoMap::Instance().GetMap().at(name);
    const auto& kernel = DirectKernels().at(paddle::OpMetaInfoHelper::GetKernelFn(infos[0]));
    if (PyObject* results = Run(kernel, grad_enabled && infos.size() > 1, arguments))
      return results;
  } catch (...) {
    // Operators change no input, so Paddle's entry can run this one again and raise as it should.
  }
  PyErr_Clear();
  Py_RETURN_NONE;
}

// run_procedure(name, arguments) -> the results. Tensors must be contiguous.
PyObject* RunProcedure(PyObject*, PyObject* args) {
  const char* name;
  PyObject* arguments;
  if (!PyArg_ParseTuple(args, "sO!", &name, &PyTuple_Type, &arguments)) return nullptr;
  try {
    if (PyObject* results = Run(Procedures().at(name), false, arguments)) return results;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "expected plain, contiguous tensors");
  } catch (const std::exception& error) {
    const auto says = [&](const char* kind) { return std::strstr(error.what(), kind); };
    PyErr_SetString(says("InvalidArgument")     ? PyExc_ValueError
                    : says("ResourceExhausted") ? PyExc_MemoryError
                                                : PyExc_RuntimeError,
                    error.what());
  }
  return nullptr;
}

// For the buffers that Python makes.
Tensors MoveToPool(const Tensor& fresh) {
  const Device device(fresh, "the buffer");
  UseCurrentStreamsPool(fresh);
  return {};
}
const bool registered = Procedures().emplace("use_streams_pool", AsDirectKernel(MoveToPool)).second;

PyMethodDef methods[] = {{"try_run", TryRun, METH_VARARGS, nullptr},
                         {"run_procedure", RunProcedure, METH_VARARGS, nullptr},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "pmd_direct", nullptr, -1, methods};

}  // namespace
}  // namespace pmd

PyMODINIT_FUNC PyInit_pmd_direct() { return PyModule_Create(&pmd::module); }
