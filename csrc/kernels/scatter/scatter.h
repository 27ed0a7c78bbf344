// The scatter: reads each token once and writes it, bit for bit, to each of its rows.
#pragma once

#include "kernels/common/common.h"

namespace pmd {

// A plane is one array to scatter, with `bytes` for each token or row. Its strides may be longer.
struct Plane {
  const char* from = nullptr;
  char* to = nullptr;
  int64_t bytes = 0;
  int64_t from_stride = 0;
  int64_t to_stride = 0;

  static Plane Dense(const void* from, void* to, int64_t bytes) {
    return {static_cast<const char*>(from), static_cast<char*>(to), bytes, bytes, bytes};
  }
};

constexpr int kMaxSidePlanes = 3;

struct ScatterArgs {
  RowMap map;
  Plane rows;
  Plane sides[kMaxSidePlanes];  // short arrays that move along, such as scales; unused if empty
};

// Padding rows are zeroed in every plane, by the same launch.
void Scatter(const CpuContext& ctx, const ScatterArgs& args);
void Scatter(const CudaContext& ctx, const ScatterArgs& args);

}  // namespace pmd
