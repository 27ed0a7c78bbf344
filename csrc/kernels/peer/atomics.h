// The barrier's flags are system-scope atomics in another GPU's memory. CUDA guarantees those only
// over a link with native atomics, as NVLink has and PCIe usually has not.
#pragma once

#include <string>

namespace pmd {

// Throws std::runtime_error unless the two GPUs are the same one, or have such a link. They are
// named by PCI bus id, since their numbers depend on each process's CUDA_VISIBLE_DEVICES.
void RequireNativeAtomics(const std::string& my_gpu, const std::string& their_gpu, int their_rank);

}  // namespace pmd
