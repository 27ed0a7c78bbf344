// The GPU's three ways to run a ragged product. cuda.cu chooses between them.
#pragma once

#include "kernels/experts/product.h"

namespace pmd {

// Any GPU, type, width and alignment.
constexpr int kGeneralTileRows = 64;
void MultiplyGeneral(const CudaContext& ctx, const Product& product, const Schedule& schedule);

// The rest use tensor cores. They need half precision, and rows that are multiples of 16 bytes and
// start at such addresses. They can run a step on their result: the activation after a product of
// Form::kRows, whose `out` is then optional, or its gradient after one of Form::kRowsTransposed.
constexpr int kColumnsPerDot = 128;

// sm_80 and later.
constexpr int kAmpereTileRows = 128;
bool HasAmpereKernels();
void MultiplyOnAmpere(const CudaContext&, const Product&, const Schedule&);
void MultiplyOnAmpere(const CudaContext&, const Product&, const Schedule&, const ActivationStep&);
void MultiplyOnAmpere(const CudaContext&, const Product&, const Schedule&, const GradientStep&);

// sm_90a alone. A schedule with the smaller tiles selects the form for decoding, in which experts
// have few rows; it serves only Form::kRows.
constexpr int kHopperTileRows = 128, kDecodeTileRows = 64;
void MultiplyOnHopper(const CudaContext&, const Product&, const Schedule&);
void MultiplyOnHopper(const CudaContext&, const Product&, const Schedule&, const ActivationStep&);
void MultiplyOnHopper(const CudaContext&, const Product&, const Schedule&, const GradientStep&);

template <typename Body>
void VisitHalf(FloatType type, Body&& body) {
  if (type == FloatType::kFloat16) return body(Float16{});
  body(BFloat16{});
}

}  // namespace pmd
