// The gather and its gradients. Each works on whole rows, in plain loops that vectorise.
#include "kernels/gather/gather.h"

#include <algorithm>
#include <vector>

#include "kernels/common/rows.h"

namespace pmd {
namespace {

template <typename Sum>
void AddFloats(Floats from, int64_t at, int64_t count, Sum* __restrict sums) {
  VisitFloat(from.type, [&](auto element) {
    const auto* values = static_cast<const decltype(element)*>(from.data) + at;
    for (int64_t i = 0; i < count; ++i) sums[i] += Widen(values[i]);
  });
}

// Calls body(values) with a row after its scales and bias are applied. Only those need the buffer.
template <typename T, typename Body>
void WithRowValues(const GatherArgs& args, int row, std::vector<SumOf<T>>& buffer, Body body) {
  const T* stored = static_cast<const T*>(args.rows.data) + row * args.hidden;
  const int64_t bias = args.BiasOf(row);
  if (!args.scales.data && bias < 0) return body(stored);
  buffer.resize(args.hidden);
  for (int64_t first = 0; first < args.hidden; first += kColumnsPerScale) {
    const float scale = args.scales.At(row, first);
    const int64_t last = Min(first + kColumnsPerScale, args.hidden);
    for (int64_t i = first; i < last; ++i) buffer[i] = Widen(stored[i]) * scale;
  }
  if (bias >= 0) AddFloats(args.bias, bias, args.hidden, buffer.data());
  body(buffer.data());
}

template <typename Sum, typename T>
void AddWeighted(Sum weight, const T* values, int64_t count, Sum* __restrict sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * Widen(values[i]);
}

// Independent partial sums let the compiler use vectors without reordering anything.
template <typename Sum, typename A, typename B>
Sum Dot(const A* a, const B* b, int64_t count) {
  constexpr int kLanes = 16;
  Sum lanes[kLanes] = {}, total = 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] += Widen(a[i + lane]) * Widen(b[i + lane]);
  }
  for (; i < count; ++i) total += Widen(a[i]) * Widen(b[i]);
  for (Sum lane : lanes) total += lane;
  return total;
}

template <typename T>
void GatherTokens(const GatherArgs& args, ResultOf<T>* out, int64_t begin, int64_t end) {
  using Sum = SumOf<T>;
  const int64_t hidden = args.hidden;
  std::vector<Sum> sums(hidden), buffer;
  for (int64_t token = begin; token < end; ++token) {
    bool has_rows = false;
    // Start from -0, so that a sum whose only term is -0 keeps its sign.
    std::fill(sums.begin(), sums.end(), -Sum{0});
    ForEachRowOf(args.map, token, [&](int64_t slot, int row) {
      has_rows = true;
      const Sum weight = args.weights ? args.weights.Load<Sum>(slot) : 1;
      WithRowValues<T>(args, row, buffer,
                       [&](auto* values) { AddWeighted(weight, values, hidden, sums.data()); });
    });
    if (!has_rows) std::fill(sums.begin(), sums.end(), Sum{0});
    if (args.residual) AddFloats(args.residual, token * hidden, hidden, sums.data());
    std::transform(sums.begin(), sums.end(), out + token * hidden,
                   [](Sum sum) { return Narrow<ResultOf<T>>(sum); });
  }
}

template <typename T>
void GradOfTokens(const GatherGradArgs& args, int64_t begin, int64_t end) {
  using Sum = SumOf<T>;
  using Result = ResultOf<T>;
  const GatherArgs& forward = args.forward;
  const int64_t hidden = forward.hidden;
  std::vector<Sum> buffer;
  for (int64_t slot = begin * forward.map.top_k; slot < end * forward.map.top_k; ++slot) {
    args.weights_grad.Store(slot, Sum{0});
  }
  for (int64_t token = begin; token < end; ++token) {
    const Result* grad = static_cast<const Result*>(args.out_grad) + token * hidden;
    ForEachRowOf(forward.map, token, [&](int64_t slot, int row) {
      WithRowValues<T>(forward, row, buffer, [&](auto* values) {
        args.weights_grad.Store(slot, Dot<Sum>(values, grad, hidden));
      });
      if (kIsFloat8<T>) return;
      const Sum weight = forward.weights.Load<Sum>(slot);
      std::transform(grad, grad + hidden, static_cast<Result*>(args.rows_grad) + row * hidden,
                     [weight](Result value) { return Narrow<Result>(weight * Widen(value)); });
    });
  }
}

template <typename T>
void BiasGradOfExperts(const BiasGradArgs& args, int64_t begin, int64_t end) {
  using Sum = SumOf<T>;
  const int64_t hidden = args.hidden;
  for (int expert = begin; expert < end; ++expert) {
    std::vector<Sum> sums(hidden);
    for (int64_t row = args.FirstRow(expert); row < args.FirstRow(expert + 1); ++row) {
      const int slot = args.slot_of_row[row];
      if (slot < 0) continue;
      const T* grad = static_cast<const T*>(args.out_grad.data) + slot / args.map.top_k * hidden;
      AddWeighted(args.weights ? args.weights.Load<Sum>(slot) : 1, grad, hidden, sums.data());
    }
    for (int64_t i = 0; i < hidden; ++i) args.bias_grad.Store(expert * hidden + i, sums[i]);
  }
}

}  // namespace

void Gather(const CpuContext&, const GatherArgs& args, void* out) {
  VisitFloatOrFloat8(args.rows.type, [&](auto element) {
    using T = decltype(element);
    const int64_t row_bytes = args.hidden * sizeof(ResultOf<T>);
    PrepareOutput(out, args.map.num_tokens * row_bytes);
    ParallelFor(args.map.num_tokens, BytesPerToken(args.map, row_bytes),
                [&](int64_t begin, int64_t end) {
                  GatherTokens<T>(args, static_cast<ResultOf<T>*>(out), begin, end);
                });
  });
}

void GatherGrad(const CpuContext&, const GatherGradArgs& args) {
  const RowMap& map = args.forward.map;
  VisitFloatOrFloat8(args.forward.rows.type, [&](auto element) {
    using T = decltype(element);
    const int64_t row_bytes = args.forward.hidden * sizeof(T);
    if (!kIsFloat8<T>) {
      PrepareOutput(args.rows_grad, map.num_rows * row_bytes);
      ZeroPadding(map, static_cast<char*>(args.rows_grad), row_bytes, row_bytes);
    }
    ParallelFor(map.num_tokens, BytesPerToken(map, 2 * row_bytes),
                [&](int64_t begin, int64_t end) { GradOfTokens<T>(args, begin, end); });
  });
}

void BiasGrad(const CpuContext&, const BiasGradArgs& args) {
  VisitFloat(args.out_grad.type, [&](auto element) {
    using T = decltype(element);
    ParallelFor(args.num_experts,
                (1 + args.map.num_rows / args.num_experts) * args.hidden * sizeof(T),
                [&](int64_t begin, int64_t end) { BiasGradOfExperts<T>(args, begin, end); });
  });
}

}  // namespace pmd
