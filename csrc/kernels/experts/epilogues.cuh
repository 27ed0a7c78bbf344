// What the tensor-core kernels do with a tile's sums.
//
// The sums are rounded into slabs of 16 rows by 128 columns in shared memory. An epilogue reads a
// slab back 16 bytes to a lane, so that its accesses to global memory are whole cache lines.
//
// An epilogue has `kChunks` to a slab. `Write` does one, and takes what `Load` read for it earlier.
// With kPairs, a slab is 64 gate columns and then their 64 up columns.
#pragma once

#include "kernels/common/panels.cuh"
#include "kernels/experts/cuda_products.h"
#include "kernels/gather/pack.cuh"

namespace pmd {

constexpr int kSlabRows = 16, kSlabColumns = kColumnsPerDot,
              kSlabBytes = kSlabRows * kSlabColumns * 2;

// A warp's buffer, which is two short panels, and where its contents lie in the result.
struct Slab {
  uint32_t address;
  int64_t row;
  int height;  // of its rows, those that exist; it may be negative
  int column, width;

  __device__ uint32_t AddressOf(int i, unsigned piece) const {
    return address + piece / 8 * (kSlabBytes / 2) + PieceOffset(i, piece % 8);
  }

  template <typename T>
  __device__ __forceinline__ Pack<T, 8> Read(int i, int piece) const {
    const uint4 words = LoadShared16(AddressOf(i, piece));
    return {{words.x, words.y, words.z, words.w}};
  }
};

// Where panel j of B starts, along the result's columns.
template <typename Epilogue>
__device__ __forceinline__ int PanelColumn(const Product& product, const Tile& tile, int j) {
  if (!Epilogue::kPairs) return tile.out_column + j * kPanelSide;
  return tile.out_column + j / 2 * kPanelSide + j % 2 * static_cast<int>(product.out_width / 2);
}

// Tiles of `rows` by `columns` sums.
template <typename Epilogue>
Tiling TilingFor(const Product& product, int rows, int columns) {
  constexpr int kShare = Epilogue::kPairs ? 2 : 1;
  return {product, rows, columns / kShare, product.out_width / kShare};
}

// Adds the bias to 16 x 8 sums, which start `column` columns into the panels of B.
template <typename T, typename Epilogue>
__device__ __forceinline__ void AddBias(const Product& product, const Tile& tile, int column,
                                        float* sums) {
  column = PanelColumn<Epilogue>(product, tile, column / kPanelSide) + column % kPanelSide +
           threadIdx.x % 4 * 2;
  if (column >= product.out_width) return;
  float bias[2];
  Pack<T, 2>::Load(product.bias, tile.expert * product.out_width + column).WidenTo(bias);
  sums[0] += bias[0], sums[1] += bias[1], sums[2] += bias[0], sums[3] += bias[1];
}

// Calls `body` with one of the two activations that are gated, or not, as a constant.
template <bool kGated, typename Body>
__device__ __forceinline__ void VisitActivationPair(Activation kind, Body body) {
  constexpr Activation kFirst = kGated ? Activation::kSwiGlu : Activation::kGelu;
  constexpr Activation kSecond = kGated ? Activation::kClampedSwiGlu : Activation::kRelu;
  if (kind == kFirst) return body(ActivationConstant<kFirst>{});
  body(ActivationConstant<kSecond>{});
}

struct ReadsNothing {
  struct Loaded {};
  __device__ Loaded Load(const Slab&, int) const { return {}; }
};

struct StoreSums : ReadsNothing {
  static constexpr bool kPairs = false;
  static constexpr int kChunks = 4, kRows = kSlabRows / kChunks;

  template <typename T>
  __device__ __forceinline__ void Write(const Product& product, const Schedule&, const Slab& slab,
                                        int chunk, Loaded) const {
    const int top = chunk * kRows + threadIdx.x / 16 % 2, piece = threadIdx.x % 16;
    const int height = piece * 8 < slab.width ? slab.height : 0;
    const int64_t at = (slab.row + top) * product.out_width + slab.column + piece * 8;
    Pack<T, 8> packs[kRows / 2];
#pragma unroll
    for (int i = 0; i < kRows; i += 2) packs[i / 2] = slab.Read<T>(top + i, piece);
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      if (top + i < height) packs[i / 2].Store(product.out, at + i * product.out_width);
    }
  }
};

template <bool kGated>
struct ActivateSums : ReadsNothing {
  static constexpr bool kPairs = kGated;
  static constexpr int kLanes = kGated ? 8 : 16;  // that share a row
  static constexpr int kRows = kWarpSize / kLanes, kChunks = kSlabRows / kRows;
  ActivationStep step;

  template <typename T>
  __device__ __forceinline__ void Write(const Product& product, const Schedule&, const Slab& slab,
                                        int chunk, Loaded) const {
    const int i = chunk * kRows + threadIdx.x / kLanes % kRows, piece = threadIdx.x % kLanes;
    if (i >= slab.height || piece * 8 >= slab.width) return;
    const int column = slab.column + piece * 8;
    const Pack<T, 8> gate = slab.Read<T>(i, piece);
    const Pack<T, 8> up = kGated ? slab.Read<T>(i, piece + kLanes) : gate;
    const int64_t at = (slab.row + i) * product.out_width + column;
    if (product.out) gate.Store(product.out, at);
    if (product.out && kGated) up.Store(product.out, at + step.inner);
    float gates[8], ups[8];
    gate.WidenTo(gates);
    up.WidenTo(ups);
    VisitActivationPair<kGated>(step.kind, [&](auto kind) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        gates[j] = Activate<decltype(kind)::value, T>(gates[j], ups[j]).value;
      }
    });
    Pack<T, 8>::Narrowed(gates).Store(step.out, (slab.row + i) * step.inner + column);
  }
};

// A chunk is two rows, of 16 lanes each.
template <bool kGated>
struct DifferentiateSums {
  static constexpr bool kPairs = false;
  static constexpr int kChunks = kSlabRows / 2;
  GradientStep step;

  struct Loaded {
    uint4 gate, up;
    float weight;
  };

  // Rows and widths fit 32 bits, which spares most of the arithmetic on addresses.
  __device__ uint32_t inner() const { return step.inner; }
  __device__ uint64_t At(const Slab& slab, int i, int column, bool is_wide) const {
    const uint32_t row = slab.row + i, width = inner() * (kGated && is_wide ? 2 : 1);
    return uint64_t{row} * width + static_cast<uint32_t>(slab.column + column);
  }

  __device__ __forceinline__ Loaded Load(const Slab& slab, int chunk) const {
    const int i = 2 * chunk + threadIdx.x / 16 % 2, column = threadIdx.x % 16 * 8;
    Loaded loaded{{}, {}, 1.0f};
    if (i >= slab.height || column >= slab.width) return loaded;
    const auto* gate =
        static_cast<const uint16_t*>(step.pre_activation) + At(slab, i, column, true);
    loaded.gate = *reinterpret_cast<const uint4*>(gate);
    if (kGated) loaded.up = *reinterpret_cast<const uint4*>(gate + inner());
    if (step.row_weights) loaded.weight = static_cast<const float*>(step.row_weights)[slab.row + i];
    return loaded;
  }

  template <typename T>
  __device__ __forceinline__ void Write(const Product&, const Schedule& schedule, const Slab& slab,
                                        int chunk, const Loaded& loaded) const {
    if (2 * chunk >= slab.height) return;
    const int i = 2 * chunk + threadIdx.x / 16 % 2, piece = threadIdx.x % 16;
    const bool exists = i < slab.height && piece * 8 < slab.width;
    float grads[8], gates[8], ups[8], dot = 0;
    slab.Read<T>(i, piece).WidenTo(grads);
    BitCast<Pack<T, 8>>(loaded.gate).WidenTo(gates);
    BitCast<Pack<T, 8>>(loaded.up).WidenTo(ups);
    VisitActivationPair<kGated>(step.kind, [&](auto kind) {
      Activated<float> found[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        found[j] = Activate<decltype(kind)::value, T>(gates[j], ups[j]);
        dot += grads[j] * found[j].value;
      }
      dot = exists ? dot : 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {  // the shuffles run beside the products
        if (j % 2 == 0) dot += __shfl_xor_sync(kAllLanes, dot, 8 >> j / 2);
        gates[j] = loaded.weight * grads[j] * found[j].by_gate;
        ups[j] = loaded.weight * grads[j] * found[j].by_up;
        grads[j] = loaded.weight * found[j].value;
      }
    });
    if (!exists) return;
    const uint64_t at = At(slab, i, piece * 8, true);
    Pack<T, 8>::Narrowed(gates).Store(step.pre_activation_grad, at);
    if (kGated) Pack<T, 8>::Narrowed(ups).Store(step.pre_activation_grad, at + inner());
    if (step.weighted) {
      Pack<T, 8>::Narrowed(grads).Store(step.weighted, At(slab, i, piece * 8, false));
    }
    if (step.dots && piece == 0) {
      const uint32_t part = static_cast<uint32_t>(slab.column) / kSlabColumns;
      const uint32_t num_rows = schedule.num_rows;
      static_cast<float*>(step.dots)[uint64_t{part} * num_rows + slab.row + i] = dot;
    }
  }
};

}  // namespace pmd
