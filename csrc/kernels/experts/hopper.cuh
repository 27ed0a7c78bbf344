// A ragged product on Hopper: one persistent block for each SM, which takes tile after tile.
//
// One warpgroup, the producer, fills a ring of stages in shared memory. TMA loads the weights and
// rows that lie in order, and cp.async gathers the rest. The other warpgroups, the consumers, each
// multiply 64 rows of the tile with wgmma, and meanwhile run the epilogue of their last tile.
//
// As in CUTLASS, no proxy fence stands between cp.async and wgmma: the stage's barrier opens only
// when the bytes have landed. A fence in a consumer would wait for its epilogue's loads and stores.
#pragma once

#include "kernels/common/ring.cuh"
#include "kernels/experts/backlog.cuh"
#include "kernels/experts/thread_rows.cuh"
#include "kernels/experts/tile_queue.cuh"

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
  static constexpr int kQueueAt = kSlabsAt + 4 * kConsumers * kSlabBytes;
  static constexpr int kBarriersAt = kQueueAt + kQueueBytes;
  static constexpr int kSharedBytes = kBarriersAt + RingBarrierBytes(kStages);
};

template <typename Epilogue>
struct HopperJob {
  CUtensorMap a_map, b_map;  // unset for an operand with picks
  CUtensorMap out_map;       // unset without `has_out_map`
  Product product;
  Schedule schedule;
  Tiling tiling;
  Epilogue epilogue;
  int team;  // the blocks in a cluster: 1 or 2
  bool has_out_map;
};

// What a producer warp needs for one tile. It has TMA load at most one panel of each operand, so
// that no warp lags behind. Where a team shares B, each block loads half of it for both.
template <typename Shape, typename Queue>
struct WarpLoads {
  Ring<Shape>& ring;
  Queue& queue;
  int warp;
  bool shares_b;

  __device__ int a_panel() const { return 3 - warp; }
  __device__ int b_panel() const { return warp; }

  struct Panel {
    const CUtensorMap& map;
    int matrix, row, column;
  };

  // Waits for a free stage. The warp arrives at its barrier even if it loads nothing.
  __device__ __forceinline__ void Begin(int panels_of_a, Panel a, int panels_of_b, Panel b) const {
    WaitForPhase(ring.empty(), ring.parity ^ 1);
    const bool has_a = a_panel() < panels_of_a, has_b = b_panel() < panels_of_b;
    if (!IsElected()) return;
    const uint32_t full = ring.full(), to = ring.b() + b_panel() * kPanelBytes;
    ArriveAndExpect(full, (has_a + has_b) * kPanelBytes);
    if (has_b && Shape::kConsumers == 1) {  // in decoding, weights would flush all else from L2
      LoadPanelOnce(b.map, b.matrix, b.row, b.column, to, full);
    } else if (has_b && !shares_b) {
      LoadPanel(b.map, b.matrix, b.row, b.column, to, full);
    } else if (has_b && warp % 2 == queue.Member()) {
      LoadPanelForPair(b.map, b.matrix, b.row, b.column, to, full);
    }
    if (has_a)
      LoadPanel(a.map, a.matrix, a.row, a.column, ring.a() + a_panel() * kPanelBytes, full);
  }

  // After the step's cp.async copies. `left` terms of the sum remained before the step. The next
  // tile is claimed a little early, so that the answer is there in time.
  __device__ __forceinline__ void End(int left) const {
    ArriveAfterCopies(ring.full());
    if (queue.IsLeader(warp) && left <= 3 * kPanelSide) queue.Claim();
    ring.Advance();
  }
};

// For a product over rows. Rows past the tile's height give sums that nobody reads.
template <Form kForm, typename Shape, typename Epilogue, typename Queue>
__device__ __forceinline__ void ProduceRows(const HopperJob<Epilogue>& job, const Tile& tile,
                                            const WarpLoads<Shape, Queue>& loads) {
  const Matrix& a = job.product.a;
  const ThreadRows<Shape::kRows, kWarpgroup> rows(a.picks, tile.a_row, a.picks ? tile.height : 0);
  const int panels_of_a = a.picks ? 0 : CeilDiv(tile.height, kPanelSide);
  const int row = tile.a_row + loads.a_panel() * kPanelSide;
  const int column = PanelColumn<Epilogue>(job.product, tile, loads.b_panel());
  constexpr bool kDown = SumsRowsOfB(kForm);
  for (int k = 0; k < tile.depth; k += kPanelSide) {
    loads.Begin(panels_of_a, {job.a_map, 0, row, k}, Shape::kPanelsOfB,
                {job.b_map, tile.expert, kDown ? k : column, kDown ? column : k});
    if (a.picks) rows.Copy(a, k, loads.ring.a());
    loads.End(tile.depth - k);
  }
}

// For a gradient of the weights. An expert's last rows go by cp.async, which can put zeros after
// them. TMA would load the next expert's rows there, and a NaN in those would reach this one.
template <typename Shape, typename Epilogue, typename Queue>
__device__ __forceinline__ void ProduceColumns(const HopperJob<Epilogue>& job, const Tile& tile,
                                               const WarpLoads<Shape, Queue>& loads) {
  const Matrix &a = job.product.a, &b = job.product.b;
  const Ring<Shape>& ring = loads.ring;
  using Rows = ThreadRows<kPanelSide, kWarpgroup>;
  const int32_t* const picks = a.picks ? a.picks : b.picks;  // at most one has them
  const int a_column = tile.a_column + loads.a_panel() * kPanelSide;
  const int b_column = tile.b_column + loads.b_panel() * kPanelSide;
  Rows ahead(picks, tile.a_row, tile.depth);
  uint32_t row = tile.a_row;
  for (int left = tile.depth; left > 0; left -= kPanelSide, row += kPanelSide) {
    const bool is_last = left < kPanelSide;
    const Rows picked = ahead;
    ahead = Rows(picks, row + kPanelSide, left - kPanelSide);
    const int top = row;
    loads.Begin(a.picks || is_last ? 0 : Shape::kPanelsOfA, {job.a_map, 0, top, a_column},
                b.picks || is_last ? 0 : Shape::kPanelsOfB, {job.b_map, 0, top, b_column});
    if (a.picks) picked.Copy<Shape::kPanelsOfA>(a, tile.a_column, ring.a());
    if (b.picks) picked.Copy<Shape::kPanelsOfB>(b, tile.b_column, ring.b());
    if (is_last) {
      const Rows rest(nullptr, row, left);
      if (!a.picks) rest.Copy<Shape::kPanelsOfA>(a, tile.a_column, ring.a());
      if (!b.picks) rest.Copy<Shape::kPanelsOfB>(b, tile.b_column, ring.b());
    }
    loads.End(left);
  }
}

// Tells each block of the team that this warp is done with a stage.
__device__ __forceinline__ void FreeStage(uint32_t empty, int team) {
  const int lane = threadIdx.x % kWarpSize;
  if (lane < team) ArriveInBlock(empty, lane);
}

// For a consumer that has no rows of a tile. It leaves the tensor cores to the other one.
template <typename Shape>
__device__ __forceinline__ void SkipSteps(Ring<Shape>& ring, int steps, int team) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.Advance()) {
    WaitForPhase(ring.full(), ring.parity);
    __syncwarp();
    FreeStage(ring.empty(), team);
  }
}

template <typename Shape>
__device__ __forceinline__ Slab SlabOf(const Ring<Shape>& ring, const Tile& tile, int warp) {
  return {ring.base + Shape::kSlabsAt + warp * kSlabBytes, tile.out_row + warp * kSlabRows,
          tile.height - warp * kSlabRows, tile.out_column, tile.width};
}

// Calls `look_ahead` once, which fetches the next tile.
template <typename T, Form kForm, typename Shape, typename Epilogue, typename Unwritten,
          typename LookAhead>
__device__ __forceinline__ void Consume(const HopperJob<Epilogue>& job, const Tile& tile,
                                        Ring<Shape>& ring, Unwritten& backlog, int warp,
                                        LookAhead look_ahead) {
  const int consumer = warp / 4, steps = CeilDiv(tile.depth, kPanelSide);
  if (consumer * kPanelSide >= tile.height) return SkipSteps(ring, steps, job.team), look_ahead();

  const Slab slab = SlabOf(ring, tile, warp);
  // The backlog's chunks are spread over the steps before the last, and the consumers take turns.
  const int span = Max(Min(steps - 1, 4 * Unwritten::kChunks), 1);
  int credit = consumer * span / 2;
  float sums[Shape::kColumns / 2];
  uint32_t in_use = 0;  // the `empty` barrier of the stage that wgmma may still be reading
  const auto multiply = [&](int k, bool adds) {
    Wgmma<T, SumsRowsOfA(kForm), SumsRowsOfB(kForm)>(
        sums, DescribePanels<SumsRowsOfA(kForm)>(ring.a() + consumer * kPanelBytes, k),
        DescribePanels<SumsRowsOfB(kForm)>(ring.b(), k), adds);
  };
  // An expert's last rows may need only part of a step.
  const int whole_steps = kForm == Form::kWeights ? (tile.depth + 15) / kPanelSide : steps;
  if (kForm == Form::kWeights && whole_steps == 0) {
    backlog.WriteAll(job);
#pragma unroll
    for (float& sum : sums) sum = 0;
  }
  PinSums(sums);
  for (int step = 0; step < whole_steps; ++step, ring.Advance()) {
    int chunks = 0;
#pragma unroll 1
    for (credit += Unwritten::kChunks; credit >= span; credit -= span) ++chunks;
    WaitForPhase(ring.full(), ring.parity);
    const auto loaded = backlog.Load(job, chunks);
    BeginWgmma();
#pragma unroll
    for (int k = 0; k < kPanelSide; k += 16) multiply(k, step > 0 || k > 0);
    CommitWgmma();
    WaitForWgmma<1>();
    if (step > 0) FreeStage(in_use, job.team);
    in_use = ring.empty();
    backlog.Write(job, chunks, loaded);
  }
  if (kForm == Form::kWeights && whole_steps < steps) {
    WaitForPhase(ring.full(), ring.parity);
#pragma unroll 1
    for (int k = 0; k < tile.depth % kPanelSide; k += 16) {
      BeginWgmma();
      multiply(k, true);
      CommitWgmma();
      if (k > 0 || whole_steps == 0) continue;
      WaitForWgmma<1>();
      FreeStage(in_use, job.team);
    }
    in_use = ring.empty();
    ring.Advance();
  }
  look_ahead();  // while the tensor cores are still busy
  WaitForWgmma<0>();
  PinSums(sums);
  if (steps > 0) FreeStage(in_use, job.team);

  if (kForm == Form::kRows && job.product.bias) {
#pragma unroll
    for (int j = 0; j < Shape::kColumns; j += 8)
      AddBias<T, Epilogue>(job.product, tile, j, sums + j / 2);
  }
  backlog.Take(slab, sums);
}

// A block's whole work. The producer keeps kFewRegisters for each thread, and calls
// `produce(tile, loads)`. The consumers take the rest, and call `consume` as they would Consume().
template <Form kForm, typename Shape, int kFewRegisters, typename Unwritten, typename Job,
          typename Producer, typename Consumer>
__device__ __forceinline__ void RunBlock(const Job& job, Producer produce, Consumer consume) {
  TileQueue<kForm, Job> queue(job, Ring<Shape>::Base() + Shape::kQueueAt);
  // A stage is filled by each producer thread's copies and each producer warp's TMA loads. Each
  // consumer warp of the team empties it.
  auto ring = Ring<Shape>::Create(kWarpgroup + 4, 4 * Shape::kConsumers * job.team);
  if (job.team > 1) SyncCluster();
  // The first of the products that overlap lets the next start only after it has waited here.
  if (job.product.overlaps == 0) {
    WaitForPriorKernel();
  } else {
    __threadfence();  // drops what L1 holds from before that wait
  }

  const int warp = WarpNumber();
  if (warp < 4) {
    if constexpr (Shape::kConsumers > 1) KeepRegisters<kFewRegisters>();
    if (queue.IsLeader(warp)) queue.PublishFirst();
    while (true) {
      const Turn turn = queue.Next();
      if (!turn.exists) break;
      produce(turn.tile, WarpLoads<Shape, decltype(queue)>{ring, queue, warp, turn.shares_b});
      if (queue.IsLeader(warp)) queue.PublishNext();
    }
    // No earlier, or the next kernel's blocks would take the SMs that are left to a transfer.
    ReleaseNextKernel();
    WaitForPriorKernel();  // so that whatever waits for this product has waited for those too
    asm volatile("cp.async.wait_all;" ::: "memory");  // its arrivals must not outlive the thread
    if (job.team > 1) SyncCluster();                  // nor a block those of its partner
  } else {
    if constexpr (Shape::kConsumers > 1) TakeRegisters<(504 - kFewRegisters) / 2>();
    Unwritten backlog;
    for (Turn turn = queue.Next(); turn.exists;) {
      consume(Tile(turn.tile), ring, backlog, warp - 4, [&] { turn = queue.Next(); });
    }
    backlog.WriteAll(job);
    AwaitPanelsWritten();
    if (job.team > 1) SyncCluster();
  }
}

template <typename T, Form kForm, typename Shape, typename Epilogue>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    HopperKernel(const __grid_constant__ HopperJob<Epilogue> job) {
  RunBlock<kForm, Shape, 56, Backlog<T, Epilogue, Shape::kColumns / kSlabColumns>>(
      job,
      [&](const Tile& tile, const auto& loads) {
        if constexpr (kForm == Form::kWeights) {
          ProduceColumns(job, tile, loads);
        } else {
          ProduceRows<kForm>(job, tile, loads);
        }
      },
      [&](auto&&... args) { Consume<T, kForm>(job, args...); });
}

inline CUtensorMap MapOfPanels(const Matrix& matrix, int count) {
  if (matrix.picks) return {};
  return MapOfPanels(matrix.data, count, matrix.height / count, matrix.width);
}

// A job and its grid. In Form::kWeights, the operands' maps are still to be set.
template <Form kForm, typename Shape, typename Epilogue>
std::pair<HopperJob<Epilogue>, Grid> PlanJob(const CudaContext& ctx, const Product& product,
                                             const Schedule& schedule, const Epilogue& epilogue) {
  Tiling tiling = TilingFor<Epilogue>(product, Shape::kRows, Shape::kColumns);
  if (Shape::kConsumers == 1) tiling.band = 1;  // few runs share their weights
  // In Form::kWeights a team's tiles must be of one expert, so that they have the same steps.
  const bool can_pair =
      kForm != Form::kWeights || (tiling.rows_across % 2 == 0 && !product.b.picks);
  const int64_t blocks = PersistentBlocks(ctx, tiling.MostTiles(kForm, schedule));
  // A pair needs two neighbouring SMs, which a transfer's blocks may not leave free.
  const bool has_room = blocks > 1 && ctx.spare_sms == 0;
  const int team = kCanSendToBlock && can_pair && has_room && Shape::kConsumers > 1 ? 2 : 1;
  const int64_t height =
      kForm == Form::kWeights ? schedule.num_experts * product.a.width : schedule.num_rows;
  const bool has_out_map = kStoresByTma<Epilogue> && height <= INT32_MAX;
  const CUtensorMap out_map =
      has_out_map ? MapOfPanels(product.out, 1, height, product.out_width, kSlabRows)
                  : CUtensorMap{};
  CUtensorMap a_map{}, b_map{};
  if (kForm != Form::kWeights) {
    a_map = MapOfPanels(product.a, 1), b_map = MapOfPanels(product.b, schedule.num_experts);
  }
  return {{a_map, b_map, out_map, product, schedule, tiling, epilogue, team, has_out_map},
          {blocks / team * team, Shape::kThreads, Shape::kSharedBytes, true, team}};
}

template <Form kForm, bool kDecodes, typename Epilogue>
void LaunchOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule,
                    const Epilogue& epilogue) {
  using Shape = HopperShape<kDecodes>;
  auto plan = PlanJob<kForm, Shape>(ctx, product, schedule, epilogue);
  if constexpr (kForm == Form::kWeights) {
    plan.first.a_map = MapOfPanels(product.a, 1), plan.first.b_map = MapOfPanels(product.b, 1);
  }
  VisitHalf(product.type, [&](auto value) {
    Launch(ctx, HopperKernel<decltype(value), kForm, Shape, Epilogue>, plan.second, plan.first);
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
