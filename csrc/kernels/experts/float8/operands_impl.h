// Makes the operands of float8 products, on both contexts. Include after the context's ForEach,
// Team and ForEachTeam.
//
// Each kernel transposes: a thread reads up to 128 values down a column, and writes them side by
// side. A GPU runs these only for what squares.h refuses.
#pragma once

#include "kernels/experts/float8/squares.h"
#include "kernels/quantize/rounding.h"

namespace pmd {

template <typename Value>
PMD_HOST_DEVICE void StoreRounded(uint8_t* to, int count, float scale, Value value) {
  const Divisor by = Divisor::Of(scale);
  for (int i = 0; i < count; ++i) to[i] = E4M3Bits(by.Into(value(i)));
}

// Cut both sides of a matrix into kSampleSize bands: each band has one of the sample's values.
PMD_HOST_DEVICE int64_t SampledPosition(int i, int64_t height, int64_t width) {
  const int band = i * 157 % kSampleSize;  // by the golden ratio, which spreads them evenly
  return i * height / kSampleSize * width + band * width / kSampleSize;
}

// Notes for each expert whether its matrix has to be quantised, and renews its sample.
template <typename Ctx>
const int32_t* CompareSamples(const Ctx& ctx, QuantizeWeightsArgs args) {
  int32_t* const is_stale = ctx.template Scratch<int32_t>(args.num_experts);
  const int64_t height = args.in_width, width = args.out_width;
  ForEachTeam(ctx, args.num_experts, kSampleSize, [=] PMD_LAMBDA(Team team, int64_t expert) {
    int changes = !args.skips_same;
    for (int i = team.lane; i < kSampleSize; i += Team::kSize) {
      const int64_t at = expert * height * width + SampledPosition(i, height, width);
      const float now = args.weights.Load<float>(at);
      float& before = args.sample[expert * kSampleSize + i];
      if (args.skips_same) changes += BitCast<uint32_t>(now) != BitCast<uint32_t>(before);
      before = now;
    }
    changes = team.Total(changes);
    if (team.lane == 0) is_stale[expert] = changes;
  });
  return is_stale;
}

// A team takes one block of 128 x 128 weights, and reads it twice: for its scale, then its codes.
template <typename T, typename Ctx>
void QuantizeBlocksOf(const Ctx& ctx, QuantizeWeightsArgs args, const int32_t* is_stale) {
  const int64_t down = StepsFor(args.in_width), across = StepsFor(args.out_width);
  const int64_t blocks = args.num_experts * across * down;
  ForEachTeam(ctx, blocks, kStepTerms * kStepTerms, [=] PMD_LAMBDA(Team team, int64_t block) {
    const int64_t expert = block / (across * down), width = args.out_width;
    if (is_stale && !is_stale[expert]) return;
    const int64_t top = block % down * kStepTerms, left = block / down % across * kStepTerms;
    const int rows = Min<int64_t>(kStepTerms, args.in_width - top);
    const int columns = Min<int64_t>(kStepTerms, width - left);
    const T* corner =
        static_cast<const T*>(args.weights.data) + (expert * args.in_width + top) * width + left;
    const auto read = [&](int i, int j) {
      return static_cast<float>(Widen(corner[i * width + j]));
    };
    uint32_t peak = 0;
    for (int j = team.lane; j < columns; j += Team::kSize) {
      for (int i = 0; i < rows; ++i) peak = Max(peak, MagnitudeBits(read(i, j)));
    }
    const float scale = ScaleOf(team.Largest(peak), false);
    if (team.lane == 0) args.out.scales[block] = scale;
    for (int j = team.lane; j < columns; j += Team::kSize) {
      StoreRounded(args.out.codes + (expert * width + left + j) * args.in_width + top, rows, scale,
                   [&](int i) { return read(i, j); });
    }
  });
}

template <typename Ctx>
void QuantizeBlocks(const Ctx& ctx, const QuantizeWeightsArgs& args) {
  const int32_t* const is_stale = args.sample ? CompareSamples(ctx, args) : nullptr;
  if (RunInSquares(ctx, BlocksJob{args, is_stale})) return;
  VisitFloat(args.weights.type,
             [&](auto value) { QuantizeBlocksOf<decltype(value)>(ctx, args, is_stale); });
}

// From [E, height, width] to [E, width, height]. A block keeps its scale, so nothing is rounded.
template <typename Ctx>
Float8Array TransposeMatrices(const Ctx& ctx, Float8Array from, int64_t num_experts, int64_t height,
                              int64_t width) {
  const int64_t down = StepsFor(height), across = StepsFor(width);
  const Float8Array to{ctx.template Scratch<uint8_t>(num_experts * width * height),
                       ctx.template Scratch<float>(num_experts * across * down)};
  if (RunInSquares(ctx, TransposeJob{from, to, num_experts, height, width})) return to;
  ForEach(ctx, num_experts * down * width, [=] PMD_LAMBDA(int64_t item) {
    const int64_t band = item / width, column = item - band * width;
    const int64_t expert = band / down, step = band - expert * down, top = step * kStepTerms;
    const int rows = Min<int64_t>(kStepTerms, height - top);
    const uint8_t* first = from.codes + (expert * height + top) * width + column;
    uint8_t* const strip = to.codes + (expert * width + column) * height + top;
    for (int i = 0; i < rows; ++i) strip[i] = first[i * width];
    if (column % kStepTerms != 0) return;
    const int64_t block = column / kStepTerms;
    to.scales[(expert * across + block) * down + step] = from.scales[band * across + block];
  });
  return to;
}

template <typename T, typename Ctx>
void QuantizeColumnsOf(const Ctx& ctx, Schedule schedule, Matrix rows, const float* row_scales,
                       Float8Array to) {
  const int64_t width = rows.width, padded = ScalesPerRun(width), runs = schedule.max_runs();
  ForEach(ctx, runs * padded, [=] PMD_LAMBDA(int64_t item) {
    const int64_t number = item / padded, column = item - number * padded;
    if (number >= *schedule.num_runs) return;
    if (column >= width) return void(to.scales[item] = 0);
    const RowRun run = schedule.runs[number];
    const T* const data = static_cast<const T*>(rows.data) + column;
    float values[kStepTerms] = {};
    uint32_t peak = 0;
    for (int i = 0; i < run.count; ++i) {
      const int64_t row = rows.Find(run.first + i);
      if (row < 0) continue;
      values[i] = Widen(data[row * width]);
      if (row_scales) values[i] *= row_scales[row * StepsFor(width) + column / kStepTerms];
      peak = Max(peak, MagnitudeBits(values[i]));
    }
    const float scale = to.scales[item] = ScaleOf(peak, false);
    StoreRounded(to.codes + (number * width + column) * kStepTerms, kStepTerms, scale,
                 [&](int i) { return values[i]; });
  });
}

// An operand of Form::kWeights: each column of each run gets a scale. E4m3 comes with `row_scales`.
template <typename Ctx>
Float8Array QuantizeColumns(const Ctx& ctx, const Schedule& schedule, const Matrix& rows,
                            FloatType type, const float* row_scales) {
  const int64_t runs = schedule.max_runs();
  const Float8Array to{ctx.template Scratch<uint8_t>(runs * rows.width * kStepTerms),
                       ctx.template Scratch<float>(runs * ScalesPerRun(rows.width))};
  if (RunInSquares(ctx, ColumnsJob{schedule, rows, type, row_scales, to})) return to;
  const auto run = [&](auto value) {
    QuantizeColumnsOf<decltype(value)>(ctx, schedule, rows, row_scales, to);
  };
  type == FloatType::kE4M3 ? run(E4M3{}) : VisitFloat(type, run);
  return to;
}

template <typename Ctx>
const int32_t* FindFirstRuns(const Ctx& ctx, Schedule schedule) {
  int32_t* const first_runs = ctx.template Scratch<int32_t>(schedule.num_experts);
  ForEach(ctx, schedule.num_experts, [=] PMD_LAMBDA(int64_t expert) {
    int low = 0;
    for (int high = *schedule.num_runs; low < high;) {
      const int middle = low + (high - low) / 2;
      schedule.runs[middle].expert < expert ? low = middle + 1 : high = middle;
    }
    first_runs[expert] = low;
  });
  return first_runs;
}

}  // namespace pmd
