// The router's products on tensor cores, in one form for sm_80 and later and one for Hopper.
#pragma once

#include "kernels/router/product.h"

namespace pmd::router {

constexpr int kChunk = 8;  // bfloat16 values in one copy of 16 bytes
constexpr int kExactTerms = 3;
// The gradient of x is rounded to 8 bits. Two terms of each operand, without the product of the two
// second terms, give 16.
constexpr int kXGradTerms = 2;

// A matrix as a sum of bfloat16 matrices, [count, rows, width]. The width is a multiple of kChunk.
struct Terms {
  const BFloat16* data;
  int64_t rows, width;
  int count;
};

// Each of these writes its product's result. A weight has one term if it is bfloat16.
struct TermProducts {
  using Function = void (*)(const CudaContext&, const Product&, const Terms& a, const Terms& b);
  Function logits, weight_grad, x_grad;
};

TermProducts AmpereProducts();
TermProducts HopperProducts();

}  // namespace pmd::router
