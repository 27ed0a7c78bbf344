// The GPU's three ways to run a ragged product. cuda.cu chooses between them.
#pragma once

#include "kernels/experts/product.h"

namespace pmd {

// Any GPU, type, width and alignment.
constexpr int kGeneralTileRows = 64;
void MultiplyGeneral(const CudaContext& ctx, const Product& product, const Schedule& schedule);

// The rest use tensor cores. They need half precision, and rows that are multiples of 16 bytes and
// start at such addresses.

// sm_80 and later.
constexpr int kAmpereTileRows = 128;
bool HasAmpereKernels();
void MultiplyOnAmpere(const CudaContext& ctx, const Product& product, const Schedule& schedule);

// sm_90a alone. A schedule with the smaller tiles selects the form for decoding, in which experts
// have few rows; it serves only Form::kRows.
constexpr int kHopperTileRows = 128, kDecodeTileRows = 64;
constexpr int kColumnsPerDot = 128;
void MultiplyOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule);
// `product.out` is optional.
void ActivateOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                      const ActivationStep& step);
void DifferentiateOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                           const GradientStep& step);

template <typename Body>
void VisitHalf(FloatType type, Body&& body) {
  if (type == FloatType::kFloat16) return body(Float16{});
  body(BFloat16{});
}

}  // namespace pmd
