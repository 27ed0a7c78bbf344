// What every kernel shares: limits, typed views of raw memory, and the CPU and CUDA contexts.
//
// A token chooses top_k experts, and each choice is a slot. A row is one copy of a token in the
// experts' input, where rows are grouped by expert. The digest assigns a row to each slot.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define PMD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PMD_HOST_DEVICE inline
#endif

// On a GPU an array stays in registers only if every index into it is a constant.
#ifdef __CUDA_ARCH__
#define PMD_UNROLL _Pragma("unroll")
#else
#define PMD_UNROLL
#endif

namespace pmd {

constexpr int kMaxExperts = 4096;
constexpr int kMaxTopK = 4096;
constexpr int kMaxRanks = 4096;
constexpr int64_t kMaxRows = INT32_MAX;

// The largest power of two, up to 16, that divides every one of these addresses and sizes.
template <typename... Values>
int CommonAlignment(Values... values) {
  const uint64_t bits = (16 | ... | (uint64_t)values);
  return static_cast<int>(bits & -bits);
}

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

// The part of a row map that only the peer transport uses. Every pointer is to device memory.
struct PeerExtent {
  // The host knows only upper bounds. These hold the numbers of tokens and rows really in use.
  const int32_t* num_tokens = nullptr;
  const int32_t* num_rows = nullptr;
  // If set, the rows are spread over several GPUs: row r is row r % 2^shift of the array at bases[r
  // >> shift]. The kernel's pointer to the rows is then an offset into each array.
  char* const* bases = nullptr;
  int shift = 0;

  PMD_HOST_DEVICE explicit operator bool() const { return num_tokens || num_rows || bases; }
  PMD_HOST_DEVICE int64_t OffsetOf(int row, int64_t stride) const {
    if (!bases) return row * stride;
    return reinterpret_cast<int64_t>(bases[row >> shift]) + (row & ((1 << shift) - 1)) * stride;
  }
};

// The row of each slot: the digest's result, as the scatter and the gather read it.
struct RowMap {
  const int32_t* rows = nullptr;            // [num_tokens, top_k]; outside [0, num_rows) is empty
  const int32_t* expert_indices = nullptr;  // [num_rows], negative on padding; null if none is
  int64_t num_tokens = 0;
  int top_k = 0;
  int64_t num_rows = 0;
  PeerExtent peer;  // on the GPU only

  // This map, cut down to what is in use.
  PMD_HOST_DEVICE RowMap InUse() const {
    RowMap map = *this;
    if (peer.num_tokens) map.num_tokens = Min<int64_t>(num_tokens, *peer.num_tokens);
    if (peer.num_rows) map.num_rows = Min<int64_t>(num_rows, *peer.num_rows);
    return map;
  }
};

// Where a kernel runs. The caller provides scratch memory, and keeps it valid until the queued work
// has run.
struct Context {
  std::function<void*(size_t)> allocate;

  template <typename T>
  T* Scratch(int64_t count) const {
    return static_cast<T*>(allocate(sizeof(T) * Max<int64_t>(count, 1)));
  }
};

struct CpuContext : Context {};

// Defined in kernels/settings, which only the core library has.
bool PlainKernelsForced();
int SpareSms();

struct CudaContext : Context {
  int device = 0;
  void* stream = nullptr;
  int max_blocks = 0;  // the most blocks that a kernel of the peer transport may run; 0 is no limit
  bool plain = PlainKernelsForced();  // use nothing that Hopper added
  int spare_sms = SpareSms();         // left to a transfer that runs on another stream
};

}  // namespace pmd
