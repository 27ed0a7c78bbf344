#include "ops/paddle_compat.h"

#include <algorithm>

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

namespace pmd {

void RaiseValueError(const std::string& message) {
  PADDLE_THROW(phi::errors::InvalidArgument("%s", message));
}

void RaiseRuntimeError(const std::string& message) {
  PADDLE_THROW(phi::errors::PreconditionNotMet("%s", message));
}

Tensor Allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
  const bool is_empty = std::count(shape.begin(), shape.end(), 0) > 0;
  Tensor tensor = paddle::experimental::empty(is_empty ? Shape{1} : shape, dtype, place);
  if (is_empty) Shrink(tensor, shape);
  return tensor;
}

void Shrink(Tensor& tensor, const Shape& shape) {
  static_cast<phi::DenseTensor*>(tensor.impl().get())->ResizeAndAllocate(common::make_ddim(shape));
}

bool IsDenseAndContiguous(const Tensor& tensor) {
  return tensor.defined() && tensor.is_dense_tensor() &&
         static_cast<phi::DenseTensor*>(tensor.impl().get())->meta().is_contiguous();
}

std::weak_ptr<void> WatchMemory(const Tensor& tensor) {
  struct Access : phi::DenseTensor {  // Paddle 2.6 has no getter for this
    using phi::DenseTensor::holder_;
  };
  return static_cast<phi::DenseTensor*>(tensor.impl().get())->*(&Access::holder_);
}

std::string NameOf(DataType dtype) { return phi::DataTypeToString(dtype); }

}  // namespace pmd
