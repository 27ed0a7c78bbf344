// A ragged product on the tensor cores of sm_80 and later: mma.sync, fed by cp.async.
//
// A block computes 128 x 128 sums, and each of its four warps 64 x 64. A stage holds two panels of
// each operand. Three stages fit the 99 KiB that a block gets on sm_86 and sm_89.
#pragma once

#include "kernels/experts/epilogues.cuh"
#include "kernels/experts/thread_rows.cuh"

namespace pmd::ampere {

constexpr int kSide = kAmpereTileRows, kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kStages = 3, kStageBytes = 4 * kPanelBytes;

// Copies one operand's two panels, for one step of the sum after another.
template <bool kSumsRows>
struct Loader {
  using Rows = ThreadRows<kSumsRows ? kPanelSide : kSide, kThreads>;
  const Matrix& matrix;
  uint32_t row;
  int columns[2], depth;
  Rows rows;  // of the next step

  // The columns are where the panels start, if the sum runs down the rows.
  __device__ Loader(const Matrix& matrix, uint32_t row, int first_column, int second_column,
                    int length, int depth)
      : matrix(matrix),
        row(row),
        columns{first_column, second_column},
        depth(depth),
        rows(matrix.picks, row, kSumsRows ? depth : length) {}

  __device__ __forceinline__ void Copy(int k, uint32_t to) {
    if constexpr (kSumsRows) {
      rows.Copy(matrix, columns[0], to);
      rows.Copy(matrix, columns[1], to + kPanelBytes);
      rows = Rows(matrix.picks, row + k + kPanelSide, depth - k - kPanelSide);
    } else {
      rows.Copy(matrix, k, to);
    }
  }
};

// 16 terms of the sum, from `k` on, for a panel's 64 rows or columns of the result.
template <bool kSumsRows>
__device__ __forceinline__ void LoadFragments(uint32_t panel, int k, Fragment (&to)[4]) {
  const int line = threadIdx.x % 8;
  k += threadIdx.x / 16 % 2 * 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = i * 16 + threadIdx.x / 8 % 2 * 8;
    to[i] = LoadMatrices<kSumsRows>(
        panel + (kSumsRows ? PieceOffset(k + line, at / 8) : PieceOffset(at + line, k / 8)));
  }
}

template <typename T, Form kForm, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 2)
    Kernel(Product product, Schedule schedule, Tiling tiling, Epilogue epilogue) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char stages[];
  WaitForPriorKernel();
  const int count = tiling.Count(kForm, schedule);
  if (blockIdx.x >= count) return;
  const Tile tile = tiling.At<kForm>(product, schedule, blockIdx.x, count);
  Loader<SumsRowsOfA(kForm)> a(product.a, tile.a_row, tile.a_column, tile.a_column + kPanelSide,
                               tile.height, tile.depth);
  Loader<SumsRowsOfB(kForm)> b(product.b, tile.b_row, PanelColumn<Epilogue>(product, tile, 0),
                               PanelColumn<Epilogue>(product, tile, 1), tile.width, tile.depth);
  const int steps = CeilDiv(tile.depth, kPanelSide);
  const auto stage_of = [&](int step) {
    return SharedAddress(stages) + step % kStages * kStageBytes;
  };
  // Every step commits a group, even an empty one, so that the waits below count alike.
  const auto start_copy = [&](int step) {
    if (step < steps) {
      a.Copy(step * kPanelSide, stage_of(step));
      b.Copy(step * kPanelSide, stage_of(step) + 2 * kPanelBytes);
    }
    CommitCopies();
  };
  const auto slab_at = [&](int top) {
    return Slab{SharedAddress(stages) + top / kSlabRows * kSlabBytes, tile.out_row + top,
                tile.height - top, tile.out_column, tile.width};
  };

  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int top = warp / 2 * kPanelSide, left = warp % 2 * kPanelSide;
  float sums[4][8][4] = {};
  for (int step = 0; step < kStages - 1; ++step) start_copy(step);
  for (int step = 0; step < steps; ++step) {
    AwaitCopies<kStages - 2>();
    __syncthreads();  // this step has arrived, and every warp has finished with the one before
    Fragment down[2][4], across[2][4];  // one set loads while the other is multiplied
    const auto load = [&](int part) {
      LoadFragments<SumsRowsOfA(kForm)>(stage_of(step) + warp / 2 * kPanelBytes, 16 * part,
                                        down[part % 2]);
      LoadFragments<SumsRowsOfB(kForm)>(stage_of(step) + (2 + warp % 2) * kPanelBytes, 16 * part,
                                        across[part % 2]);
    };
    load(0);
    start_copy(step + kStages - 1);
    if (top >= tile.height) continue;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if (part < 3) load(part + 1);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int m = i / 8, n = i % 8;
        MultiplyAdd<T>(sums[m][n], down[part % 2][m], across[part % 2][n / 2], n % 2);
      }
    }
  }

  __syncthreads();  // the stages become slabs
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    float* const own = sums[i / 8][i % 8];
    const int column = left + i % 8 * 8;
    if (kForm == Form::kRows && product.bias) AddBias<T, Epilogue>(product, tile, column, own);
    const Slab slab = slab_at(top + i / 8 * kSlabRows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      StoreShared4(slab.AddressOf(half * 8 + lane / 4, column / 8) + lane % 4 * 4,
                   NarrowPair<T>(own[2 * half], own[2 * half + 1]));
    }
  }
  __syncthreads();

  // All of a warp's loads are on their way before it uses one.
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = warp * kAtOnce; first < kSide / kSlabRows * Epilogue::kChunks;
       first += kWarps * kAtOnce) {
    const Slab slab = slab_at(first / Epilogue::kChunks * kSlabRows);
    const int chunk = first % Epilogue::kChunks;
    typename Epilogue::Loaded loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = epilogue.Load(slab, chunk + i);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      epilogue.template Write<T>(product, schedule, slab, chunk + i, loaded[i]);
    }
  }
#endif
}

template <Form kForm, typename Epilogue>
void Multiply(const CudaContext& ctx, const Product& product, const Schedule& schedule,
              const Epilogue& epilogue) {
  const Tiling tiling = TilingFor<Epilogue>(product, kSide, kSide);
  const Grid grid{tiling.MostTiles(kForm, schedule), kThreads, kStages * kStageBytes};
  VisitHalf(product.type, [&](auto value) {
    Launch(ctx, Kernel<decltype(value), kForm, Epilogue>, grid, product, schedule, tiling,
           epilogue);
  });
}

}  // namespace pmd::ampere
