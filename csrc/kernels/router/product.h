// The logits and their gradients, each as one matrix product.
#pragma once

#include "kernels/router/router.h"

namespace pmd::router {

// One side of a product. Its outer axis is the result's, and its inner axis is summed over.
struct Operand {
  Floats values;  // if absent, all are 1
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;
};

// out[m, n] = bias[n] + the sum over k of a[m, k] * b[n, k]
struct Product {
  int64_t rows, columns, depth;
  Operand a, b;
  Floats out;
  Floats bias;  // optional
};

inline Product LogitsProduct(const LogitsArgs& args) {
  const Operand x{args.x, args.hidden, 1}, weight{args.weight, 1, args.num_experts};
  return {args.num_tokens, args.num_experts, args.hidden, x, weight, args.logits, args.bias};
}

inline Product XGradProduct(const LogitsGradArgs& args) {
  const Operand grad{args.logits, args.num_experts, 1}, weight{args.weight, args.num_experts, 1};
  return {args.num_tokens, args.hidden, args.num_experts, grad, weight, args.x_grad};
}

inline Product WeightGradProduct(const LogitsGradArgs& args) {
  const Operand x{args.x, 1, args.hidden}, grad{args.logits, 1, args.num_experts};
  return {args.hidden, args.num_experts, args.num_tokens, x, grad, args.weight_grad};
}

inline Product BiasGradProduct(const LogitsGradArgs& args) {
  const Operand ones{{nullptr, args.logits.type}}, grad{args.logits, 1, args.num_experts};
  return {1, args.num_experts, args.num_tokens, ones, grad, args.bias_grad};
}

}  // namespace pmd::router
