// The core's kernels that are written once for both devices, compiled for the GPU.
#include "kernels/portable/cuda.cuh"

namespace pmd {
using Backend = CudaContext;
}

#include "kernels/portable/instantiate.h"
