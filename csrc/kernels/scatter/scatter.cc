#include "kernels/scatter/scatter.h"

#include <vector>

#include "kernels/common/rows.h"

namespace pmd {

void Scatter(const CpuContext&, const ScatterArgs& args) {
  const RowMap& map = args.map;
  std::vector<Plane> planes{args.rows};
  for (const Plane& side : args.sides) {
    if (side.bytes > 0) planes.push_back(side);
  }
  PrepareOutput(args.rows.to, map.num_rows * args.rows.to_stride);
  for (const Plane& plane : planes) ZeroPadding(map, plane.to, plane.bytes, plane.to_stride);
  ParallelFor(map.num_tokens, BytesPerToken(map, args.rows.bytes), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      ForEachRowOf(map, token, [&](int64_t, int row) {
        for (const Plane& plane : planes) {
          std::memcpy(plane.to + row * plane.to_stride, plane.from + token * plane.from_stride,
                      plane.bytes);
        }
      });
    }
  });
}

}  // namespace pmd
