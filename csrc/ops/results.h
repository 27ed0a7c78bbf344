// An operator's several results, in one allocation if they are small. Allocating takes the host
// longer than a small kernel takes the GPU.
#pragma once

#include <cstdlib>
#include <utility>

#include "ops/device.h"

namespace pmd {

class Results {
 public:
  // Not `may_share` in a static program, which hands a dead tensor's whole allocation to another.
  // `most_bytes` and `count` bound what Empty() will be asked for.
  Results(const Device& device, bool may_share, int64_t most_bytes, int count) : device_(device) {
    // Sanitizers set this flag, to find overruns of each tensor.
    static const bool is_exact = std::getenv("FLAGS_use_system_allocator");
    if (!may_share || is_exact || most_bytes > kMostShared) return;
    block_ = device.Empty({most_bytes + count * kAlignment}, DataType::UINT8);
  }

  Tensor Empty(const Shape& shape, DataType dtype = DataType::INT32) {
    int64_t bytes = phi::SizeOf(dtype);
    for (const int64_t size : shape) bytes *= size;
    if (!block_.defined() || bytes == 0) return device_.Empty(shape, dtype);
    return PartOf(block_, std::exchange(used_, used_ + RoundUp(bytes, kAlignment)), shape, dtype);
  }

 private:
  static constexpr int64_t kMostShared = 1 << 16, kAlignment = 256;

  const Device& device_;
  Tensor block_;
  int64_t used_ = 0;
};

}  // namespace pmd
