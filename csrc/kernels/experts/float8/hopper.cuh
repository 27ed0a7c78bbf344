// A float8 product on Hopper. Two e4m3 codes take the room of one half-precision value, so the
// stages, their producer and the epilogues are those of ../hopper.cuh, on matrices of half the
// width.
//
// The tensor cores sum one step of 128 terms at a time. The consumers scale that sum and add it in
// float32. While one consumer does so, the other has the tensor cores.
#pragma once

#include "kernels/experts/float8/product.h"
#include "kernels/experts/hopper.cuh"

namespace pmd {

using Float8Shape = HopperShape<false>;
static_assert(Float8Shape::kRows == kStepTerms && kFusedColumns == kPanelSide);
static_assert(ScalesPerRun(1) == Float8Shape::kColumns);

// A warp keeps 128 sums for a tile, so it has registers for half as many of a step.
constexpr int kHalfColumns = Float8Shape::kColumns / 2, kHalfSums = kHalfColumns / 2;

template <typename Epilogue>
struct Float8Job : HopperJob<Epilogue> {
  const float *a_scales, *b_scales;
  const int32_t* first_runs;
};

// The scales of one tile's steps. Each lane loads one a step ahead, and shuffles pass them round.
// Lanes 0 to 15 have those of the warp's rows, and the next four those of the panels of B.
template <Form kForm, typename Epilogue>
class TileScales {
 public:
  __device__ TileScales(const Float8Job<Epilogue>& job, const Tile& tile, int warp, int steps)
      : job_(job) {
    const Product& product = job.product;
    const int lane = threadIdx.x % kWarpSize;
    const int i = Min(warp * kSlabRows + lane % kSlabRows, tile.height - 1);
    if constexpr (kForm == Form::kWeights) {
      const int64_t run = job.first_runs[tile.expert];
      next_ = job.a_scales + run * ScalesPerRun(product.a.width) + tile.a_column + i;
      columns_ = job.b_scales + run * ScalesPerRun(product.b.width) + tile.b_column;
    } else if (lane < kSlabRows) {
      next_ = job.a_scales + Max<int64_t>(product.a.Find(tile.a_row + i), 0) * steps;
    } else {
      const int bands = StepsFor(product.out_width);
      const int band = Min(PanelColumn<Epilogue>(product, tile, lane % 4) / kStepTerms, bands - 1);
      next_ = job.b_scales + (int64_t{tile.expert} * bands + band) * steps;
    }
    if (steps > 0) ahead_ = *next_;
  }

  __device__ __forceinline__ void BeginStep(bool is_last) {
    now_ = ahead_;
    if (is_last) return;
    next_ += kForm == Form::kWeights ? ScalesPerRun(job_.product.a.width) : 1;
    ahead_ = *next_;
    if constexpr (kForm == Form::kWeights) {
      PrefetchToL1(columns_ + ScalesPerRun(job_.product.b.width) + threadIdx.x % kWarpSize * 8);
    }
  }
  __device__ __forceinline__ void EndStep() {
    if constexpr (kForm == Form::kWeights) columns_ += ScalesPerRun(job_.product.b.width);
  }

  // Adds this step's `part` of one half of the tile's columns to that half's `sums`.
  __device__ __forceinline__ void Add(int half, const float (&part)[kHalfSums], float* sums) const {
    const int lane = threadIdx.x % kWarpSize;
    const float upper = From(lane / 4), lower = From(lane / 4 + 8);
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      float2 column{};
      if constexpr (kForm != Form::kWeights) {
        column.x = column.y = From(kSlabRows + 2 * half + panel);
      }
#pragma unroll
      for (int j = panel * kPanelSide; j < (panel + 1) * kPanelSide; j += 8) {
        if constexpr (kForm == Form::kWeights) {
          column =
              *reinterpret_cast<const float2*>(columns_ + half * kHalfColumns + j + lane % 4 * 2);
        }
        const int at = j / 2;
        sums[at] += upper * column.x * part[at];
        sums[at + 1] += upper * column.y * part[at + 1];
        sums[at + 2] += lower * column.x * part[at + 2];
        sums[at + 3] += lower * column.y * part[at + 3];
      }
    }
  }

 private:
  __device__ __forceinline__ float From(int lane) const {
    return __shfl_sync(kAllLanes, now_, lane);
  }

  const Float8Job<Epilogue>& job_;
  const float *next_, *columns_ = nullptr;  // in Form::kWeights, each column of B has a scale
  float now_ = 0, ahead_ = 0;
};

// For a gradient of the weights: a step is one run, and TMA loads both operands.
template <typename Epilogue>
__device__ __forceinline__ void ProduceRuns(const Float8Job<Epilogue>& job, const Tile& tile,
                                            Ring<Float8Shape>& ring,
                                            const WarpLoads<Float8Shape>& loads) {
  const int first = job.first_runs[tile.expert], end = first + StepsFor(tile.depth);
  const int a_row = tile.a_column + loads.a_panel * kPanelSide;
  const int b_row = tile.b_column + loads.b_panel * kPanelSide;
  for (int run = first; run < end; ++run, ring.Advance()) {
    WaitForPhase(ring.empty(), ring.parity ^ 1);
    loads.Start(
        ring, CeilDiv(tile.height, kPanelSide), Float8Shape::kPanelsOfB,
        [&](uint32_t to) { LoadPanel(job.a_map, run, a_row, 0, to, ring.full()); },
        [&](uint32_t to) { LoadPanel(job.b_map, run, b_row, 0, to, ring.full()); });
    ArriveAfterCopies(ring.full());
  }
}

template <typename T, Form kForm, typename Epilogue, typename Unwritten>
__device__ __forceinline__ void ConsumeFloat8(const Float8Job<Epilogue>& job, const Tile& tile,
                                              Ring<Float8Shape>& ring, Unwritten& backlog,
                                              int warp) {
  const int consumer = warp / 4;
  const int steps = CeilDiv(tile.depth, kForm == Form::kWeights ? kStepTerms : kStepTerms / 2);
  if (consumer * kPanelSide >= tile.height) return SkipSteps(ring, steps);

  TileScales<kForm, Epilogue> scales(job, tile, warp, steps);
  float sums[2 * kHalfSums] = {};
  for (int step = 0; step < steps; ++step, ring.Advance()) {
    WaitForPhase(ring.full(), ring.parity);
    if (job.product.a.picks) FenceSharedForAsyncProxy();  // for what cp.async wrote
    scales.BeginStep(step + 1 == steps);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t a = ring.a() + consumer * kPanelBytes, b = ring.b() + 2 * half * kPanelBytes;
      float part[kHalfSums];
      BeginWgmma();
      WgmmaE4M3<false>(part, DescribePanels<false>(a, 0), DescribePanels<false>(b, 0));
#pragma unroll
      for (int k = 16; k < kPanelSide; k += 16) {
        WgmmaE4M3<true>(part, DescribePanels<false>(a, k), DescribePanels<false>(b, k));
      }
      CommitWgmma();
      WaitForWgmma<0>();
      PinSums(part);
      if (half == 1) ArriveAsWarp(ring.empty());
      scales.Add(half, part, sums + half * kHalfSums);
      PinSums(sums);  // or the next half would start while `part` is still in use
    }
    scales.EndStep();
    backlog.Write(job, 1);
  }

  if (kForm != Form::kWeights && job.product.bias) {
#pragma unroll
    for (int j = 0; j < Float8Shape::kColumns; j += 8) {
      AddBias<T, Epilogue>(job.product, tile, j, sums + j / 2);
    }
  }
  // No registers are free for a backlog, so only the second half waits, in shared memory.
  const Slab slab = SlabOf(ring, tile, warp);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    backlog.Write(job, Unwritten::kChunks);
    backlog.Take(job, Unwritten::SlabAt(slab, half), sums + half * kHalfSums);
  }
}

template <typename T, Form kForm, typename Epilogue>
__global__ void __launch_bounds__(Float8Shape::kThreads, 1)
    Float8Kernel(const __grid_constant__ Float8Job<Epilogue> job) {
  auto ring = Ring<Float8Shape>::Create(kWarpgroup + 4, 4 * Float8Shape::kConsumers);
  WaitForPriorKernel();

  const int warp = WarpNumber();
  if (warp < 4) {
    KeepRegisters<40>();
    const WarpLoads<Float8Shape> loads(warp);
    ForEachTile<kForm>(job, [&](const Tile& tile) {
      if constexpr (kForm == Form::kWeights) {
        ProduceRuns(job, tile, ring, loads);
      } else {
        ProduceRows<kForm>(job, tile, ring, loads);
      }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");  // its arrivals must not outlive the thread
  } else {
    TakeRegisters<232>();
    Backlog<T, Epilogue, 1> backlog;
    ForEachTile<kForm>(job, [&](const Tile& tile) {
      ConsumeFloat8<T, kForm>(job, tile, ring, backlog, warp - 4);
    });
    backlog.Write(job, backlog.kChunks);
  }
}

template <Form kForm, typename Epilogue>
void LaunchFloat8(const CudaContext& ctx, const Float8Product& given, const Schedule& schedule,
                  const Epilogue& epilogue) {
  using Shape = Float8Shape;
  Product product = given;
  CUtensorMap a_map, b_map;
  if constexpr (kForm == Form::kWeights) {
    a_map = MapOfPanels(product.a.data, schedule.max_runs(), product.a.width, kPanelSide);
    b_map = MapOfPanels(product.b.data, schedule.max_runs(), product.b.width, kPanelSide);
  } else {
    product.a.width /= 2, product.b.width /= 2;
    a_map = MapOfPanels(product.a, 1), b_map = MapOfPanels(product.b, schedule.num_experts);
  }
  const Tiling tiling = TilingFor<Epilogue>(product, Shape::kRows, Shape::kColumns);
  const Float8Job<Epilogue> job{{a_map, b_map, product, schedule, tiling, epilogue},
                                given.a_scales,
                                given.b_scales,
                                given.first_runs};
  const Grid grid{PersistentBlocks(ctx, tiling.MostTiles(kForm, schedule)), Shape::kThreads,
                  Shape::kSharedBytes};
  VisitHalf(product.type, [&](auto value) {
    Launch(ctx, Float8Kernel<decltype(value), kForm, Epilogue>, grid, job);
  });
}

}  // namespace pmd
