// How a module offers its kernels to the operators: as one table of functions.
//
// A module is a shared library of its own, built on first use. It has its own copy of the files in
// this folder, so those keep no settings: a setting reaches a kernel through its context.
#pragma once

#include "kernels/common/common.h"

namespace pmd {

// An entry of a table: one kernel's CPU and CUDA versions. The context chooses between them.
template <typename Args>
struct ModuleKernel {
  void (*on_cpu)(const CpuContext&, const Args&);
  void (*on_gpu)(const CudaContext&, const Args&);

  void operator()(const CpuContext& ctx, const Args& args) const { on_cpu(ctx, args); }
  void operator()(const CudaContext& ctx, const Args& args) const { on_gpu(ctx, args); }
};

}  // namespace pmd

// The ModuleKernel of a function that is overloaded on its context.
#ifdef PMD_WITH_CUDA
#define PMD_MODULE_KERNEL(function) {function, function}
#else
#define PMD_MODULE_KERNEL(function) {function, nullptr}
#endif

// Goes in the module's header. The function is weak, so its address tells an operator whether the
// module was linked in, as it is in a C++ server, or has to be loaded.
#define PMD_DECLARE_MODULE(name, Table) \
  extern "C" __attribute__((weak, visibility("default"))) const Table* pmd_module_##name()

// Goes in one of the module's .cc files. The entries follow in the table's order.
#define PMD_DEFINE_MODULE(name, Table, ...)     \
  extern "C" const Table* pmd_module_##name() { \
    static const Table table{__VA_ARGS__};      \
    return &table;                              \
  }                                             \
  static_assert(true, "takes the semicolon")
