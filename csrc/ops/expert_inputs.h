// Checks the inputs of the experts' operators.
#pragma once

#include "kernels/experts/experts.h"
#include "ops/gather_inputs.h"

namespace pmd {

// Returns [E, C, O].
Shape RequireMatrices(const Device& device, const Tensor& matrices, const char* name,
                      const char* form, const Shape& expected, DataType dtype);

// Null if the bias is absent.
const void* BiasOf(const Device& device, const Tensor& bias, const char* name, const char* form,
                   const Shape& expected, DataType dtype);

ExpertRows ExpertRowsOf(const Device& device, const Tensor& offsets, int64_t num_experts,
                        int64_t num_rows);

struct Float8Pair {
  const Tensor &codes, &scale;
};

// What float8 products read in place of x, gate_up and down.
struct Float8Tensors {
  Float8Pair x, gate_up, down;
  Float8Operands operands{};  // MlpOf fills these in
};

// Matrices [E, O, C], as pmd_quantize_weights gives them. `expected` and the result are [E, C, O].
Shape RequireFloat8Matrices(const Device& device, Float8Pair matrices, const std::string& name,
                            const char* form, const Shape& expected, Float8Array& found);

// The matrices and biases of the experts' two layers. With `float8`, x and the matrices are there
// only to get their gradients, and the matrices may be absent.
struct MlpTensors {
  const Tensor &gate_up, &down, &gate_up_bias, &down_bias;
  Float8Tensors* float8 = nullptr;
};

// All but the rows, the slots and the results.
MlpArgs MlpOf(const Device& device, const Tensor& x, const MlpTensors& mlp,
              const std::string& activation);

// An operator's attribute `wanted` has a bit for each result of its gradient operator, and says
// which to compute. With 0 the forward pass saves nothing; if a backward pass comes all the same,
// it computes everything.
class Wanted {
 public:
  Wanted(const Device& device, int64_t bits) : device_(device), bits_(bits ? bits : -1) {}

  // The next result: room for the gradient of `input`, or an empty stand-in.
  void* Next(const Tensor& input);
  Tensors results;

 private:
  const Device& device_;
  int64_t bits_;
};

}  // namespace pmd
