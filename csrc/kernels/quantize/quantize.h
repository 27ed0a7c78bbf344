// Rows to float8 and back. A block is 128 columns of one row, which share a float32 scale.
#pragma once

#include "kernels/common/module.h"
#include "kernels/gather/gather.h"
#include "kernels/scatter/scatter.h"

namespace pmd {

// Rows that lie `stride` bytes apart. With map.peer.bases, `data` is an offset into each array.
struct StridedRows {
  char* data = nullptr;
  int64_t stride = 0;
};

// A scatter that quantises: it reads each token once, and writes it as e4m3 to each of its rows.
// Padding rows are zeroed in every plane, by the same launch.
struct QuantizeArgs {
  RowMap map;  // without map.rows, top_k is 1 and token t has row t
  Floats x;    // [num_tokens, hidden]
  int64_t hidden = 0;
  bool power_of_two = false;
  StridedRows rows;    // `hidden` bytes each
  StridedRows scales;  // ceil(hidden / 128) floats each, aligned to 4 bytes
  Plane sides[2];      // short arrays that move along unchanged; unused if empty
};

void Quantize(const CpuContext& ctx, const QuantizeArgs& args);
void Quantize(const CudaContext& ctx, const QuantizeArgs& args);

// out = rows * scales. The product is float32, or float64 for a float64 result.
struct DequantizeArgs {
  Floats rows;  // float8 [num_rows, hidden]
  Scales scales;
  int64_t num_rows = 0;
  int64_t hidden = 0;
  Floats out;
};

void Dequantize(const CpuContext& ctx, const DequantizeArgs& args);
void Dequantize(const CudaContext& ctx, const DequantizeArgs& args);

// Calls body(from, to) with a value of the rows' type and one of the result's.
template <typename Body>
void VisitTypes(const DequantizeArgs& args, Body body) {
  VisitFloat(args.out.type, [&](auto to) {
    if (args.rows.type == FloatType::kE5M2) return body(E5M2{}, to);
    body(E4M3{}, to);
  });
}

struct QuantizeModule {
  ModuleKernel<QuantizeArgs> quantize;
  ModuleKernel<DequantizeArgs> dequantize;
};
PMD_DECLARE_MODULE(quantize, QuantizeModule);

}  // namespace pmd
