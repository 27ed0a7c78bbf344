// A ragged product on Hopper: one persistent block for each SM, which takes tile after tile.
//
// One warpgroup, the producer, fills a ring of stages in shared memory. TMA loads the weights and
// rows that lie in order, and cp.async gathers the rest. The other warpgroups, the consumers, each
// multiply 64 rows of the tile with wgmma, and meanwhile run the epilogue of their last tile.
#pragma once

#include "kernels/common/ring.cuh"
#include "kernels/experts/backlog.cuh"
#include "kernels/experts/thread_rows.cuh"

namespace pmd {

// The form for decoding has smaller tiles, so that few experts still give every SM some weights to
// read, and more stages.
template <bool kDecodes>
struct HopperShape {
  static constexpr int kRows = kDecodes ? kDecodeTileRows : kHopperTileRows;
  static constexpr int kColumns = kDecodes ? 128 : 256, kStages = kDecodes ? 8 : 4;
  static constexpr int kConsumers = kRows / kPanelSide;
  static constexpr int kPanelsOfA = kConsumers, kPanelsOfB = kColumns / kPanelSide;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kStageBytes = (kConsumers + kPanelsOfB) * kPanelBytes;
  static constexpr int kSlabsAt = kStages * kStageBytes;
  static constexpr int kBarriersAt = kSlabsAt + 4 * kConsumers * kSlabBytes;
  static constexpr int kSharedBytes = kBarriersAt + RingOverhead(kStages);
};

template <typename Epilogue>
struct HopperJob {
  CUtensorMap a_map, b_map;  // unset for an operand with picks
  Product product;
  Schedule schedule;
  Tiling tiling;
  Epilogue epilogue;
};

// Calls `body` on each of this block's tiles. Every other round deals the tiles in reverse order,
// which evens out the work when they come from largest to smallest.
template <Form kForm, typename Job, typename Body>
__device__ __forceinline__ void ForEachTile(const Job& job, Body body) {
  const int count = job.tiling.Count(kForm, job.schedule);
  const auto find = [&](int index) {
    return job.tiling.template At<kForm>(job.product, job.schedule, index, count);
  };
  int index = blockIdx.x;
  if (index >= count) return;
  Tile next = find(index);
  for (int round = 1; index < count; ++round) {
    const Tile tile = next;
    index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    next = find(Min(index, count - 1));  // read now, used after this tile
    body(tile);
  }
}

// Each producer warp has TMA load at most one panel of each operand, so that none lags behind.
// It arrives at the stage's barrier even if it loads nothing.
template <typename Shape>
struct WarpLoads {
  int a_panel, b_panel;

  __device__ explicit WarpLoads(int warp) : a_panel(3 - warp), b_panel(warp) {}

  template <typename LoadA, typename LoadB>
  __device__ __forceinline__ void Start(const Ring<Shape>& ring, int panels_of_a, int panels_of_b,
                                        LoadA load_a, LoadB load_b) const {
    const bool has_a = a_panel < panels_of_a, has_b = b_panel < panels_of_b;
    if (!IsElected()) return;
    ArriveAndExpect(ring.full(), (has_a + has_b) * kPanelBytes);
    if (has_b) load_b(ring.b() + b_panel * kPanelBytes);
    if (has_a) load_a(ring.a() + a_panel * kPanelBytes);
  }
};

// For a product over rows. Rows past the tile's height give sums that nobody reads.
template <Form kForm, typename Shape, typename Epilogue>
__device__ __forceinline__ void ProduceRows(const HopperJob<Epilogue>& job, const Tile& tile,
                                            Ring<Shape>& ring, const WarpLoads<Shape>& loads) {
  const Matrix& a = job.product.a;
  const ThreadRows<Shape::kRows, kWarpgroup> rows(a.picks, tile.a_row, a.picks ? tile.height : 0);
  const int panels_of_a = a.picks ? 0 : CeilDiv(tile.height, kPanelSide);
  const int row = tile.a_row + loads.a_panel * kPanelSide;
  const int column = PanelColumn<Epilogue>(job.product, tile, loads.b_panel);
  for (int k = 0; k < tile.depth; k += kPanelSide, ring.Advance()) {
    WaitForPhase(ring.empty(), ring.parity ^ 1);
    loads.Start(
        ring, panels_of_a, Shape::kPanelsOfB,
        [&](uint32_t to) { LoadPanel(job.a_map, 0, row, k, to, ring.full()); },
        [&](uint32_t to) {
          LoadPanel(job.b_map, tile.expert, SumsRowsOfB(kForm) ? k : column,
                    SumsRowsOfB(kForm) ? column : k, to, ring.full());
        });
    if (a.picks) rows.Copy(a, k, ring.a());
    ArriveAfterCopies(ring.full());
  }
}

// For a gradient of the weights. An expert's last rows go by cp.async, which can put zeros after
// them. TMA would load the next expert's rows there, and a NaN in those would reach this one.
template <typename Shape, typename Epilogue>
__device__ __forceinline__ void ProduceColumns(const HopperJob<Epilogue>& job, const Tile& tile,
                                               Ring<Shape>& ring, const WarpLoads<Shape>& loads) {
  const Matrix &a = job.product.a, &b = job.product.b;
  using Rows = ThreadRows<kPanelSide, kWarpgroup>;
  const int32_t* const picks = a.picks ? a.picks : b.picks;  // at most one has them
  const int a_column = tile.a_column + loads.a_panel * kPanelSide;
  const int b_column = tile.b_column + loads.b_panel * kPanelSide;
  Rows ahead(picks, tile.a_row, tile.depth);
  uint32_t row = tile.a_row;
  for (int left = tile.depth; left > 0; left -= kPanelSide, row += kPanelSide, ring.Advance()) {
    const bool is_last = left < kPanelSide;
    const Rows picked = ahead;
    ahead = Rows(picks, row + kPanelSide, left - kPanelSide);
    WaitForPhase(ring.empty(), ring.parity ^ 1);
    loads.Start(
        ring, a.picks || is_last ? 0 : Shape::kPanelsOfA,
        b.picks || is_last ? 0 : Shape::kPanelsOfB,
        [&](uint32_t to) { LoadPanel(job.a_map, 0, row, a_column, to, ring.full()); },
        [&](uint32_t to) { LoadPanel(job.b_map, 0, row, b_column, to, ring.full()); });
    if (a.picks) picked.Copy<Shape::kPanelsOfA>(a, tile.a_column, ring.a());
    if (b.picks) picked.Copy<Shape::kPanelsOfB>(b, tile.b_column, ring.b());
    if (is_last) {
      const Rows rest(nullptr, row, left);
      if (!a.picks) rest.Copy<Shape::kPanelsOfA>(a, tile.a_column, ring.a());
      if (!b.picks) rest.Copy<Shape::kPanelsOfB>(b, tile.b_column, ring.b());
    }
    ArriveAfterCopies(ring.full());
  }
}

// For a consumer that has no rows of a tile. It leaves the tensor cores to the other one.
template <typename Shape>
__device__ __forceinline__ void SkipSteps(Ring<Shape>& ring, int steps) {
  for (int step = 0; step < steps; ++step, ring.Advance()) {
    WaitForPhase(ring.full(), ring.parity);
    __syncwarp();
    ArriveAsWarp(ring.empty());
  }
}

template <typename Shape>
__device__ __forceinline__ Slab SlabOf(const Ring<Shape>& ring, const Tile& tile, int warp) {
  return {ring.base + Shape::kSlabsAt + warp * kSlabBytes, tile.out_row + warp * kSlabRows,
          tile.height - warp * kSlabRows, tile.out_column, tile.width};
}

template <typename T, Form kForm, typename Shape, typename Epilogue, typename Unwritten>
__device__ __forceinline__ void Consume(const HopperJob<Epilogue>& job, const Tile& tile,
                                        Ring<Shape>& ring, Unwritten& backlog, int warp) {
  const int consumer = warp / 4, steps = CeilDiv(tile.depth, kPanelSide);
  if (consumer * kPanelSide >= tile.height) return SkipSteps(ring, steps);

  const Slab slab = SlabOf(ring, tile, warp);
  const int chunks_per_step = CeilDiv(Unwritten::kChunks, Max(steps, 1));
  float sums[Shape::kColumns / 2] = {};
  uint32_t in_use = 0;  // the `empty` barrier of the stage that wgmma may still be reading
  PinSums(sums);
  // The fence, which is for what cp.async wrote, also waits for this warp's own loads. So it comes
  // before the backlog's, and not after them.
  const auto await_stage = [&] {
    WaitForPhase(ring.full(), ring.parity);
    if (job.product.a.picks || kForm == Form::kWeights) FenceSharedForAsyncProxy();
  };
  if (steps > 0) await_stage();
  for (int step = 0; step < steps; ++step) {
    BeginWgmma();
#pragma unroll
    for (int k = 0; k < kPanelSide; k += 16) {
      Wgmma<T, SumsRowsOfA(kForm), SumsRowsOfB(kForm)>(
          sums, DescribePanels<SumsRowsOfA(kForm)>(ring.a() + consumer * kPanelBytes, k),
          DescribePanels<SumsRowsOfB(kForm)>(ring.b(), k));
    }
    CommitWgmma();
    WaitForWgmma<1>();
    if (step > 0) ArriveAsWarp(in_use);
    in_use = ring.empty();
    ring.Advance();
    if (step + 1 < steps) await_stage();
    backlog.Write(job, steps >= 2 * Unwritten::kChunks ? step % 2 : chunks_per_step);
  }
  WaitForWgmma<0>();
  PinSums(sums);
  if (steps > 0) ArriveAsWarp(in_use);
  if (kForm == Form::kWeights && steps == 0) backlog.Write(job, Unwritten::kChunks);

  if (kForm == Form::kRows && job.product.bias) {
#pragma unroll
    for (int j = 0; j < Shape::kColumns; j += 8)
      AddBias<T, Epilogue>(job.product, tile, j, sums + j / 2);
  }
  backlog.Take(job, slab, sums);
}

template <typename T, Form kForm, typename Shape, typename Epilogue>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    HopperKernel(const __grid_constant__ HopperJob<Epilogue> job) {
  // A stage is filled by each producer thread's copies and each producer warp's TMA loads. Each
  // consumer warp empties it.
  auto ring = Ring<Shape>::Create(kWarpgroup + 4, 4 * Shape::kConsumers);
  WaitForPriorKernel();

  const int warp = WarpNumber();
  if (warp < 4) {
    if constexpr (Shape::kConsumers > 1) KeepRegisters<56>();
    const WarpLoads<Shape> loads(warp);
    ForEachTile<kForm>(job, [&](const Tile& tile) {
      if constexpr (kForm == Form::kWeights) {
        ProduceColumns(job, tile, ring, loads);
      } else {
        ProduceRows<kForm>(job, tile, ring, loads);
      }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");  // its arrivals must not outlive the thread
  } else {
    if constexpr (Shape::kConsumers > 1) TakeRegisters<224>();
    Backlog<T, Epilogue, Shape::kColumns / kSlabColumns> backlog;
    ForEachTile<kForm>(
        job, [&](const Tile& tile) { Consume<T, kForm>(job, tile, ring, backlog, warp - 4); });
    backlog.Write(job, backlog.kChunks);
  }
}

inline CUtensorMap MapOfPanels(const Matrix& matrix, int count) {
  if (matrix.picks) return {};
  return MapOfPanels(matrix.data, count, matrix.height / count, matrix.width);
}

template <Form kForm, bool kDecodes, typename Epilogue>
void LaunchOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                    const Epilogue& epilogue) {
  using Shape = HopperShape<kDecodes>;
  const Tiling tiling = TilingFor<Epilogue>(product, Shape::kRows, Shape::kColumns);
  const HopperJob<Epilogue> job{
      MapOfPanels(product.a, 1),
      MapOfPanels(product.b, kForm == Form::kWeights ? 1 : schedule.num_experts),
      product,
      schedule,
      tiling,
      epilogue};
  const Grid grid{PersistentBlocks(ctx, tiling.MostTiles(kForm, schedule)), Shape::kThreads,
                  Shape::kSharedBytes};
  VisitHalf(product.type, [&](auto value) {
    Launch(ctx, HopperKernel<decltype(value), kForm, Shape, Epilogue>, grid, job);
  });
}

// For the forward pass, in the form that the schedule was made for.
template <typename Epilogue>
void LaunchForward(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                   const Epilogue& epilogue) {
  if (schedule.tile_rows == kDecodeTileRows) {
    return LaunchOnHopper<Form::kRows, true>(ctx, product, schedule, epilogue);
  }
  LaunchOnHopper<Form::kRows, false>(ctx, product, schedule, epilogue);
}

}  // namespace pmd
