#include "ops/modules.h"

#include <dlfcn.h>

#include <string>
#include <vector>

#include "paddle/internals.h"

namespace pmd {
namespace {

constexpr size_t kAnswerBytes = 8192;  // room for a path, or for a compiler's complaint

std::atomic<ModuleFinder> module_finder{nullptr};

}  // namespace

const void* LoadModule(const char* name) {
  const std::string failure = std::string("cannot load the ") + name + " kernels: ";
  const ModuleFinder find = module_finder.load();
  if (!find) {
    RaiseRuntimeError(failure + "this program has no Python to build them. Link csrc/kernels/" +
                      name + " into it, as `python setup_ops.py server` does");
  }
  std::vector<char> answer(kAnswerBytes);
  if (!find(name, answer.data(), answer.size())) RaiseRuntimeError(failure + answer.data());
  void* library = dlopen(answer.data(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, (std::string("pmd_module_") + name).c_str()) : nullptr;
  if (!entry) RaiseRuntimeError(failure + dlerror());
  return reinterpret_cast<const void* (*)()>(entry)();
}

}  // namespace pmd

void pmd_set_module_finder(pmd::ModuleFinder finder) { pmd::module_finder = finder; }
