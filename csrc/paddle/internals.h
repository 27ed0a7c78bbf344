// What the operators need from Paddle's internals, or that differs between its versions.
#pragma once

#include <string>
#include <vector>

#include "paddle/phi/api/include/tensor.h"

namespace pmd {

using paddle::Tensor;
using phi::DataType;
using Shape = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

// Paddle aborts the process on an exception that is not one of its own.
[[noreturn]] void RaiseValueError(const std::string& message);
[[noreturn]] void RaiseRuntimeError(const std::string& message);

[[noreturn]] inline void RaiseFreedGraph() {
  RaiseValueError("an earlier backward pass freed this graph; give that one retain_graph=True");
}

// Uninitialised memory from Paddle's allocator. On a GPU, `stream` is the current one. A tensor of
// no elements gets some memory too, or Paddle would take it for a missing result.
Tensor Allocate(const Shape& shape, DataType dtype, const phi::Place& place,
                void* stream = nullptr);

// A tensor on part of `block`'s memory, from byte `offset` on.
Tensor PartOf(const Tensor& block, size_t offset, const Shape& shape, DataType dtype);

Tensor Zeros(const Shape& shape, DataType dtype, const phi::Place& place);

// Under stream_guard, Paddle 2's `empty` hands out memory that work queued on the default stream
// may still use. This swaps it for some from the current stream's pool, as Paddle 3 picks itself.
void UseCurrentStreamsPool(const Tensor& fresh);

// Cuts a tensor that nobody else holds down to a smaller shape, on the same memory.
void Shrink(Tensor& tensor, const Shape& shape);

// The same memory, with no autograd history.
inline Tensor Detached(const Tensor& tensor) {
  return tensor.defined() ? Tensor(tensor.impl()) : Tensor();
}

// Whether a dense tensor needs a copy before a kernel can read it: it is strided, or it lies in
// pinned host memory. Paddle makes that copy itself when it runs an operator of a static program.
bool NeedsCopy(const Tensor& tensor);

// Expires when the tensor's memory is freed: when no tensor, view or autograd node holds it.
std::weak_ptr<void> WatchMemory(const Tensor& tensor);

// Python's name for the dtype. Paddle 2.6 has no float8 enumerators to compare with.
std::string NameOf(DataType dtype);

// The current stream of the current GPU. Defined only in builds with CUDA.
void* StreamOf(const Tensor& tensor);

}  // namespace pmd
