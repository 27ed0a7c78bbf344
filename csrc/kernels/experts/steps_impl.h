// The steps between the products, written once for both contexts. Include after the context's
// ForEach, Team and ForEachTeam. A team is a warp on the GPU and one thread on the CPU.
#pragma once

#include "kernels/experts/product.h"

namespace pmd {

// Called for each slot, it writes each row's token, and its slot's weight if `weights` are given.
template <typename Sum>
struct SlotInversion {
  RowMap slots;
  Floats weights;
  int32_t* tokens = nullptr;
  Sum* row_weights = nullptr;

  PMD_HOST_DEVICE int64_t size() const { return slots.num_tokens * slots.top_k; }
  PMD_HOST_DEVICE void operator()(int64_t slot) const {
    const int row = slots.rows[slot];
    if (!InRange(row, slots.num_rows)) return;
    tokens[row] = static_cast<uint32_t>(slot) / slots.top_k;
    if (weights) row_weights[row] = weights.Load<Sum>(slot);
  }
};

template <typename Ctx>
void OrderBySize(const Ctx& ctx, Schedule schedule) {
  ForEachTeam(ctx, schedule.num_experts, 1, [=] PMD_LAMBDA(Team team, int64_t expert) {
    const int32_t* offsets = schedule.offsets;
    const int size = offsets[expert + 1] - offsets[expert];
    int before = 0;
    for (int other = team.lane; other < schedule.num_experts; other += Team::kSize) {
      const int theirs = offsets[other + 1] - offsets[other];
      before += theirs > size || (theirs == size && other < expert);
    }
    before = team.Total(before);
    if (team.lane == 0) schedule.by_size[before] = expert;
  });
}

template <typename T, typename Ctx>
void ZeroRowsOfNoExpert(const Ctx& ctx, Schedule schedule, T* out, int64_t width) {
  ForEachTeam(ctx, schedule.num_rows, 1, [=] PMD_LAMBDA(Team team, int64_t row) {
    if (schedule.HasExpert(row)) return;
    for (int64_t j = team.lane; j < width; j += Team::kSize) out[row * width + j] = T{};
  });
}

template <Activation kKind, typename T, typename Ctx>
void ActivateRows(const Ctx& ctx, Schedule schedule, const T* pre_activation, ActivationStep step) {
  ForEachTeam(ctx, schedule.num_rows, step.inner, [=] PMD_LAMBDA(Team team, int64_t row) {
    if (!schedule.HasExpert(row)) return;
    const int64_t inner = step.inner, up = IsGated(kKind) ? inner : 0;
    const T* in = pre_activation + row * (inner + up);
    T* out = static_cast<T*>(step.out) + row * inner;
    for (int64_t j = team.lane; j < inner; j += Team::kSize) {
      out[j] = Narrow<T>(Activate<kKind, T>(Widen(in[j]), Widen(in[up + j])).value);
    }
  });
}

// Writes one part of `step.dots`.
template <Activation kKind, typename T, typename Ctx>
void DifferentiateRows(const Ctx& ctx, Schedule schedule, const T* grad, GradientStep step) {
  using Sum = SumOf<T>;
  ForEachTeam(ctx, schedule.num_rows, step.inner, [=] PMD_LAMBDA(Team team, int64_t row) {
    if (!schedule.HasExpert(row)) return;
    const int64_t inner = step.inner, up = IsGated(kKind) ? inner : 0;
    const T* in = static_cast<const T*>(step.pre_activation) + row * (inner + up);
    T* out = static_cast<T*>(step.pre_activation_grad) + row * (inner + up);
    T* weighted = static_cast<T*>(step.weighted);
    const Sum weight = step.row_weights ? static_cast<const Sum*>(step.row_weights)[row] : 1;
    Sum dot = 0;
    for (int64_t j = team.lane; j < inner; j += Team::kSize) {
      const auto found = Activate<kKind, T>(Widen(in[j]), Widen(in[up + j]));
      const Sum incoming = Widen(grad[row * inner + j]);
      dot += incoming * found.value;
      out[j] = Narrow<T>(weight * incoming * found.by_gate);
      if (IsGated(kKind)) out[up + j] = Narrow<T>(weight * incoming * found.by_up);
      if (weighted) weighted[row * inner + j] = Narrow<T>(weight * found.value);
    }
    dot = team.Total(dot);
    if (step.dots && team.lane == 0) static_cast<Sum*>(step.dots)[row] = dot;
  });
}

// A bias's gradient: each expert's sum of its rows, in order, times their optional weights.
// One item sums kColumns columns.
template <int kColumns, typename T, typename Ctx>
void SumRowsByExpert(const Ctx& ctx, Schedule schedule, Matrix rows, const SumOf<T>* weights,
                     T* out) {
  using Sum = SumOf<T>;
  const int64_t across = CeilDiv(rows.width, kColumns);
  ForEach(ctx, schedule.num_experts * across, [=] PMD_LAMBDA(int64_t item) {
    const int64_t expert = item / across, first = item % across * kColumns;
    const int count = Min<int64_t>(kColumns, rows.width - first);
    Sum sums[kColumns] = {};
    for (int row = schedule.offsets[expert]; row < schedule.offsets[expert + 1]; ++row) {
      const T* values = rows.Row<T>(row);
      const Sum weight = weights ? weights[row] : 1;
      for (int j = 0; values && j < count; ++j) sums[j] += weight * Widen(values[first + j]);
    }
    for (int j = 0; j < count; ++j) out[expert * rows.width + first + j] = Narrow<T>(sums[j]);
  });
}

// Adds to each row's first dot the part of its weight's gradient that comes from the down bias.
template <typename T, typename Ctx>
void AddBiasDots(const Ctx& ctx, Schedule schedule, Matrix out_grad, const T* bias,
                 SumOf<T>* dots) {
  const int64_t items = schedule.max_runs() * schedule.tile_rows;
  ForEachTeam(ctx, items, out_grad.width, [=] PMD_LAMBDA(Team team, int64_t item) {
    if (item / schedule.tile_rows >= *schedule.num_runs) return;
    const RowRun run = schedule.runs[item / schedule.tile_rows];
    if (item % schedule.tile_rows >= run.count) return;
    const int64_t row = run.first + item % schedule.tile_rows;
    const T* grad = out_grad.Row<T>(row);
    SumOf<T> dot = 0;
    for (int64_t j = team.lane; grad && j < out_grad.width; j += Team::kSize) {
      dot += Widen(grad[j]) * Widen(bias[run.expert * out_grad.width + j]);
    }
    dot = team.Total(dot);
    if (team.lane == 0) dots[row] += dot;
  });
}

// Each slot's weight gradient: its row's dots, in order. An empty slot gets 0.
template <typename Sum, typename Ctx>
void SumDots(const Ctx& ctx, RowMap slots, const Sum* dots, int parts, Floats weights_grad) {
  ForEach(ctx, slots.num_tokens * slots.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const int row = slots.rows[slot];
    Sum sum = 0;
    for (int part = 0; InRange(row, slots.num_rows) && part < parts; ++part) {
      sum += dots[part * slots.num_rows + row];
    }
    weights_grad.Store(slot, sum);
  });
}

}  // namespace pmd
