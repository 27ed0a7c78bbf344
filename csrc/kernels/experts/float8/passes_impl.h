// The experts' passes in float8: a backend that quantises each product's operands, and hands the
// product to another backend.
#pragma once

#include "kernels/experts/float8/anywhere_impl.h"
#include "kernels/experts/float8/operands_impl.h"
#include "kernels/experts/passes_impl.h"

namespace pmd {

template <typename Backend>
class InFloat8 : public Backend {
 public:
  using Backend::ctx;

  InFloat8(const Backend& backend, const MlpArgs& args, const void* out_grad)
      : Backend(backend), args_(args), out_grad_(out_grad) {
    this->tile_rows = kStepTerms;
  }

  bool Fuses() const {
    return Backend::Fuses() && (!IsGated(args_.activation) || args_.inner % kFusedColumns == 0);
  }

  template <typename... Step>
  void Multiply(const Product& given, const Schedule& schedule, const Step&... step) const {
    Float8Product product{given};
    product.overlaps = 0;  // it follows the kernels that quantise its operands
    Float8Array a, b;
    if (given.form == Form::kWeights) {
      a = ByColumns(given.a, schedule), b = ByColumns(given.b, schedule);
      product.a.picks = product.b.picks = nullptr;
      product.first_runs = FindFirstRuns(ctx, schedule);
    } else {
      if (schedule.num_rows == 0) return;
      a = ByRows(given.a, schedule), b = *static_cast<const Float8Array*>(given.b.data);
      if (given.form == Form::kRowsTransposed) {
        b = TransposeMatrices(ctx, b, schedule.num_experts, given.a.width, given.out_width);
      }
      product.form = Form::kRowsTransposed;
      product.b = {nullptr, schedule.num_experts * given.out_width, given.a.width};
    }
    product.a.data = a.codes, product.a_scales = a.scales;
    product.b.data = b.codes, product.b_scales = b.scales;
    Backend::Multiply(product, schedule, step...);
  }

 private:
  Float8Array ByRows(const Matrix& rows, const Schedule& schedule) const {
    if (rows.data == args_.x) return args_.float8->x;
    const Floats values{const_cast<void*>(rows.data), args_.type};
    if (rows.data != out_grad_) {  // scratch rows, of which only the experts' have been written
      ZeroRowsOfNoExpert(ctx, schedule, static_cast<uint16_t*>(values.data),
                         rows.width * values.ItemBytes() / 2);
    }
    const int64_t steps = StepsFor(rows.width);
    const Float8Array out{ctx.template Scratch<uint8_t>(rows.height * rows.width),
                          ctx.template Scratch<float>(rows.height * steps)};
    QuantizeArgs quantize{{nullptr, nullptr, rows.height, 1, rows.height}, values, rows.width};
    quantize.rows = {reinterpret_cast<char*>(out.codes), rows.width};
    quantize.scales = {reinterpret_cast<char*>(out.scales), 4 * steps};
    args_.float8->quantize(ctx, quantize);
    return out;
  }

  Float8Array ByColumns(Matrix rows, const Schedule& schedule) const {
    if (rows.data != args_.x) return QuantizeColumns(ctx, schedule, rows, args_.type, nullptr);
    rows.data = args_.float8->x.codes;
    return QuantizeColumns(ctx, schedule, rows, FloatType::kE4M3, args_.float8->x.scales);
  }

  const MlpArgs& args_;
  const void* out_grad_;
};

}  // namespace pmd
