// A float8 product without tensor cores, on both contexts. Include after the context's ForEach.
#pragma once

#include "kernels/experts/float8/product.h"

namespace pmd {

// One item computes a square of this side.
constexpr int kSquareSide = 8;

// One step's terms of one row or column of the result.
struct Terms {
  const E4M3* codes;
  float scale;
};

template <Form kForm>
PMD_HOST_DEVICE Terms TermsOf(const Float8Product& product, const Tile& tile, bool is_a, int i,
                              int64_t step) {
  const Matrix& matrix = is_a ? product.a : product.b;
  const auto* codes = static_cast<const E4M3*>(matrix.data);
  const float* scales = is_a ? product.a_scales : product.b_scales;
  const int64_t width = matrix.width, steps = StepsFor(width);
  if constexpr (kForm == Form::kWeights) {
    const int64_t run = product.first_runs[tile.expert] + step;
    const int64_t column = (is_a ? tile.a_column : tile.b_column) + i;
    return {codes + (run * width + column) * kStepTerms,
            scales[run * ScalesPerRun(width) + column]};
  } else if (is_a) {
    const int64_t found = matrix.Find(tile.a_row + i), row = Max<int64_t>(found, 0);
    return {codes + row * width + step * kStepTerms, found < 0 ? 0 : scales[row * steps + step]};
  } else {
    const int64_t band =
        tile.expert * StepsFor(product.out_width) + (tile.out_column + i) / kStepTerms;
    return {codes + (tile.b_row + i) * width + step * kStepTerms, scales[band * steps + step]};
  }
}

template <Form kForm>
PMD_HOST_DEVICE void MultiplySquare(const Float8Product& product, const Tile& tile, int top,
                                    int left) {
  constexpr int kSide = kSquareSide;
  float sums[kSide * kSide] = {};
  for (int64_t step = 0; step < StepsFor(tile.depth); ++step) {
    Terms a[kSide], b[kSide];
    PMD_UNROLL
    for (int i = 0; i < kSide; ++i) {
      a[i] = TermsOf<kForm>(product, tile, true, Min(top + i, tile.height - 1), step);
      b[i] = TermsOf<kForm>(product, tile, false, Min(left + i, tile.width - 1), step);
    }
    float part[kSide * kSide] = {};
    const int terms = Min<int64_t>(kStepTerms, tile.depth - step * kStepTerms);
    for (int k = 0; k < terms; ++k) {
      float across[kSide];
      PMD_UNROLL
      for (int j = 0; j < kSide; ++j) across[j] = Widen(b[j].codes[k]);
      PMD_UNROLL
      for (int i = 0; i < kSide; ++i) {
        const float value = Widen(a[i].codes[k]);
        PMD_UNROLL
        for (int j = 0; j < kSide; ++j) part[i * kSide + j] += value * across[j];
      }
    }
    PMD_UNROLL
    for (int i = 0; i < kSide * kSide; ++i) {
      sums[i] += a[i / kSide].scale * b[i % kSide].scale * part[i];
    }
  }
  const Floats bias{const_cast<void*>(product.bias), product.type}, out{product.out, product.type};
  for (int i = 0; i < Min(kSide, tile.height - top); ++i) {
    for (int j = 0; j < Min(kSide, tile.width - left); ++j) {
      const int64_t column = tile.out_column + left + j;
      float sum = sums[i * kSide + j];
      if (bias) sum += bias.Load<float>(tile.expert * product.out_width + column);
      out.Store((tile.out_row + top + i) * product.out_width + column, sum);
    }
  }
}

template <Form kForm, typename Ctx>
void MultiplySquares(const Ctx& ctx, Float8Product product, Schedule schedule) {
  constexpr int kAcross = kStepTerms / kSquareSide, kSquares = kAcross * kAcross;
  const Tiling tiling(product, kStepTerms, kStepTerms, product.out_width);
  ForEach(ctx, tiling.MostTiles(kForm, schedule) * kSquares, [=] PMD_LAMBDA(int64_t item) {
    const int count = tiling.Count(kForm, schedule), square = item % kSquares;
    if (item / kSquares >= count) return;
    const Tile tile = tiling.At<kForm>(product, schedule, item / kSquares, count);
    const int top = square / kAcross * kSquareSide, left = square % kAcross * kSquareSide;
    if (top < tile.height && left < tile.width) MultiplySquare<kForm>(product, tile, top, left);
  });
}

template <typename Ctx>
void MultiplyAnywhere(const Ctx& ctx, const Float8Product& product, const Schedule& schedule) {
  if (product.form == Form::kWeights)
    return MultiplySquares<Form::kWeights>(ctx, product, schedule);
  MultiplySquares<Form::kRowsTransposed>(ctx, product, schedule);
}

}  // namespace pmd
