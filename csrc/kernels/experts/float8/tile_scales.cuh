// How the scales of a float8 product on Hopper reach the lanes whose sums they multiply.
#pragma once

#include "kernels/experts/float8/product.h"
#include "kernels/experts/hopper.cuh"

namespace pmd {

// A warp keeps 128 sums for a tile, so it has registers for half as many of a step.
constexpr int kHalfColumns = 128, kHalfSums = kHalfColumns / 2, kPanelSums = kPanelSide / 2;

// After the rest, each consumer has room for the scales of one step's columns.
struct Float8Shape : HopperShape<false> {
  static constexpr int kScalesAt = HopperShape::kSharedBytes;
  static constexpr int kSharedBytes = kScalesAt + kConsumers * kColumns * sizeof(float);
};
static_assert(Float8Shape::kRows == kStepTerms && kFusedColumns == kPanelSide);
static_assert(ScalesPerRun(1) == Float8Shape::kColumns);

template <typename Epilogue>
struct Float8Job : HopperJob<Epilogue> {
  const float *a_scales, *b_scales;
  const int32_t* first_runs;
};

// What a lane's sums of one panel of B are scaled by.
template <Form kForm>
struct PanelScales {
  float rows[2];                  // its upper row's and its lower one's
  float columns[kPanelSums / 2];  // for Form::kWeights; elsewhere the panel's one is in `rows`

  __device__ __forceinline__ void Add(const float* part, float* sums) const {
#pragma unroll
    for (int i = 0; i < kPanelSums; ++i) {
      const float row = rows[i / 2 % 2];
      sums[i] +=
          kForm == Form::kWeights ? row * part[i] * columns[i / 4 * 2 + i % 2] : row * part[i];
    }
  }
};

// The scales of one tile's steps. Each thread loads a few a step ahead, and passes them round.
// Lanes 0 to 15 have those of the warp's rows, and the next four those of the panels of B. In
// Form::kWeights each column of B has a scale, and those go through shared memory.
template <Form kForm, typename Epilogue>
class TileScales {
 public:
  __device__ TileScales(const Float8Job<Epilogue>& job, const Tile& tile, uint32_t shared, int warp,
                        int steps)
      : job_(job), shared_(shared) {
    const Product& product = job.product;
    const int lane = threadIdx.x % kWarpSize;
    const int i = Min(warp * kSlabRows + lane % kSlabRows, tile.height - 1);
    if constexpr (kForm == Form::kWeights) {
      const int64_t run = job.first_runs[tile.expert];
      next_ = job.a_scales + run * Stride(product.a) + tile.a_column + i;
      columns_ = job.b_scales + run * Stride(product.b) + tile.b_column + threadIdx.x % kWarpgroup;
    } else if (lane < kSlabRows) {
      next_ = job.a_scales + Max<int64_t>(product.a.Find(tile.a_row + i), 0) * steps;
    } else {
      const int bands = StepsFor(product.out_width);
      const int band = Min(PanelColumn<Epilogue>(product, tile, lane % 4) / kStepTerms, bands - 1);
      next_ = job.b_scales + (int64_t{tile.expert} * bands + band) * steps;
    }
    if (steps > 0) LoadAhead();
  }

  __device__ __forceinline__ void BeginStep(bool is_last) {
    now_ = ahead_;
    if (!is_last) LoadAhead();
  }

  // Call it for the panels in order.
  __device__ __forceinline__ PanelScales<kForm> Of(int panel) {
    const int lane = threadIdx.x % kWarpSize;
    if (panel == 0) upper_ = From(lane / 4), lower_ = From(lane / 4 + 8);
    PanelScales<kForm> found{{upper_, lower_}};
    if constexpr (kForm == Form::kWeights) {
      if (panel % 2 == 0) Share(panel / 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 words =
            LoadShared16(shared_ + 4 * (panel * kPanelSide + i * 16 + lane % 4 * 4));
        memcpy(found.columns + 4 * i, &words, 16);
      }
    } else {
      const float own = From(kSlabRows + panel);
      found.rows[0] *= own, found.rows[1] *= own;
    }
    return found;
  }

 private:
  struct Held {
    float own = 0, columns[2] = {};
  };

  // ScalesPerRun(), in 32 bits.
  __device__ static uint32_t Stride(const Matrix& matrix) {
    constexpr uint32_t kLeast = ScalesPerRun(1);
    return (static_cast<uint32_t>(matrix.width) + kLeast - 1) / kLeast * kLeast;
  }

  __device__ __forceinline__ void LoadAhead() {
    ahead_.own = *next_;
    next_ += kForm == Form::kWeights ? Stride(job_.product.a) : 1;
    if constexpr (kForm == Form::kWeights) {
      ahead_.columns[0] = columns_[0], ahead_.columns[1] = columns_[kHalfColumns];
      columns_ += Stride(job_.product.b);
    }
  }

  // Of each 16 columns, a lane's four lie side by side. The other half's barrier has shown that
  // all warps are done with what was here.
  __device__ __forceinline__ void Share(int half) const {
    const int j = threadIdx.x % kWarpgroup, place = (j & ~14) + (j & 6) * 2 + (j & 8) / 4;
    StoreShared4(shared_ + 4 * (half * kHalfColumns + place),
                 BitCast<uint32_t>(now_.columns[half]));
    SyncWarpgroup();
  }

  __device__ __forceinline__ float From(int lane) const {
    return __shfl_sync(kAllLanes, now_.own, lane);
  }

  const Float8Job<Epilogue>& job_;
  uint32_t shared_;
  const float *next_, *columns_ = nullptr;
  Held now_, ahead_;
  float upper_, lower_;
};

}  // namespace pmd
