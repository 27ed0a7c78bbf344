// ForEach and SelectTop on the CPU. Kernels in `*_impl.h` files are written once, on top of these.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/common/numeric.h"
#include "kernels/common/parallel.h"
#include "kernels/portable/segment.h"

#define PMD_LAMBDA

namespace pmd {

template <typename Body>
void ForEach(const CpuContext&, int64_t count, Body body) {
  ForEachIndex(count, 16, body);
}

template <typename Sum, typename Segments>
void SelectTop(const CpuContext&, int64_t num_segments, int64_t usual_length,
               const Segments& segments) {
  using Key = KeyOf<Sum>;
  ForEachIndex(num_segments, 64 * usual_length, [&](int64_t index) {
    const Segment<Sum> segment = segments.At(index);
    Key threshold = ~Key{0};
    int64_t ties = 0;  // keys equal to the threshold that are kept
    if (segment.keep > 0) {
      std::vector<Key> keys(segment.length);
      std::transform(segment.values, segment.values + segment.length, keys.begin(), OrderKey<Sum>);
      const auto last = keys.begin() + segment.keep - 1;
      std::nth_element(keys.begin(), last, keys.end(), std::greater<>());
      threshold = *last;
      ties = std::count(keys.begin(), last + 1, threshold);
    }
    for (int i = 0, rank = 0; i < segment.length; ++i) {
      const Key key = OrderKey(segment.values[i]);
      segments.Emit(index, i, key > threshold || (key == threshold && ties-- > 0) ? rank++ : -1);
    }
  });
}

}  // namespace pmd
