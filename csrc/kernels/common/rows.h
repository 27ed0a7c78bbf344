// Loops over a row map that the CPU's scatter and gather share.
#pragma once

#include <cstring>

#include "kernels/common/parallel.h"

namespace pmd {

// Calls body(slot, row) for each of the token's rows, in slot order.
template <typename Body>
void ForEachRowOf(const RowMap& map, int64_t token, Body body) {
  for (int64_t slot = token * map.top_k; slot < (token + 1) * map.top_k; ++slot) {
    if (InRange(map.rows[slot], map.num_rows)) body(slot, map.rows[slot]);
  }
}

// The bytes that a token moves on average.
inline int64_t BytesPerToken(const RowMap& map, int64_t row_bytes) {
  return row_bytes * (1 + map.num_rows / Max<int64_t>(map.num_tokens, 1)) + 4 * map.top_k;
}

inline void ZeroPadding(const RowMap& map, char* rows, int64_t bytes, int64_t stride) {
  if (!map.expert_indices || bytes == 0) return;
  int64_t padding = 0;
  for (int64_t row = 0; row < map.num_rows; ++row) padding += map.expert_indices[row] < 0;
  if (padding == 0) return;
  ParallelFor(map.num_rows, bytes * padding / map.num_rows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (map.expert_indices[row] < 0) std::memset(rows + row * stride, 0, bytes);
    }
  });
}

}  // namespace pmd
