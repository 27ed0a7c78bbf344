// The innermost product on the CPU: one block that fits in the cache, in vector registers.
#pragma once

namespace pmd {

// A block is at most kBlockSide long in each direction. Its three arrays have kBlockStride columns
// and as many rows; the padding keeps rows out of each other's cache sets, and takes the overhang
// of the last register tile.
constexpr int kBlockSide = 256, kBlockStride = kBlockSide + 16;

// sums[i][j] (+)= the sum over k, in order, of scalars[i][k] * vectors[k][j]. With `by_columns`,
// the first factor is scalars[k][i].
template <typename Sum>
struct Block {
  const Sum* scalars;
  const Sum* vectors;
  Sum* sums;
  int height, width, depth;
  bool by_columns, adds;
};

void MultiplyBlock(const Block<float>& block);
void MultiplyBlock(const Block<double>& block);

}  // namespace pmd
