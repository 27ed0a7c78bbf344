// The whole digest, for pmd_routemap_digest and for a dispatch on one rank.
#pragma once

#include "ops/routing.h"

namespace pmd {

// N where the attributes fix it, and otherwise kAny. kTooManyRows if it is past the limit.
int64_t FixedRows(int64_t num_experts, int64_t alignment, int64_t capacity, bool pad_to_capacity,
                  int64_t max_rows);

// What an eager call may ask of the digest.
struct EagerDigest {
  // If given, this receives each expert's count and then the number of dropped slots, and the
  // status is left out.
  int32_t* host_counts = nullptr;
  // If given, and if N will be the number of slots unless some are empty, this is called with that
  // guess before the host waits for N.
  std::function<void(const RowMap&)> behind;
};

// Returns the results of pmd_routemap_digest. `eager` is null in a static program.
Tensors DigestInto(const EagerDigest* eager, const Tensor& expert_idx, const Tensor& priority,
                   const Tensor& expert_rows, int64_t num_experts, int64_t padding_alignment,
                   int64_t capacity, bool pad_to_capacity, int64_t max_rows);

}  // namespace pmd
