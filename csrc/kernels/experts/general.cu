// A ragged product without tensor cores, for any GPU, type, width and alignment.
#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/experts/cuda_products.h"

namespace pmd {
namespace {

// A block of 16 x 16 threads computes a square tile, 4 x 4 sums to a thread.
constexpr int kSide = kGeneralTileRows, kDepth = 16, kThreads = 256;

// Fills to[k][i] with one step of an operand, and with zeros past its edges.
template <typename T, bool kSumsRows>
__device__ void LoadStep(const Matrix& matrix, int64_t row, int column, int length, int first,
                         int depth, SumOf<T> (&to)[kDepth][kSide + 1]) {
  for (int at = threadIdx.x; at < kDepth * kSide; at += kThreads) {
    // Neighbouring threads read neighbouring addresses.
    const int k = kSumsRows ? at / kSide : at % kDepth, i = kSumsRows ? at % kSide : at / kDepth;
    const bool is_inside = i < length && k < depth - first;
    const T* values = is_inside ? matrix.Row<T>(row + (kSumsRows ? first + k : i)) : nullptr;
    to[k][i] = values ? Widen(values[column + (kSumsRows ? i : first + k)]) : 0;
  }
}

template <typename T, Form kForm>
__global__ void __launch_bounds__(kThreads)
    GeneralKernel(Product product, Schedule schedule, Tiling tiling) {
  using Sum = SumOf<T>;
  __shared__ Sum a[kDepth][kSide + 1], b[kDepth][kSide + 1];
  WaitForPriorKernel();
  const int count = tiling.Count(kForm, schedule);
  if (blockIdx.x >= count) return;
  const Tile tile = tiling.At<kForm>(product, schedule, blockIdx.x, count);
  const int down = threadIdx.x / 16, across = threadIdx.x % 16;

  Sum sums[4][4] = {};
  for (int step = 0; step < CeilDiv(tile.depth, kDepth); ++step) {
    LoadStep<T, SumsRowsOfA(kForm)>(product.a, tile.a_row, tile.a_column, tile.height,
                                    step * kDepth, tile.depth, a);
    LoadStep<T, SumsRowsOfB(kForm)>(product.b, tile.b_row, tile.b_column, tile.width, step * kDepth,
                                    tile.depth, b);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] += a[k][down + i / 4 * 16] * b[k][across + i % 4 * 16];
      }
    }
    __syncthreads();
  }

  const T* bias = static_cast<const T*>(product.bias);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = down + i / 4 * 16, column = across + i % 4 * 16;
    if (row >= tile.height || column >= tile.width) continue;
    Sum sum = sums[i / 4][i % 4];
    if (bias) sum += Widen(bias[tile.expert * product.out_width + tile.out_column + column]);
    static_cast<T*>(
        product.out)[(tile.out_row + row) * product.out_width + tile.out_column + column] =
        Narrow<T>(sum);
  }
}

}  // namespace

void MultiplyGeneral(const CudaContext& ctx, const Product& product, const Schedule& schedule) {
  const Tiling tiling(product, kSide, kSide, product.out_width);
  const Grid grid{tiling.MostTiles(product.form, schedule), kThreads};
  VisitFloat(product.type, [&](auto value) {
    VisitForm(product.form, [&](auto form) {
      Launch(ctx, GeneralKernel<decltype(value), decltype(form)::value>, grid, product, schedule,
             tiling);
    });
  });
}

}  // namespace pmd
