// Threads live for one loop only. There is no pool, so nothing breaks after a fork.
#pragma once

#include "kernels/common/common.h"

namespace pmd {

// How many threads a loop over this many bytes deserves.
int ThreadsFor(int64_t bytes);

// Runs body(0) to body(parts - 1) at once, and rethrows what any of them throws.
void RunParts(int parts, const std::function<void(int)>& body);

// Splits [0, count) into one range for each thread, and calls body(begin, end) on each.
template <typename Body>
void ParallelFor(int64_t count, int64_t bytes_each, Body body) {
  const int parts = static_cast<int>(Min<int64_t>(ThreadsFor(count * bytes_each), count));
  RunParts(parts, [&](int part) { body(count * part / parts, count * (part + 1) / parts); });
}

// Calls body(i) for each i in [0, count).
template <typename Body>
void ForEachIndex(int64_t count, int64_t bytes_each, Body body) {
  ParallelFor(count, bytes_each, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

// Asks for huge pages under a large result, whose page faults would cost more than writing it.
void PrepareOutput(void* data, int64_t bytes);

// Stands in for a warp, in code that is written once for the CPU and the GPU.
struct OneThread {
  static constexpr int kSize = 1;
  static constexpr int lane = 0;

  template <typename T>
  T Total(T value) const {
    return value;
  }
  template <typename T>
  T Largest(T value) const {
    return value;
  }
  void Sync() const {}
};

}  // namespace pmd
