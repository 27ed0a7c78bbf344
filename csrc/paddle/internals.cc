#include "paddle/internals.h"

#include <algorithm>

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

#ifdef PMD_STREAMS_SHARE_A_POOL
#include "paddle/phi/common/memory_utils.h"
#endif

namespace pmd {
namespace {

// Never construct a DenseTensor here: its size depends on the flags that Paddle was built with.
std::shared_ptr<phi::Allocation>& MemoryOf(const Tensor& tensor) {
  struct Access : phi::DenseTensor {  // Paddle 2.6 has no getter for this
    using phi::DenseTensor::holder_;
  };
  return static_cast<phi::DenseTensor*>(tensor.impl().get())->*(&Access::holder_);
}

}  // namespace

void RaiseValueError(const std::string& message) {
  PADDLE_THROW(phi::errors::InvalidArgument("%s", message));
}

void RaiseRuntimeError(const std::string& message) {
  PADDLE_THROW(phi::errors::PreconditionNotMet("%s", message));
}

Tensor Allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
  const bool is_empty = std::count(shape.begin(), shape.end(), 0) > 0;
  Tensor tensor = paddle::experimental::empty(is_empty ? Shape{1} : shape, dtype, place);
  UseCurrentStreamsPool(tensor);
  if (is_empty) Shrink(tensor, shape);
  return tensor;
}

void UseCurrentStreamsPool(const Tensor& tensor) {
#ifdef PMD_STREAMS_SHARE_A_POOL
  if (!tensor.is_gpu()) return;
  auto& memory = MemoryOf(tensor);
  const phi::Stream stream(reinterpret_cast<phi::StreamId>(StreamOf(tensor)));
  if (phi::memory_utils::InSameStream(memory, stream)) return;
  const phi::Place place = memory->place();
  const size_t bytes = tensor.numel() * phi::SizeOf(tensor.dtype());
  memory.reset();
  memory = phi::memory_utils::AllocShared(place, bytes, stream);
#endif
}

void Shrink(Tensor& tensor, const Shape& shape) {
  static_cast<phi::DenseTensor*>(tensor.impl().get())->ResizeAndAllocate(common::make_ddim(shape));
}

bool IsDenseAndContiguous(const Tensor& tensor) {
  return tensor.defined() && tensor.is_dense_tensor() &&
         static_cast<phi::DenseTensor*>(tensor.impl().get())->meta().is_contiguous();
}

std::weak_ptr<void> WatchMemory(const Tensor& tensor) { return MemoryOf(tensor); }

std::string NameOf(DataType dtype) { return phi::DataTypeToString(dtype); }

}  // namespace pmd
