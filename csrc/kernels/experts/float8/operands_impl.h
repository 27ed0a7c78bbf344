// Makes the operands of float8 products, on both contexts. Include after the context's ForEach,
// Team and ForEachTeam.
//
// Each kernel transposes. A thread reads 128 values down a column, beside its neighbours' columns,
// and writes them as one strip of 128 bytes.
#pragma once

#include "kernels/experts/float8/product.h"
#include "kernels/quantize/rounding.h"

namespace pmd {

struct Strip {
  struct alignas(16) Piece {
    uint32_t words[4];
  } pieces[kStepTerms / 16];

  // `word(i)` gives codes i to i + 3, the first in its low byte.
  template <typename Word>
  PMD_HOST_DEVICE static Strip Of(Word word) {
    Strip strip;
    PMD_UNROLL
    for (int i = 0; i < kStepTerms; i += 4) strip.pieces[i / 16].words[i / 4 % 4] = word(i);
    return strip;
  }

  template <typename Value>
  PMD_HOST_DEVICE static Strip Rounding(Value value, float scale) {
    const Divisor by = Divisor::Of(scale);
    return Of([&](int i) {
      return FourE4M3(by.Into(value(i)), by.Into(value(i + 1)), by.Into(value(i + 2)),
                      by.Into(value(i + 3)));
    });
  }

  PMD_HOST_DEVICE void Store(uint8_t* to, int count) const {
    const bool is_aligned = (reinterpret_cast<uintptr_t>(to) | count) % 16 == 0;
    PMD_UNROLL
    for (int at = 0; at < kStepTerms; at += 16) {
      if (at >= count) break;
      Piece piece = pieces[at / 16];
      if (is_aligned) {
        *reinterpret_cast<Piece*>(to + at) = piece;
        continue;
      }
      // Shifting keeps the piece in registers, which an index would not.
      auto [low, second, third, high] = piece.words;
      for (int i = at; i < Min(at + 16, count); ++i) {
        to[i] = low;
        low = low >> 8 | second << 24, second = second >> 8 | third << 24;
        third = third >> 8 | high << 24, high >>= 8;
      }
    }
  }
};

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
      return static_cast<float>(Widen(corner[Min(i, rows - 1) * width + j]));
    };
    uint32_t peak = 0;
    for (int j = team.lane; j < columns; j += Team::kSize) {
      PMD_UNROLL
      for (int i = 0; i < kStepTerms; ++i) peak = Max(peak, MagnitudeBits(read(i, j)));
    }
    const float scale = ScaleOf(team.Largest(peak), false);
    if (team.lane == 0) args.out.scales[block] = scale;
    for (int j = team.lane; j < columns; j += Team::kSize) {
      Strip::Rounding([&](int i) { return read(i, j); }, scale)
          .Store(args.out.codes + (expert * width + left + j) * args.in_width + top, rows);
    }
  });
}

template <typename Ctx>
void QuantizeBlocks(const Ctx& ctx, const QuantizeWeightsArgs& args) {
  const int32_t* const is_stale = args.sample ? CompareSamples(ctx, args) : nullptr;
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
  ForEach(ctx, num_experts * down * width, [=] PMD_LAMBDA(int64_t item) {
    const int64_t band = item / width, column = item - band * width;
    const int64_t expert = band / down, step = band - expert * down, top = step * kStepTerms;
    const int rows = Min<int64_t>(kStepTerms, height - top);
    const uint8_t* first = from.codes + (expert * height + top) * width + column;
    const auto read = [&](int i) -> uint32_t { return first[Min(i, rows - 1) * width]; };
    Strip::Of([&](int i) {
      return read(i) | read(i + 1) << 8 | read(i + 2) << 16 | read(i + 3) << 24;
    }).Store(to.codes + (expert * width + column) * height + top, rows);
    if (column % kStepTerms != 0) return;
    const int64_t block = column / kStepTerms;
    to.scales[(expert * across + block) * down + step] = from.scales[band * across + block];
  });
  return to;
}

// An operand of Form::kWeights: each column of each run gets a scale. If T is E4M3, `rows` come
// with `row_scales`.
template <typename T, typename Ctx>
Float8Array QuantizeColumns(const Ctx& ctx, Schedule schedule, Matrix rows,
                            const float* row_scales) {
  const int64_t width = rows.width, padded = ScalesPerRun(width), runs = schedule.max_runs();
  const Float8Array to{ctx.template Scratch<uint8_t>(runs * width * kStepTerms),
                       ctx.template Scratch<float>(runs * padded)};
  ForEach(ctx, runs * padded, [=] PMD_LAMBDA(int64_t item) {
    const int64_t number = item / padded, column = item - number * padded;
    if (number >= *schedule.num_runs) return;
    if (column >= width) return void(to.scales[item] = 0);
    const RowRun run = schedule.runs[number];
    const T* const data = static_cast<const T*>(rows.data) + column;
    const float* const scales = row_scales;
    float values[kStepTerms];
    uint32_t peak = 0;
    // No load depends on a branch, so all are in flight together.
    PMD_UNROLL
    for (int i = 0; i < kStepTerms; ++i) {
      const int64_t found = rows.Find(run.first + Min(i, run.count - 1));
      const int64_t row = Max<int64_t>(found, 0);
      float value = Widen(data[row * width]);
      if (kIsFloat8<T>) value *= scales[row * StepsFor(width) + column / kStepTerms];
      values[i] = i < run.count && found >= 0 ? value : 0;
      peak = Max(peak, MagnitudeBits(values[i]));
    }
    const float scale = to.scales[item] = ScaleOf(peak, false);
    Strip::Rounding([&](int i) { return values[i]; }, scale)
        .Store(to.codes + (number * width + column) * kStepTerms, kStepTerms);
  });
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
