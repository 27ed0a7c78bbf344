// A ragged product on the tensor cores of sm_80 and later: mma.sync, fed by cp.async.
#include "kernels/experts/panels.cuh"

namespace pmd {
namespace {

// A block computes 128 x 128 sums, and each of its eight warps 64 x 32. A stage holds two panels of
// each operand. Three stages fit the 99 KiB that a block gets on sm_86 and sm_89.
constexpr int kSide = kAmpereTileRows, kThreads = 256, kStages = 3, kStageBytes = 4 * kPanelBytes;

#if __CUDA_ARCH__ >= 800

template <bool kTransposes>
__device__ __forceinline__ void LoadMatrices(uint32_t address, uint32_t (&to)[4]) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  }
}

// Loads 16 rows or columns of the result's side, from `at`, by 16 terms of the sum, from `k`. The
// four 8 x 8 matrices are: low side and low k, high side and low k, then the same for high k.
template <bool kSumsRows>
__device__ __forceinline__ void LoadFragment(uint32_t panels, int at, int k, uint32_t (&to)[4]) {
  const int lane = threadIdx.x % kWarpSize, line = lane % 8;
  at += lane / 8 % 2 * 8;
  k += lane / 16 * 8;
  const uint32_t offset =
      kSumsRows ? PieceOffset(at / kPanelSide * kPanelSide + k + line, at % kPanelSide / 8)
                : PieceOffset(at + line, k / 8);
  LoadMatrices<kSumsRows>(panels + offset, to);
}

#define PMD_MMA(type)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

template <typename T>
__device__ __forceinline__ void Mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low,
                                    uint32_t b_high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    PMD_MMA("bf16");
  } else {
    PMD_MMA("f16");
  }
}

// Copies one operand's two panels for each step of the sum.
template <bool kSumsRows>
struct Loader {
  const Matrix& matrix;
  int64_t row;
  int column, depth;
  ThreadRows<kSide, kThreads> rows;  // unused if the sum runs down the rows

  __device__ Loader(const Matrix& matrix, int64_t row, int column, int length, int depth)
      : matrix(matrix),
        row(row),
        column(column),
        depth(depth),
        rows(matrix.picks, row, kSumsRows ? 0 : length) {}

  __device__ __forceinline__ void Copy(int k, uint32_t to) const {
    if constexpr (kSumsRows) {
      const ThreadRows<kPanelSide, kThreads> step(matrix.picks, row + k, depth - k);
      step.Copy(matrix, column, to);
      step.Copy(matrix, column + kPanelSide, to + kPanelBytes);
    } else {
      rows.Copy(matrix, k, to);
    }
  }
};

#endif

template <typename T, Form kForm>
__global__ void __launch_bounds__(kThreads, 2)
    AmpereKernel(Product product, Schedule schedule, Tiling tiling) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char stages[];
  WaitForPriorKernel();
  const int count = tiling.Count(kForm, schedule);
  if (blockIdx.x >= count) return;
  const Tile tile = tiling.At<kForm>(product, schedule, blockIdx.x, count);
  const Loader<SumsRowsOfA(kForm)> a(product.a, tile.a_row, tile.a_column, tile.height, tile.depth);
  const Loader<SumsRowsOfB(kForm)> b(product.b, tile.b_row, tile.b_column, tile.width, tile.depth);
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
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  const int warp = threadIdx.x / kWarpSize, top = warp / 4 * 64, left = warp % 4 * 32;
  float sums[4][4][4] = {};
  for (int step = 0; step < kStages - 1; ++step) start_copy(step);
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();  // this step has arrived, and every warp has finished with the one before
    start_copy(step + kStages - 1);
    if (top >= tile.height) continue;
#pragma unroll
    for (int k = 0; k < kPanelSide; k += 16) {
      uint32_t across[2][4];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        LoadFragment<SumsRowsOfB(kForm)>(stage_of(step) + 2 * kPanelBytes, left + j * 16, k,
                                         across[j]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t down[4];
        LoadFragment<SumsRowsOfA(kForm)>(stage_of(step), top + i * 16, k, down);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          Mma<T>(sums[i][j], down, across[j / 2][j % 2], across[j / 2][j % 2 + 2]);
        }
      }
    }
  }

  // A lane holds two neighbouring columns in each of two rows that are 8 apart.
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int column = left + j * 8 + lane % 4 * 2;
    if (column >= tile.width) continue;
    const int64_t at = tile.out_column + column;
    const float2 bias =
        product.bias ? LoadPair<T>(product.bias, tile.expert * product.out_width + at) : float2{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = top + i * 8 + lane / 4;
      if (row >= tile.height) continue;
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      T* out = static_cast<T*>(product.out) + (tile.out_row + row) * product.out_width + at;
      *reinterpret_cast<uint32_t*>(out) = NarrowPair<T>(pair[0] + bias.x, pair[1] + bias.y);
    }
  }
#endif
}

}  // namespace

// What counts is what the code was compiled for: older PTX may run on a newer GPU.
bool HasAmpereKernels() {
  cudaFuncAttributes code{};
  CheckCuda(cudaFuncGetAttributes(&code, AmpereKernel<BFloat16, Form::kRows>),
            "loading the kernels for this GPU");
  return code.ptxVersion >= 80;
}

void MultiplyOnAmpere(const CudaContext& ctx, const Product& product, const Schedule& schedule) {
  const Tiling tiling(product, kSide, kSide, product.out_width);
  const Grid grid{tiling.MostTiles(product.form, schedule), kThreads, kStages * kStageBytes};
  VisitHalf(product.type, [&](auto value) {
    VisitForm(product.form, [&](auto form) {
      Launch(ctx, AmpereKernel<decltype(value), decltype(form)::value>, grid, product, schedule,
             tiling);
    });
  });
}

}  // namespace pmd
