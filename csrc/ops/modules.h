// Reaches the kernels of a module, which is built and loaded when it is first used:
//
//   PMD_MODULE(expert_choice).forward(ctx, args);
//
// kernels/common/module.h is the other side.
#pragma once

#include <atomic>
#include <cstddef>

namespace pmd {

// Builds the module if need be. It writes the library's path to `answer` and returns true, or
// writes why it failed and returns false. Python provides it.
using ModuleFinder = bool (*)(const char* name, char* answer, size_t capacity);

// Returns the module's table, or raises one of Paddle's exceptions. The library stays loaded.
const void* LoadModule(const char* name);

template <typename Table>
const Table& TableOf(const char* name, const Table* (*linked_in)()) {
  // No lock, and no static initialiser, which is one: the finder waits for the GIL, and the thread
  // that holds the GIL may be here too. Threads that race load the same library.
  static std::atomic<const Table*> known{nullptr};
  const Table* table = known.load(std::memory_order_acquire);
  if (!table) {
    table = linked_in ? linked_in() : static_cast<const Table*>(LoadModule(name));
    known.store(table, std::memory_order_release);
  }
  return *table;
}

}  // namespace pmd

#define PMD_MODULE(name) ::pmd::TableOf(#name, ::pmd::pmd_module_##name)

extern "C" __attribute__((visibility("default"))) void pmd_set_module_finder(pmd::ModuleFinder);
