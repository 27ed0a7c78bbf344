// A block transposes a square of 128 x 128 values in its registers. A thread loads 16 bytes of each
// of 16 rows, and so has 16 codes of each of its columns. Eight neighbouring lanes have all the
// rows of those columns, and write a whole cache line for each.
#include "kernels/experts/float8/squares.h"

#include "kernels/experts/cuda_products.h"
#include "kernels/gather/pack.cuh"
#include "kernels/quantize/rounding.h"

namespace pmd {
namespace {

constexpr int kThreadRows = 16, kLanesPerColumn = kStepTerms / kThreadRows;

template <typename T>
constexpr int kThreadColumns = 16 / sizeof(T);
template <typename T>
constexpr int kThreads = kLanesPerColumn * kStepTerms / kThreadColumns<T>;

// One thread's part of a square.
template <typename T>
struct Part {
  static constexpr int kColumns = kThreadColumns<T>;
  Pack<T, kColumns> rows[kThreadRows];

  __device__ static int Top() { return threadIdx.x % kLanesPerColumn * kThreadRows; }
  __device__ static int Left() { return threadIdx.x / kLanesPerColumn * kColumns; }

  // `find(i)` gives the start of this thread's columns in its row i, or null for zeros.
  template <typename Find>
  __device__ __forceinline__ explicit Part(Find find) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const T* const from = find(i);
      rows[i] = from ? Pack<T, kColumns>::Load(from, 0) : Pack<T, kColumns>{};
    }
  }

  __device__ __forceinline__ void WidenColumn(int j, float (&values)[kThreadRows]) const {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      float row[kColumns];
      rows[i].WidenTo(row);
      values[i] = row[j];
    }
  }
};

__device__ __forceinline__ uint4 Round(const float (&values)[kThreadRows], const Divisor& by) {
  return {FourE4M3(values, by), FourE4M3(values + 4, by), FourE4M3(values + 8, by),
          FourE4M3(values + 12, by)};
}

// A square of one expert's matrix. Neighbouring blocks read neighbouring columns.
struct Corner {
  int64_t expert, top, left;
  int64_t transposed_scale;  // its number among the transposed squares

  __device__ Corner(int64_t height, int64_t width) {
    const uint32_t down = StepsFor(height), across = StepsFor(width);
    const uint32_t band = blockIdx.x / across, j = blockIdx.x - band * across, i = band % down;
    expert = band / down, top = int64_t{i} * kStepTerms, left = int64_t{j} * kStepTerms;
    transposed_scale = (expert * across + j) * down + i;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads<T>, 512 / kThreads<T>) BlocksKernel(BlocksJob job) {
  __shared__ uint32_t peaks[kThreads<T> / kWarpSize];
  const int64_t height = job.args.in_width, width = job.args.out_width;
  const Corner corner(height, width);
  const int64_t top = corner.top + Part<T>::Top(), left = corner.left + Part<T>::Left();
  const bool exists = top < height && left < width;
  WaitForPriorKernel();
  if (job.is_stale && !job.is_stale[corner.expert]) return;
  const T* const first =
      static_cast<const T*>(job.args.weights.data) + (corner.expert * height + top) * width + left;
  Part<T> part([&](int i) { return exists ? first + i * width : nullptr; });

  float values[kThreadRows];
  uint32_t peak = 0;
#pragma unroll
  for (int j = 0; j < part.kColumns; ++j) {
    part.WidenColumn(j, values);
    peak = Max(peak, PeakOf(values));
  }
  peak = ThisWarp().Largest(peak);
  if (ThisWarp().lane == 0) peaks[threadIdx.x / kWarpSize] = peak;
  __syncthreads();
#pragma unroll
  for (const uint32_t other : peaks) peak = Max(peak, other);
  const float scale = ScaleOf(peak, false);
  if (threadIdx.x == 0) job.args.out.scales[corner.transposed_scale] = scale;
  if (!exists) return;

#pragma unroll
  for (auto& row : part.rows) {  // widened again, since floats would need twice the registers
#pragma unroll
    for (uint32_t& word : row.words) asm volatile("" : "+r"(word));
  }
  const Divisor by = Divisor::Of(scale);
  uint8_t* const to = job.args.out.codes + (corner.expert * width + left) * height + top;
#pragma unroll
  for (int j = 0; j < part.kColumns; ++j) {
    part.WidenColumn(j, values);
    Store16(to + j * height, Round(values, by));
  }
}

__global__ void __launch_bounds__(kThreads<E4M3>) TransposeKernel(TransposeJob job) {
  const int64_t height = job.height, width = job.width;
  const Corner corner(height, width);
  const int64_t top = corner.top + Part<E4M3>::Top(), left = corner.left + Part<E4M3>::Left();
  WaitForPriorKernel();
  if (threadIdx.x == 0) job.to.scales[corner.transposed_scale] = job.from.scales[blockIdx.x];
  if (top >= height || left >= width) return;
  const auto* first =
      reinterpret_cast<const E4M3*>(job.from.codes) + (corner.expert * height + top) * width + left;
  const Part<E4M3> part([&](int i) { return first + i * width; });
  uint8_t* const to = job.to.codes + (corner.expert * width + left) * height + top;
#pragma unroll
  for (int j = 0; j < part.kColumns; ++j) {
    const auto four = [&](int i) {
      // Each of the first two has two rows' codes of column j, and then of its neighbour.
      const auto two = [&](int row) {
        return __byte_perm(part.rows[row].words[j / 4], part.rows[row + 1].words[j / 4],
                           j % 4 < 2 ? 0x5140 : 0x7362);
      };
      return __byte_perm(two(i), two(i + 2), j % 2 ? 0x7632 : 0x5410);
    };
    Store16(to + j * height, {four(0), four(4), four(8), four(12)});
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads<T>, 512 / kThreads<T>) ColumnsKernel(ColumnsJob job) {
  const int64_t width = job.rows.width, padded = ScalesPerRun(width);
  const uint32_t across = padded / kStepTerms, number = blockIdx.x / across;
  const int64_t step = blockIdx.x - number * across, left = step * kStepTerms + Part<T>::Left();
  WaitForPriorKernel();
  if (number >= *job.schedule.num_runs) return;
  const RowRun run = job.schedule.runs[number];
  const int top = Part<T>::Top(), count = left < width ? run.count - top : 0;
  int found[kThreadRows];
  float row_scales[kThreadRows];
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    found[i] = i < count ? job.rows.Find(int64_t{run.first} + top + i) : -1;
  }
  const Part<T> part([&](int i) {
    const bool is_scaled = kIsFloat8<T> && found[i] >= 0;
    row_scales[i] = is_scaled ? job.row_scales[found[i] * StepsFor(width) + step] : 0;
    return found[i] < 0 ? nullptr : static_cast<const T*>(job.rows.data) + found[i] * width + left;
  });

  uint8_t* const codes = job.to.codes + (number * width + left) * kStepTerms + top;
#pragma unroll
  for (int j = 0; j < part.kColumns; ++j) {
    float values[kThreadRows];
    part.WidenColumn(j, values);
#pragma unroll
    for (int i = 0; i < kThreadRows && kIsFloat8<T>; ++i) values[i] *= row_scales[i];
    uint32_t peak = PeakOf(values);
#pragma unroll
    for (int other = kLanesPerColumn / 2; other > 0; other /= 2) {
      peak = Max(peak, __shfl_xor_sync(kAllLanes, peak, other));
    }
    const float scale = ScaleOf(peak, false);
    if (top == 0) job.to.scales[number * padded + left + j] = left < width ? scale : 0;
    if (left < width) Store16(codes + j * kStepTerms, Round(values, Divisor::Of(scale)));
  }
}

int64_t SquaresOf(int64_t num_experts, int64_t height, int64_t width) {
  return num_experts * StepsFor(height) * StepsFor(width);
}

}  // namespace

bool RunInSquares(const CudaContext& ctx, const BlocksJob& job) {
  const QuantizeWeightsArgs& args = job.args;
  const int alignment =
      CommonAlignment(args.weights.data, args.out.codes, args.in_width, args.out_width);
  if (alignment < 16 || args.weights.type == FloatType::kFloat64) return false;
  VisitFloat(args.weights.type, [&](auto value) {
    using T = decltype(value);
    if constexpr (sizeof(T) < 8) {
      Launch(ctx, BlocksKernel<T>,
             {SquaresOf(args.num_experts, args.in_width, args.out_width), kThreads<T>}, job);
    }
  });
  return true;
}

bool RunInSquares(const CudaContext& ctx, const TransposeJob& job) {
  if (CommonAlignment(job.from.codes, job.to.codes, job.height, job.width) < 16) return false;
  Launch(ctx, TransposeKernel, {SquaresOf(job.num_experts, job.height, job.width), kThreads<E4M3>},
         job);
  return true;
}

bool RunInSquares(const CudaContext& ctx, const ColumnsJob& job) {
  const bool is_wide = job.type == FloatType::kFloat32 || job.type == FloatType::kFloat64;
  if (is_wide || CommonAlignment(job.rows.data, job.rows.width) < 16) return false;
  const int64_t blocks = job.schedule.max_runs() * StepsFor(ScalesPerRun(job.rows.width));
  const auto launch = [&](auto value) {
    using T = decltype(value);
    Launch(ctx, ColumnsKernel<T>, {blocks, kThreads<T>}, job);
  };
  job.type == FloatType::kE4M3 ? launch(E4M3{}) : VisitHalf(job.type, launch);
  return true;
}

}  // namespace pmd
