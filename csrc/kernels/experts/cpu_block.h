// The innermost product on the CPU: one block that fits in the cache, in vector registers.
#pragma once

#include <cstdint>

namespace pmd {

// A block is at most kBlockSide long in each direction. A packed array has kBlockStride columns and
// as many rows; the padding keeps rows out of each other's cache sets, and takes the overhang of
// the last register tile. An array that is used in place has no such room, so its side must be a
// multiple of kWholeRows or kWholeColumns.
constexpr int kBlockSide = 256, kBlockStride = kBlockSide + 16;
constexpr int kWholeRows = 4, kWholeColumns = 32;

template <typename Item>
struct Window {
  Item* data;
  int64_t stride = kBlockStride;
  bool is_in_place = false;
};

// sums[i][j] (+)= the sum over k, in order, of scalars[i][k] * vectors[k][j]. With `by_columns`,
// the first factor is scalars[k][i], and is packed.
template <typename Sum>
struct Block {
  Window<const Sum> scalars, vectors;
  Window<Sum> sums;
  int height, width, depth;
  bool by_columns, adds;
};

void MultiplyBlock(const Block<float>& block);
void MultiplyBlock(const Block<double>& block);

}  // namespace pmd
