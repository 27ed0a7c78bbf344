// The whole digest, for pmd_routemap_digest and for a dispatch on one rank.
#pragma once

#include "ops/routing.h"

namespace pmd {

// N where the attributes fix it, and otherwise kAny. kTooManyRows if it is past the limit.
int64_t FixedRows(int64_t num_experts, int64_t alignment, int64_t capacity, bool pad_to_capacity,
                  int64_t max_rows);

// Returns the results of pmd_routemap_digest. If `host_counts` is given, it receives each expert's
// count and then the number of dropped slots, and the status is left out.
Tensors DigestInto(int32_t* host_counts, const Tensor& expert_idx, const Tensor& priority,
                   const Tensor& expert_rows, int64_t num_experts, int64_t padding_alignment,
                   int64_t capacity, bool pad_to_capacity, int64_t max_rows);

}  // namespace pmd
