// The settings of the whole process. Only the core library has them; contexts carry them to
// modules.
#include <atomic>

#include "kernels/common/common.h"

namespace {
std::atomic<bool> force_plain{false};
}

bool pmd::PlainKernelsForced() { return force_plain.load(std::memory_order_relaxed); }

// Nonzero makes every kernel take the path of GPUs older than Hopper.
extern "C" __attribute__((visibility("default"))) void pmd_force_plain_kernels(int plain) {
  force_plain = plain != 0;
}
