// The forward and backward passes as sequences of products, written once for both contexts.
//
// A Backend is made for one call. It has `tile_rows`, `Multiply`, and `Plan`, which fills in a
// Schedule and runs a SlotInversion. One with kCanFuse also has `Fuses`, which says that tensor
// cores serve this call. Their `Multiply` can run the activation or its gradient inside a product.
#pragma once

#include "kernels/experts/cuda_products.h"
#include "kernels/experts/steps_impl.h"

namespace pmd {

template <typename T, typename Backend>
class Passes {
  using Sum = SumOf<T>;

 public:
  Passes(const Backend& backend, FloatType type, const ExpertRows& rows, bool for_weights,
         const RowMap& slots = {}, Floats weights = {})
      : backend_(backend), type_(type), inverse_{slots, weights} {
    schedule_ = {rows.num_experts, rows.num_rows, backend.tile_rows, rows.offsets};
    const int64_t runs = schedule_.max_runs();
    schedule_.runs = Scratch<RowRun>(runs + CeilDiv(2 * rows.num_experts + 2 + kMostAtOnce, 4));
    schedule_.num_runs = reinterpret_cast<int32_t*>(schedule_.runs + runs);
    schedule_.offsets = schedule_.num_runs + 1;
    schedule_.by_size = schedule_.offsets + rows.num_experts + 1;
    schedule_.tickets = reinterpret_cast<uint32_t*>(schedule_.by_size + rows.num_experts);
    if (slots.top_k > 0) inverse_.tokens = Scratch<int32_t>(rows.num_rows);
    if (slots.top_k > 0 && weights) inverse_.row_weights = Scratch<Sum>(rows.num_rows);
    backend.Plan(schedule_, inverse_);
    if (for_weights) OrderBySize(ctx(), schedule_);
  }

  void Matmul(const GroupedArgs& args) {
    const Matrix x = Rows(args.x, args.in_width);
    Multiply(RowsProduct(x, args.weight, args.out, args.out_width, args.bias));
    ZeroRowsOfNoExpert(ctx(), schedule_, static_cast<T*>(args.out), args.out_width);
  }

  void MatmulGrad(const GroupedGradArgs& args) {
    const GroupedArgs& forward = args.forward;
    const Matrix grad = Rows(args.out_grad, forward.out_width);
    if (args.x_grad) {
      Multiply(TransposedProduct(grad, forward.weight, args.x_grad, forward.in_width));
      ZeroRowsOfNoExpert(ctx(), schedule_, static_cast<T*>(args.x_grad), forward.in_width);
    }
    WeightGrad(Rows(forward.x, forward.in_width), grad, args.weight_grad);
    BiasGrad(grad, nullptr, args.bias_grad);
  }

  void Mlp(const MlpArgs& args) {
    const Matrix x = Tokens(args, args.x);
    const ActivationStep step{args.activation, args.inner, ScratchRows(args.inner)};
    Product first =
        RowsProduct(x, args.gate_up, args.pre_activation, args.gate_up_width(), args.gate_up_bias);
    if (Fuses()) {
      if constexpr (Backend::kCanFuse) backend_.Multiply(first, schedule_, step);
    } else {
      if (!first.out) first.out = ScratchRows(first.out_width);
      Multiply(first);
      VisitActivation(args.activation, [&](auto kind) {
        ActivateRows<decltype(kind)::value>(ctx(), schedule_, static_cast<const T*>(first.out),
                                            step);
      });
    }
    if (!args.out) return;
    const Matrix activated = Rows(step.out, args.inner);
    Multiply(RowsProduct(activated, args.down, args.out, args.hidden, args.down_bias));
    if (!x.picks) ZeroRowsOfNoExpert(ctx(), schedule_, static_cast<T*>(args.out), args.hidden);
  }

  // The forward pass saved only x and the pre-activation. The first product here brings the
  // gradient back through `down`, and the step after it makes the activation again.
  void MlpGrad(const MlpGradArgs& args) {
    const MlpArgs& forward = args.forward;
    const Matrix out_grad = Tokens(forward, args.out_grad);
    const int parts = Fuses() ? CeilDiv(forward.inner, kColumnsPerDot) : 1;
    Sum* const dots = args.weights_grad ? Scratch<Sum>(parts * schedule_.num_rows) : nullptr;
    const GradientStep step{forward.activation,
                            forward.inner,
                            forward.pre_activation,
                            inverse_.row_weights,
                            ScratchRows(forward.gate_up_width()),
                            args.down_grad ? ScratchRows(forward.inner) : nullptr,
                            dots};
    Product first = TransposedProduct(out_grad, forward.down, nullptr, forward.inner);
    if (Fuses()) {
      if constexpr (Backend::kCanFuse) backend_.Multiply(first, schedule_, step);
    } else {
      first.out = ScratchRows(forward.inner);
      Multiply(first);
      VisitActivation(forward.activation, [&](auto kind) {
        DifferentiateRows<decltype(kind)::value>(ctx(), schedule_, static_cast<const T*>(first.out),
                                                 step);
      });
    }
    if (dots && forward.down_bias) {
      AddBiasDots(ctx(), schedule_, out_grad, static_cast<const T*>(forward.down_bias), dots);
    }
    if (dots) SumDots(ctx(), forward.slots, dots, parts, args.weights_grad);

    const Matrix x = Tokens(forward, forward.x);
    const Matrix grad = Rows(step.pre_activation_grad, forward.gate_up_width());
    BiasGrad(out_grad, inverse_.row_weights, args.down_bias_grad);
    BiasGrad(grad, nullptr, args.gate_up_bias_grad);

    // None of the last three products needs another's result.
    WeightGrad(Rows(step.weighted, forward.inner), out_grad, args.down_grad);
    WeightGrad(x, grad, args.gate_up_grad, !!args.down_grad);
    if (!args.rows_grad) return;
    Product last = TransposedProduct(grad, forward.gate_up, args.rows_grad, forward.hidden);
    last.overlaps = !!args.down_grad + !!args.gate_up_grad;
    Multiply(last);
    if (!x.picks) ZeroRowsOfNoExpert(ctx(), schedule_, static_cast<T*>(args.rows_grad), x.width);
  }

 private:
  const auto& ctx() const { return backend_.ctx; }

  bool Fuses() const {
    if constexpr (Backend::kCanFuse) return backend_.Fuses();
    return false;
  }

  template <typename Item>
  Item* Scratch(int64_t count) const {
    return ctx().template Scratch<Item>(count);
  }
  T* ScratchRows(int64_t width) const { return Scratch<T>(schedule_.num_rows * width); }

  Matrix Rows(const void* data, int64_t width) const { return {data, schedule_.num_rows, width}; }

  // `data` as rows. If there are slots, each row is its token's.
  Matrix Tokens(const MlpArgs& args, const void* data) const {
    if (args.slots.top_k == 0) return Rows(data, args.hidden);
    return {data, args.slots.num_tokens, args.hidden, inverse_.tokens};
  }

  Product RowsProduct(const Matrix& a, const void* weights, void* out, int64_t width,
                      const void* bias) const {
    const Matrix b{weights, schedule_.num_experts * a.width, width};
    return {Form::kRows, type_, a, b, out, width, bias};
  }

  Product TransposedProduct(const Matrix& a, const void* weights, void* out, int64_t width) const {
    const Matrix b{weights, schedule_.num_experts * width, a.width};
    return {Form::kRowsTransposed, type_, a, b, out, width};
  }

  void Multiply(const Product& product) const { backend_.Multiply(product, schedule_); }

  void WeightGrad(const Matrix& inputs, const Matrix& grad, void* out, int overlaps = 0) const {
    if (out) Multiply({Form::kWeights, type_, inputs, grad, out, grad.width, nullptr, overlaps});
  }

  void BiasGrad(const Matrix& grad, const Sum* weights, void* out) const {
    if (!out) return;
    SumRowsByExpert<Backend::kColumnsPerSum>(ctx(), schedule_, grad, weights, static_cast<T*>(out));
  }

  const Backend& backend_;
  FloatType type_;
  Schedule schedule_;
  SlotInversion<Sum> inverse_;
};

template <typename Backend>
void RunPass(const Backend& backend, const GroupedArgs& args) {
  VisitFloat(args.type, [&](auto value) {
    Passes<decltype(value), Backend>(backend, args.type, args.rows, false).Matmul(args);
  });
}

template <typename Backend>
void RunPass(const Backend& backend, const GroupedGradArgs& args) {
  const GroupedArgs& forward = args.forward;
  VisitFloat(forward.type, [&](auto value) {
    Passes<decltype(value), Backend>(backend, forward.type, forward.rows, args.weight_grad)
        .MatmulGrad(args);
  });
}

template <typename Backend>
void RunPass(const Backend& backend, const MlpArgs& args) {
  VisitFloat(args.type, [&](auto value) {
    Passes<decltype(value), Backend>(backend, args.type, args.rows, false, args.slots).Mlp(args);
  });
}

template <typename Backend>
void RunPass(const Backend& backend, const MlpGradArgs& args) {
  const MlpArgs& forward = args.forward;
  VisitFloat(forward.type, [&](auto value) {
    const bool for_weights = args.gate_up_grad || args.down_grad;
    Passes<decltype(value), Backend>(backend, forward.type, forward.rows, for_weights,
                                     forward.slots, args.weights)
        .MlpGrad(args);
  });
}

}  // namespace pmd
