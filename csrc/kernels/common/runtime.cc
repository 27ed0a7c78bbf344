#include "kernels/common/runtime.h"

#include <cstring>

namespace pmd {

void CopyBytes(const CpuContext&, void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void ReadBytes(const CpuContext& ctx, void* to, const void* from, size_t bytes) {
  CopyBytes(ctx, to, from, bytes);
}

}  // namespace pmd
