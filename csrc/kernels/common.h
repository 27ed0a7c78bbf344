// What every kernel shares: limits, typed views of raw memory, and the two contexts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define PMD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PMD_HOST_DEVICE inline
#endif

namespace pmd {

constexpr int kMaxExperts = 4096;
constexpr int kMaxTopK = 4096;
constexpr int kMaxRanks = 4096;
constexpr int64_t kMaxRows = INT32_MAX;

template <typename T>
PMD_HOST_DEVICE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
PMD_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}
PMD_HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
PMD_HOST_DEVICE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Every index that a kernel reads from memory passes through here before it forms an address.
PMD_HOST_DEVICE constexpr bool InRange(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// An int32 or int64 array.
struct Integers {
  const void* data = nullptr;
  bool is_int64 = false;

  PMD_HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Where each slot's row lies: the digest's result, as the row kernels read it.
struct RowMap {
  const int32_t* rows = nullptr;            // [num_tokens, top_k]; outside [0, num_rows) is empty
  const int32_t* expert_indices = nullptr;  // [num_rows], negative on padding; null if none is
  int64_t num_tokens = 0;
  int top_k = 0;
  int64_t num_rows = 0;
};

// The caller lends scratch memory, which must stay valid until the queued work has run.
struct Context {
  std::function<void*(size_t)> allocate;

  template <typename T>
  T* Scratch(int64_t count) const {
    return static_cast<T*>(allocate(sizeof(T) * Max<int64_t>(count, 1)));
  }
};

struct CpuContext : Context {};

struct CudaContext : Context {
  int device = 0;
  void* stream = nullptr;
};

}  // namespace pmd
