// How the router's tensor-core kernels write their sums, which lie as mma.sync and wgmma leave
// them.
#pragma once

#include <cfloat>

#include "kernels/common/mma.cuh"
#include "kernels/router/product.cuh"

namespace pmd::router {

__device__ __forceinline__ bool IsFinite(float value) { return fabsf(value) <= FLT_MAX; }

// The float32 result of an exact product, [parts, rows, columns].
//
// The leading term's products are kept apart from the others'. An infinity in x makes NaNs of
// those, where a term is 0 or has the other sign.
struct ExactResult {
  float* data;
  int64_t rows;
  int columns;
  Floats bias;  // only for a product of one part

  // A warp writes 16 x 8 sums, which start at `top` and `left` in the block's tile.
  __device__ __forceinline__ void Store(const BlockWork& work, int top, int left,
                                        const float* leading, const float* trailing) const {
    const int lane = threadIdx.x % kWarpSize, column = work.column + left + lane % 4 * 2;
    if (column >= columns) return;
    const bool has_second = column + 1 < columns;
    const float biases[2] = {bias ? bias.Load<float>(column) : 0.0f,
                             bias && has_second ? bias.Load<float>(column + 1) : 0.0f};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int64_t row = work.row + top + i * 4 + lane / 4;
      if (row >= rows) continue;
      const auto result = [&](int j) {
        const float lead = leading[i + j];
        return (IsFinite(lead) ? lead + trailing[i + j] : lead) + biases[j];
      };
      float* target = data + (work.part * rows + row) * columns + column;
      if (columns % 2 == 0) {
        *reinterpret_cast<float2*>(target) = {result(0), result(1)};
      } else {
        target[0] = result(0);
        if (has_second) target[1] = result(1);
      }
    }
  }
};

// Calls launch(result), and then adds the parts if there are several.
template <typename Launcher>
void WithExactResult(const CudaContext& ctx, const Product& product, int64_t parts,
                     Launcher launch) {
  const bool is_direct = parts == 1 && product.out.type == FloatType::kFloat32;
  float* out = is_direct ? static_cast<float*>(product.out.data)
                         : ctx.Scratch<float>(parts * product.rows * product.columns);
  launch(ExactResult{out, product.rows, static_cast<int>(product.columns),
                     is_direct ? product.bias : Floats{}});
  if (!is_direct) AddParts(ctx, product, out, parts);
}

// The gradient of x. `columns` is a multiple of 8.
struct RoundedResult {
  BFloat16* data;
  int64_t rows, columns;

  explicit RoundedResult(const Product& product)
      : data(static_cast<BFloat16*>(product.out.data)),
        rows(product.rows),
        columns(product.columns) {}

  // A warp writes two blocks of 16 x 8 sums, side by side. Neighbouring lanes swap pairs, so that
  // each holds four columns and a row's stores fill a sector.
  __device__ __forceinline__ void Store(const BlockWork& work, int top, int left,
                                        const float* first, const float* second) const {
    const int lane = threadIdx.x % kWarpSize;
    const bool is_odd = lane % 2;
    const int64_t column = work.column + left + is_odd * 8 + lane % 4 / 2 * 4;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int64_t row = work.row + top + i * 4 + lane / 4;
      const uint32_t near = NarrowPair<BFloat16>(first[i], first[i + 1]);
      const uint32_t far = NarrowPair<BFloat16>(second[i], second[i + 1]);
      const uint32_t other = __shfl_xor_sync(kAllLanes, is_odd ? near : far, 1);
      if (row < rows && column < columns) {
        *reinterpret_cast<uint2*>(data + row * columns + column) =
            is_odd ? uint2{other, far} : uint2{near, other};
      }
    }
  }
};

}  // namespace pmd::router
