// What the Hopper kernel does with a tile's sums.
//
// A warp rounds its 16 rows, 128 columns at a time, into a small buffer in shared memory. It reads
// them back 16 bytes to a lane, so that its accesses to global memory are whole cache lines.
#pragma once

#include "kernels/experts/hopper_ptx.cuh"
#include "kernels/gather/pack.cuh"

namespace pmd {

constexpr int kSlabRows = 16, kSlabColumns = kColumnsPerDot,
              kSlabBytes = kSlabRows * kSlabColumns * 2;

// A warp's buffer, and where its contents lie in the result.
struct Slab {
  uint32_t address;
  int64_t row;
  int height;  // of its rows, those that exist; it may be negative
  int column, width;

  __device__ uint32_t AddressOf(int i, int piece) const {
    return address + i * kSlabColumns * 2 + ((piece ^ (i & 7)) << 4);
  }

  template <typename T>
  __device__ __forceinline__ void Fill(const float* sums) const {
    const int lane = threadIdx.x % kWarpSize;
    __syncwarp();  // every lane has read what was here
#pragma unroll
    for (int j = 0; j < kSlabColumns / 16; ++j, sums += 8) {
      const uint32_t pairs[] = {NarrowPair<T>(sums[0], sums[1]), NarrowPair<T>(sums[2], sums[3]),
                                NarrowPair<T>(sums[4], sums[5]), NarrowPair<T>(sums[6], sums[7])};
      StoreMatrices(AddressOf(lane % 16, 2 * j + lane / 16), pairs);
    }
    __syncwarp();
  }

  template <typename T>
  __device__ __forceinline__ Pack<T, 8> Read(int i, int piece) const {
    const uint4 words = LoadShared16(AddressOf(i, piece));
    return {{words.x, words.y, words.z, words.w}};
  }
};

// Calls `body` with one of the two activations that are gated, or not, as a constant.
template <bool kGated, typename Body>
__device__ __forceinline__ void VisitActivationPair(Activation kind, Body body) {
  constexpr Activation kFirst = kGated ? Activation::kSwiGlu : Activation::kGelu;
  constexpr Activation kSecond = kGated ? Activation::kClampedSwiGlu : Activation::kRelu;
  if (kind == kFirst) return body(ActivationConstant<kFirst>{});
  body(ActivationConstant<kSecond>{});
}

// Each epilogue has `Finish`, which rounds a slab's sums and writes its results, and `Prefetch`,
// which runs shortly before. With kPairs, a slab is 64 gate columns and then their 64 up columns.

struct StoreSums {
  static constexpr bool kPairs = false;

  __device__ void Prefetch(const Slab&) const {}

  template <typename T>
  __device__ __forceinline__ void Finish(const Product& product, const Schedule&, const Slab& slab,
                                         const float* sums) const {
    slab.Fill<T>(sums);
    const int top = threadIdx.x / 16 % 2, piece = threadIdx.x % 16;
    const int height = piece * 8 < slab.width ? slab.height : 0;
    const int64_t at = (slab.row + top) * product.out_width + slab.column + piece * 8;
    Pack<T, 8> packs[kSlabRows / 2];
#pragma unroll
    for (int i = 0; i < kSlabRows; i += 2) packs[i / 2] = slab.Read<T>(top + i, piece);
#pragma unroll
    for (int i = 0; i < kSlabRows; i += 2) {
      if (top + i < height) packs[i / 2].Store(product.out, at + i * product.out_width);
    }
  }
};

template <bool kGated>
struct ActivateSums {
  static constexpr bool kPairs = kGated;
  ActivationStep step;

  __device__ void Prefetch(const Slab&) const {}

  template <typename T>
  __device__ __forceinline__ void Finish(const Product& product, const Schedule&, const Slab& slab,
                                         const float* sums) const {
    slab.Fill<T>(sums);
    constexpr int kLanes = kGated ? 8 : 16, kStep = kWarpSize / kLanes;  // lanes share a row
    const int top = threadIdx.x / kLanes % kStep, piece = threadIdx.x % kLanes;
    const int height = piece * 8 < slab.width ? slab.height : 0, column = slab.column + piece * 8;
    VisitActivationPair<kGated>(step.kind, [&](auto kind) {
#pragma unroll 2
      for (int i = top; i < height && i < kSlabRows; i += kStep) {
        const Pack<T, 8> gate = slab.Read<T>(i, piece);
        const Pack<T, 8> up = kGated ? slab.Read<T>(i, piece + kLanes) : gate;
        const int64_t at = (slab.row + i) * product.out_width + column;
        if (product.out) gate.Store(product.out, at);
        if (product.out && kGated) up.Store(product.out, at + step.inner);
        float gates[8], ups[8];
        gate.WidenTo(gates);
        up.WidenTo(ups);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          gates[j] = Activate<decltype(kind)::value, T>(gates[j], ups[j]).value;
        }
        Pack<T, 8>::Narrowed(gates).Store(step.out, (slab.row + i) * step.inner + column);
      }
    });
  }
};

template <bool kGated>
struct DifferentiateSums {
  static constexpr bool kPairs = false;
  GradientStep step;

  __device__ int64_t stride() const { return step.inner * (kGated ? 2 : 1); }

  // A slab's row is two cache lines of the pre-activation's gate, and two of its up.
  __device__ void Prefetch(const Slab& slab) const {
    const int i = threadIdx.x / 2 % kSlabRows, column = threadIdx.x % 2 * 64;
    if (i >= slab.height || column >= slab.width) return;
    const uint16_t* gate = static_cast<const uint16_t*>(step.pre_activation) +
                           (slab.row + i) * stride() + slab.column + column;
    PrefetchToL2(gate);
    if (kGated) PrefetchToL2(gate + step.inner);
  }

  template <typename T>
  __device__ __forceinline__ void Finish(const Product&, const Schedule& schedule, const Slab& slab,
                                         const float* sums) const {
    const int top = threadIdx.x / 16 % 2, piece = threadIdx.x % 16;
    const int height = piece * 8 < slab.width ? Min(slab.height, kSlabRows) : 0;
    const int column = slab.column + piece * 8;
    struct Saved {
      Pack<T, 8> gate, up;
      float weight;
    };
    const auto load = [&](int i) {
      Saved saved{{}, {}, 1.0f};
      if (i >= height) return saved;
      const int64_t at = (slab.row + i) * stride() + column;
      saved.gate = Pack<T, 8>::Load(step.pre_activation, at);
      if (kGated) saved.up = Pack<T, 8>::Load(step.pre_activation, at + step.inner);
      if (step.row_weights)
        saved.weight = static_cast<const float*>(step.row_weights)[slab.row + i];
      return saved;
    };
    // Two rows are loaded ahead, which hides the latency of L2.
    Saved next = load(top), after = load(top + 2);
    slab.Fill<T>(sums);
    VisitActivationPair<kGated>(step.kind, [&](auto kind) {
#pragma unroll 2
      for (int i = top; i - top < Min(slab.height, kSlabRows); i += 2) {
        const Saved saved = next;
        next = after;
        after = load(i + 4);
        float grads[8], gates[8], ups[8], dot = 0;
        slab.Read<T>(i, piece).WidenTo(grads);
        saved.gate.WidenTo(gates);
        saved.up.WidenTo(ups);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const auto found = Activate<decltype(kind)::value, T>(gates[j], ups[j]);
          dot += grads[j] * found.value;
          gates[j] = saved.weight * grads[j] * found.by_gate;
          ups[j] = saved.weight * grads[j] * found.by_up;
          grads[j] = saved.weight * found.value;
        }
        const int64_t row = slab.row + i;
        if (i < height) {
          const int64_t at = row * stride() + column;
          Pack<T, 8>::Narrowed(gates).Store(step.pre_activation_grad, at);
          if (kGated) Pack<T, 8>::Narrowed(ups).Store(step.pre_activation_grad, at + step.inner);
          if (step.weighted) {
            Pack<T, 8>::Narrowed(grads).Store(step.weighted, row * step.inner + column);
          }
        }
        if (i >= height) dot = 0;  // outside the result, the sums may be anything
#pragma unroll
        for (int other = 8; other > 0; other /= 2) dot += __shfl_xor_sync(kAllLanes, dot, other);
        if (step.dots && piece == 0 && i < height) {
          static_cast<float*>(step.dots)[slab.column / kSlabColumns * schedule.num_rows + row] =
              dot;
        }
      }
    });
  }
};

}  // namespace pmd
