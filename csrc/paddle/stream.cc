// The one file that sees Paddle's headers in their CUDA form. In that form most of them need
// cuBLAS's and cuDNN's headers too.
#define PADDLE_WITH_CUDA

#include "paddle/internals.h"

namespace pmd {

void* StreamOf(const Tensor& tensor) { return tensor.stream(); }

}  // namespace pmd
