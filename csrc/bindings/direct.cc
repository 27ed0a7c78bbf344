// The Python module through which every eager call goes. Paddle's own entry to custom operators
// copies the table of all of them on each call, which costs more than the rest of a small call.
#include <deque>
#include <optional>

#include "bindings/gradient.h"
#include "paddle/eager_autograd.h"

namespace pmd {
namespace {

// An operator or a procedure, as Python calls it.
struct Function {
  PyMethodDef definition;
  const DirectKernel& kernel;
  std::optional<Gradient> gradient;
  std::vector<std::pair<size_t, std::string>> required;  // inputs, by position and name
};

// Paddle's entry refuses these too. A kernel function may use them without asking defined().
void RequireInputs(const Function& function, const Arguments& arguments) {
  for (const auto& [position, name] : function.required) {
    const Tensor* input =
        position < arguments.size() ? std::get_if<Tensor>(&arguments[position]) : nullptr;
    PMD_REQUIRE(input && input->defined(), "the input ", name, " of ", function.definition.ml_name,
                " is missing");
  }
}

PyObject* Call(PyObject* self, PyObject* const* given, Py_ssize_t count) {
  return ForPython([&] {
    const auto& function = *static_cast<const Function*>(PyCapsule_GetPointer(self, nullptr));
    Arguments arguments;
    arguments.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) arguments.push_back(ArgumentOf(given[i]));
    RequireInputs(function, arguments);
    MakeReadable(arguments);
    Tensors tensors;
    {
      const WithoutGil unlocked;
      tensors = function.kernel(arguments);
    }
    Object results = ToPython(tensors);
    if (function.gradient) function.gradient->Record(given, results.get());
    return results;
  });
}

// functions() -> {name: function}. Each takes its inputs, None for an absent one, and then its
// attributes, and returns a list of tensors.
PyObject* Functions(PyObject*, PyObject*) {
  static auto& functions = *new std::deque<Function>;  // Python's objects point into this
  return ForPython([] {
    Object table = Own(PyDict_New());
    const auto add = [&](const std::string& name, const DirectKernel& kernel) -> Function& {
      const PyMethodDef definition{name.c_str(), reinterpret_cast<PyCFunction>(Call),
                                   METH_FASTCALL};
      Function& function = functions.emplace_back(Function{definition, kernel});
      const Object self = Own(PyCapsule_New(&function, nullptr, nullptr));
      const Object callable = Own(PyCFunction_New(&function.definition, self.get()));
      if (PyDict_SetItemString(table.get(), name.c_str(), callable.get())) throw PythonError{};
      return function;
    };
    for (const auto& [name, kernel] : Procedures()) add(name, kernel);
    for (const auto& [name, forward] : Operators()) {
      Function& function = add(name, forward.kernel);
      for (size_t i : forward.RequiredInputs())
        function.required.emplace_back(i, forward.inputs[i]);
      const auto backward = Operators().find(name + "_grad");
      if (backward != Operators().end()) function.gradient.emplace(forward, backward->second);
    }
    return table;
  });
}

// configure(is_grad_enabled, readable) -> whether this Paddle's autograd is one that we know
PyObject* Configure(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "OO", &helpers.is_grad_enabled, &helpers.readable)) return nullptr;
  Py_INCREF(args);  // for good
  return PyBool_FromLong(CanRecord());
}

Object DetachedList(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = Detached(tensor);
  return ToPython(tensors);
}

// Paddle may free a node on any thread, with or without the GIL.
std::shared_ptr<PyObject> HeldByNode(PyObject* object) {
  Py_INCREF(object);
  return {object, [](PyObject* held) {
            if (!Py_IsInitialized()) return;
            const WithGil locked;
            Py_DECREF(held);
          }};
}

// record(inputs, results, saved, backward, has_hidden_inputs) -> the results, with that history.
// This is Record() for a backward pass that is written in Python.
PyObject* RecordStep(PyObject*, PyObject* args) {
  PyObject *inputs, *results, *saved, *backward;
  int has_hidden_inputs;
  if (!PyArg_ParseTuple(args, "OOOOp", &inputs, &results, &saved, &backward, &has_hidden_inputs)) {
    return nullptr;
  }
  return ForPython([&] {
    const auto run = [function = HeldByNode(backward)](const Tensors& gradients,
                                                       const Tensors& kept) {
      const WithGil locked;
      return ForPaddle([&] {
        const Object lists[] = {DetachedList(gradients), DetachedList(kept)};
        const Object found = Own(
            PyObject_CallFunctionObjArgs(function.get(), lists[0].get(), lists[1].get(), nullptr));
        return TensorsOf(found.get());
      });
    };
    Object recorded = DetachedList(TensorsOf(results));
    PyObject** items = PySequence_Fast_ITEMS(recorded.get());
    Record({TensorsOf(inputs), TensorsOf(saved), run, has_hidden_inputs != 0},
           {items, items + PyList_GET_SIZE(recorded.get())});
    return recorded;
  });
}

PyObject* IsStepFreed(PyObject*, PyObject* result) {
  return ForPython([&] { return Own(PyBool_FromLong(IsFreed(TensorOf(result)))); });
}

// For the buffers that Python makes.
Tensors MoveToPool(const Tensor& fresh) {
  if (!fresh.is_gpu()) return {};
  const Device device(fresh, "the buffer");
  UseCurrentStreamsPool(fresh);
  return {};
}
const bool registered = Procedures().emplace("use_streams_pool", AsDirectKernel(MoveToPool)).second;

PyMethodDef methods[] = {{"configure", Configure, METH_VARARGS},
                         {"functions", Functions, METH_NOARGS},
                         {"record", RecordStep, METH_VARARGS},
                         {"is_freed", IsStepFreed, METH_O},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "pmd_direct", nullptr, -1, methods};

}  // namespace
}  // namespace pmd

PyMODINIT_FUNC PyInit_pmd_direct() { return PyModule_Create(&pmd::module); }
