// What the two GPU products share. A product with few tiles splits its depth into parts, each with
// blocks of its own, and a second kernel adds the parts in order.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/router/product.h"

namespace pmd::router {

constexpr int kStepDepth = 32;  // how much of the depth a block holds in shared memory at a time

// A block's tile of the result, and its steps of the depth.
struct BlockWork {
  int64_t row, column, part, first_step;
  int steps;
};

struct Tiling {
  int tile_rows, tile_columns;
  int64_t down, across;  // tiles
  int64_t steps, steps_per_part, parts;

  // Aims at `blocks` blocks, with at least `min_steps` steps in a part.
  Tiling(const Product& product, int rows, int columns, int blocks, int min_steps,
         int step_depth = kStepDepth)
      : tile_rows(rows),
        tile_columns(columns),
        down(CeilDiv(product.rows, rows)),
        across(CeilDiv(product.columns, columns)),
        steps(CeilDiv(product.depth, step_depth)),
        steps_per_part(
            Max<int64_t>(CeilDiv(steps, Max<int64_t>(blocks / (down * across), 1)), min_steps)),
        parts(Max<int64_t>(CeilDiv(steps, steps_per_part), 1)) {}

  int64_t Blocks() const { return down * across * parts; }

  // Neighbouring blocks share their rows of `a`, and so find them in L2.
  __device__ BlockWork At(unsigned block) const {
    const unsigned line = block / static_cast<unsigned>(across);
    const unsigned part = line / static_cast<unsigned>(down);
    const int64_t first_step = part * steps_per_part;
    return {(line - part * down) * tile_rows, (block - line * across) * tile_columns, part,
            first_step, static_cast<int>(Min(steps - first_step, steps_per_part))};
  }
};

// Writes the product's result from `sums` [parts, rows, columns], and adds its bias.
template <typename Sum>
void AddParts(const CudaContext& ctx, const Product& product, const Sum* sums, int64_t parts);

// Fused multiply-adds in float32 or float64, for any types, sizes and alignment.
void PlainProduct(const CudaContext& ctx, const Product& product);

// Whether the two functions below can do this work.
bool FitsTensorCores(const CudaContext& ctx, const LogitsArgs& args);
void LogitsOnTensorCores(const CudaContext& ctx, const LogitsArgs& args);
// The gradients of x and the weight.
void LogitsGradOnTensorCores(const CudaContext& ctx, const LogitsGradArgs& args);

}  // namespace pmd::router
