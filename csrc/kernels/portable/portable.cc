// The core's kernels that are written once for both devices, compiled for the CPU.
#include "kernels/portable/cpu.h"

namespace pmd {
using Backend = CpuContext;
}

#include "kernels/portable/instantiate.h"
