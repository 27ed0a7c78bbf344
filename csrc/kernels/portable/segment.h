// What SelectTop works on. Its `segments` argument offers:
//   Segment<Sum> At(int64_t index)
//   void Emit(int64_t index, int i, int rank)   rank among the kept, in their order, or -1
// The `keep` highest values are kept. Ties go to the earlier one, and NaN is lowest.
#pragma once

namespace pmd {

template <typename Sum>
struct Segment {
  const Sum* values;
  int length;
  int keep;  // at most length
};

}  // namespace pmd
