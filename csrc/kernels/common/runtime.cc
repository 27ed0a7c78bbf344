#include "kernels/common/runtime.h"

#include <cstring>

#include "kernels/digest/digest.h"

namespace pmd {

void CopyBytes(const CpuContext&, void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void ReadBytes(const CpuContext& ctx, void* to, const void* from, size_t bytes) {
  CopyBytes(ctx, to, from, bytes);
}

Mailbox* OpenMailbox(const CpuContext&, const DigestArgs&) {
  thread_local Mailbox mailbox;
  return &mailbox;
}

}  // namespace pmd
