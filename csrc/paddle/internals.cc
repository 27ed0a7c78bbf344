#include "paddle/internals.h"

#include <algorithm>

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/enforce.h"

#ifdef PMD_STREAMS_SHARE_A_POOL
#include "paddle/phi/common/memory_utils.h"
#endif

namespace paddle::experimental {
// Gives a tensor an empty DenseTensor. Never construct one here: its size depends on the flags that
// Paddle was built with.
__attribute__((visibility("default"))) phi::DenseTensor* SetKernelOutput(Tensor* out);
}  // namespace paddle::experimental

namespace pmd {
namespace {

phi::DenseTensor& DenseOf(const Tensor& tensor) {
  return static_cast<phi::DenseTensor&>(*tensor.impl());
}

std::shared_ptr<phi::Allocation>& MemoryOf(const Tensor& tensor) {
  struct Access : phi::DenseTensor {  // Paddle 2.6 has no getter for this
    using phi::DenseTensor::holder_;
  };
  return DenseOf(tensor).*(&Access::holder_);
}

size_t BytesOf(const Tensor& tensor) {
  return std::max<int64_t>(tensor.numel(), 1) * phi::SizeOf(tensor.dtype());
}

Tensor WithoutMemory(const Shape& shape, DataType dtype, size_t offset) {
  Tensor tensor;
  // set_meta() refuses to replace the meta that a new tensor has.
  auto& meta =
      const_cast<phi::DenseTensorMeta&>(paddle::experimental::SetKernelOutput(&tensor)->meta());
  meta = {dtype, common::make_ddim(shape)};
  meta.offset = offset;
  return tensor;
}

}  // namespace

void RaiseValueError(const std::string& message) {
  PADDLE_THROW(phi::errors::InvalidArgument("%s", message));
}

void RaiseRuntimeError(const std::string& message) {
  PADDLE_THROW(phi::errors::PreconditionNotMet("%s", message));
}

// What Paddle's `empty` does, less its search for a kernel, which takes most of its time.
Tensor Allocate(const Shape& shape, DataType dtype, const phi::Place& place, void* stream) {
  Tensor tensor = WithoutMemory(shape, dtype, 0);
  phi::DenseTensor* dense = &DenseOf(tensor);
#ifdef PMD_STREAMS_SHARE_A_POOL
  if (place.GetType() == phi::AllocationType::GPU) {
    const phi::Stream pool(reinterpret_cast<phi::StreamId>(stream));
    MemoryOf(tensor) = phi::memory_utils::AllocShared(place, BytesOf(tensor), pool);
    return tensor;
  }
#endif
  const bool is_empty = tensor.numel() == 0;
  if (is_empty) dense->Resize({1});
  paddle::experimental::DeviceContextPool::Instance().Get(place)->Alloc(dense, dtype);
  if (is_empty) Shrink(tensor, shape);
  return tensor;
}

Tensor PartOf(const Tensor& block, size_t offset, const Shape& shape, DataType dtype) {
  Tensor tensor = WithoutMemory(shape, dtype, offset);
  MemoryOf(tensor) = MemoryOf(block);
  return tensor;
}

Tensor Zeros(const Shape& shape, DataType dtype, const phi::Place& place) {
  const bool is_empty = std::count(shape.begin(), shape.end(), 0) > 0;
  Tensor tensor = paddle::experimental::full(is_empty ? Shape{1} : shape, 0, dtype, place);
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
  memory.reset();
  memory = phi::memory_utils::AllocShared(place, BytesOf(tensor), stream);
#endif
}

void Shrink(Tensor& tensor, const Shape& shape) {
  DenseOf(tensor).Resize(common::make_ddim(shape));
}

bool NeedsCopy(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_dense_tensor()) return false;
  const auto& memory = MemoryOf(tensor);
  return !DenseOf(tensor).meta().is_contiguous() ||
         (memory && memory->place().GetType() == phi::AllocationType::GPUPINNED);
}

std::weak_ptr<void> WatchMemory(const Tensor& tensor) { return MemoryOf(tensor); }

std::string NameOf(DataType dtype) { return phi::DataTypeToString(dtype); }

}  // namespace pmd
