// The settings of the whole process. Only the core library has them; contexts carry them to
// modules.
#include <atomic>

#include "kernels/common/common.h"

namespace {
std::atomic<bool> force_plain{false};
std::atomic<int> spare_sms{0};
}  // namespace

bool pmd::PlainKernelsForced() { return force_plain.load(std::memory_order_relaxed); }

int pmd::SpareSms() { return spare_sms.load(std::memory_order_relaxed); }

extern "C" __attribute__((visibility("default"))) void pmd_set_spare_sms(int count) {
  spare_sms = count;
}

// Nonzero makes every kernel take the path of GPUs older than Hopper.
extern "C" __attribute__((visibility("default"))) void pmd_force_plain_kernels(int plain) {
  force_plain = plain != 0;
}
