// A stable counting sort, in which each block assigns the rows of one run of consecutive slots.
//
// A block needs two histograms by expert: of all slots, and of the slots before its run. It builds
// both itself, so no block waits for another. With few slots it counts the ids directly. With many,
// CountKernel first writes a table with one histogram for each block, which PlaceKernel sums.
//
// The result is deterministic: atomics only add integers, and never decide an order.
#include "kernels/digest/digest.h"

#include <cmath>
#include <cub/block/block_scan.cuh>

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/digest/ids.cuh"

namespace pmd {
namespace {

template <int NumExperts>
constexpr int kThreadsFor = NumExperts <= 512 ? 256 : 512;
constexpr int kMaxRounds = 4;  // slots per lane in one tile
constexpr int kMaxBlocks = 128;
constexpr int kMaxSlotsWithoutTable = 4096;
// When the host waits for the result, a second launch costs more than the table saves, up to here.
constexpr int kMaxAwaitedSlotsWithoutTable = 16384;

struct Table {
  int* counts;          // [blocks, NumExperts]; null when there is no CountKernel
  InvalidIds* invalid;  // [blocks]
};

template <int NumExperts>
struct PlaceStorage {
  // With over 1024 experts only three warps rank slots, to fit sm_75's 64 KiB of shared memory.
  static constexpr int kRankWarps = NumExperts > 1024 ? 3 : kThreadsFor<NumExperts> / kWarpSize;

  alignas(16) uint16_t warp_counts[kRankWarps][NumExperts];
  // These two start as histograms, with CountSlots' spare bin. LayOutExperts turns them into rows.
  int cursor[NumExperts + 1];  // the slots before this block's run, then the next free row
  int end[NumExperts + 1];     // the other slots, then the row after the last kept one
  int num_dropped;
  int num_overflow;
  InvalidIds invalid;
};

template <int NumExperts, typename Body>
__device__ __forceinline__ void ForEachExpert(Body body) {
#pragma unroll
  for (int first = 0; first < NumExperts; first += kThreadsFor<NumExperts>) {
    if (first + threadIdx.x < NumExperts) body(first + threadIdx.x);
  }
}

template <int NumExperts>
__global__ void __launch_bounds__(kThreadsFor<NumExperts>)
    CountKernel(DigestArgs args, uint32_t block_slots, Table table) {
  constexpr int kThreads = kThreadsFor<NumExperts>;
  __shared__ int counts[NumExperts + 1];
  __shared__ InvalidIds invalid;
  const uint32_t begin = blockIdx.x * block_slots, end = Min(begin + block_slots, args.num_slots);
  PrefetchIds(args.ids, begin, end);
  ForEachExpert<NumExperts>([&](int e) { counts[e] = 0; });
  if (threadIdx.x == 0) invalid = {0, UINT32_MAX};
  __syncthreads();
  // Wait before releasing: the ids are then final when PlaceKernel starts, so it can read them
  // early.
  WaitForPriorKernel();
  ReleaseNextKernel();

  CountSlots<kThreads, kMaxRounds>(args.ids, args.num_experts, begin, end, invalid,
                                   [&](uint32_t) { return counts; });
  __syncthreads();
  ForEachExpert<NumExperts>([&](int e) { table.counts[blockIdx.x * NumExperts + e] = counts[e]; });
  if (threadIdx.x == 0) table.invalid[blockIdx.x] = invalid;
}

// The mask of lanes that hold the same expert. One ballot for each bit of the id is faster than
// __match_any_sync.
template <int NumExperts>
__device__ __forceinline__ unsigned LanesWithExpert(int expert) {
  unsigned lanes = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll
  for (int bit = 1; bit < NumExperts; bit <<= 1) {
    const unsigned set = __ballot_sync(kAllLanes, expert & bit);
    lanes &= expert & bit ? set : ~set;
  }
  return lanes;
}

// The slots that a block handles at once: `rounds` * 32 consecutive ones for each warp. To rank a
// slot is to count the earlier slots that name the same expert.
template <int NumExperts>
struct Tile {
  using Storage = PlaceStorage<NumExperts>;
  static constexpr int kThreads = kThreadsFor<NumExperts>;
  static constexpr int kExpertsPerThread = CeilDiv(NumExperts, kThreads);

  uint32_t end;  // of the block's run
  int rounds;
  uint32_t first_slot;  // this lane's; its others follow 32 apart
  int experts[kMaxRounds];
  int ranks[kMaxRounds];          // among the warp's slots that name the same expert
  int counts[kExpertsPerThread];  // the tile's slots for the experts threadIdx.x + i * kThreads

  __device__ void Load(const DigestArgs& args, uint32_t begin) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    first_slot = WarpRanks() ? begin + warp * rounds * kWarpSize + lane : end;
    LoadIds(args.ids, first_slot, kWarpSize, Min(end, first_slot + rounds * kWarpSize), experts);
  }

  __device__ static bool WarpRanks() {
    return Storage::kRankWarps * kWarpSize == kThreads ||
           threadIdx.x / kWarpSize < Storage::kRankWarps;
  }

  // Each warp clears its own counts.
  __device__ static void Clear(Storage& shared) {
    if (!WarpRanks()) return;
    int4* seen = reinterpret_cast<int4*>(shared.warp_counts[threadIdx.x / kWarpSize]);
#pragma unroll
    for (int first = 0; first < NumExperts / 8; first += kWarpSize) {
      const int i = first + threadIdx.x % kWarpSize;
      if (i < NumExperts / 8) seen[i] = {};
    }
  }

  // After Clear. Leaves in warp_counts[w][e] the number of the tile's slots for e before warp w.
  __device__ void Rank(const DigestArgs& args, Storage& shared) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    if (WarpRanks()) {
      uint16_t* seen = shared.warp_counts[warp];
#pragma unroll
      for (int r = 0; r < kMaxRounds; ++r) {
        if (r >= rounds) break;
        const int expert = experts[r] = experts[r] < args.num_experts ? experts[r] : -1;
        const unsigned same = LanesWithExpert<NumExperts>(expert);
        __syncwarp();
        ranks[r] = expert < 0 ? 0 : seen[expert] + __popc(same & ((1u << lane) - 1));
        __syncwarp();
        if (expert >= 0 && same >> lane == 1) seen[expert] = ranks[r] + 1;
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kExpertsPerThread; ++i) {
      const int e = threadIdx.x + i * kThreads;
      if (e >= NumExperts) break;
      counts[i] = 0;
#pragma unroll
      for (int w = 0; w < Storage::kRankWarps; ++w) {
        const int count = shared.warp_counts[w][e];
        shared.warp_counts[w][e] = counts[i];
        counts[i] += count;
      }
    }
  }

  __device__ void WriteRows(const DigestArgs& args, const Storage& shared) const {
#pragma unroll
    for (int r = 0; r < kMaxRounds; ++r) {
      const uint32_t slot = first_slot + r * kWarpSize;
      if (r >= rounds || slot >= end) break;
      const int e = experts[r];
      int row = -1;
      if (e >= 0) {
        const int rank = shared.warp_counts[threadIdx.x / kWarpSize][e] + ranks[r];
        if (rank < shared.end[e] - shared.cursor[e]) row = shared.cursor[e] + rank;
      }
      args.row_map[slot] = row;
      if (row >= 0 && args.expert_indices) args.expert_indices[row] = e;
    }
  }

  __device__ void AdvanceCursors(Storage& shared) const {
#pragma unroll
    for (int i = 0; i < kExpertsPerThread; ++i) {
      const int e = threadIdx.x + i * kThreads;
      if (e < NumExperts) shared.cursor[e] += Min(counts[i], shared.end[e] - shared.cursor[e]);
    }
  }
};

// Adds up CountKernel's histograms: those of earlier blocks into `cursor`, the rest into `end`.
template <int NumExperts>
__device__ void SumTable(Table table, PlaceStorage<NumExperts>& shared) {
  constexpr int kThreads = kThreadsFor<NumExperts>;
  constexpr int kColumns = NumExperts / 4;
  constexpr int kGroups = Min(Max(kThreads / kColumns, 1), 8);
  constexpr int kInFlight = 8;
  InvalidIds found{};
  if (blockIdx.x == 0 && threadIdx.x < gridDim.x) found = table.invalid[threadIdx.x];
#pragma unroll 1
  for (int i = threadIdx.x; i < kColumns * kGroups; i += kThreads) {
    const int4* column = reinterpret_cast<const int4*>(table.counts) + i % kColumns;
    int all[4] = {}, earlier[4] = {};
#pragma unroll 1
    for (int first = i / kColumns; first < gridDim.x; first += kInFlight * kGroups) {
      int4 loaded[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int block = first + j * kGroups;
        loaded[j] = block < gridDim.x ? __ldcg(column + block * kColumns) : int4{};
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int counts[4] = {loaded[j].x, loaded[j].y, loaded[j].z, loaded[j].w};
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          all[c] += counts[c];
          if (first + j * kGroups < blockIdx.x) earlier[c] += counts[c];
        }
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      atomicAdd(&shared.end[i % kColumns * 4 + c], all[c] - earlier[c]);
      atomicAdd(&shared.cursor[i % kColumns * 4 + c], earlier[c]);
    }
  }
  if (found.count > 0) shared.invalid.Add(found.count, found.first_slot);
}

// The same two histograms, straight from the ids.
template <int NumExperts>
__device__ void CountAll(const DigestArgs& args, uint32_t begin, PlaceStorage<NumExperts>& shared) {
  constexpr int kThreads = kThreadsFor<NumExperts>;
  const auto histogram = [&](uint32_t slot) { return slot < begin ? shared.cursor : shared.end; };
  const uint32_t slots = args.num_slots;
  if (slots <= 4 * kThreads) {
    CountSlots<kThreads, 4>(args.ids, args.num_experts, 0, slots, shared.invalid, histogram);
  } else {
    CountSlots<kThreads, 16>(args.ids, args.num_experts, 0, slots, shared.invalid, histogram);
  }
}

// Marks the padding rows with -1, divided among the blocks. `cursor` holds the experts' offsets.
template <int NumExperts>
__device__ void MarkPadding(const DigestArgs& args, int used, PlaceStorage<NumExperts>& shared) {
  constexpr int kThreads = kThreadsFor<NumExperts>;
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
#pragma unroll 1
  for (uint32_t row = used + thread; row < args.max_rows; row += threads) {
    args.expert_indices[row] = -1;
  }
  if (args.alignment == 1 && !args.pad_to_capacity && !args.expert_rows) return;
  __syncthreads();
#pragma unroll 1
  for (int e = thread / kWarpSize; e < args.num_experts; e += threads / kWarpSize) {
    const int next = e + 1 < args.num_experts ? shared.cursor[e + 1] : used;
#pragma unroll 1
    for (uint32_t row = shared.end[e] + thread % kWarpSize; row < next; row += kWarpSize) {
      args.expert_indices[row] = -1;
    }
  }
  __syncthreads();
}

// Turns the counts in `cursor` and `end` into rows. Returns the rows needed.
template <int NumExperts>
__device__ uint32_t LayOutExperts(const DigestArgs& args, PlaceStorage<NumExperts>& shared) {
  constexpr int kThreads = kThreadsFor<NumExperts>;
  constexpr int kItems = Tile<NumExperts>::kExpertsPerThread;
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;

  uint32_t rows[kItems], starts[kItems], rows_needed;
  int counts[kItems], taken[kItems];  // of all blocks, and of earlier ones
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int e = threadIdx.x * kItems + i;
    taken[i] = e < args.num_experts ? shared.cursor[e] : 0;
    counts[i] = e < args.num_experts ? taken[i] + shared.end[e] : 0;
    rows[i] = e < args.num_experts ? args.RowsFor(e, counts[i]) : 0;
  }
  Scan(scan_storage).ExclusiveScan(rows, starts, 0u, AddRows{}, rows_needed);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int e = threadIdx.x * kItems + i;
    if (e >= args.num_experts) break;
    const ExpertSpan span = args.SpanOf(counts[i], starts[i], rows[i]);
    taken[i] = Min(taken[i], span.kept);
    shared.cursor[e] = span.offset;
    shared.end[e] = span.offset + span.kept;
    if (blockIdx.x > 0) continue;
    args.counts[e] = span.kept;
    if (args.mails_counts) args.mailbox->counts[e] = span.kept;
    if (args.offsets) args.offsets[e] = span.offset;
    if (span.dropped > 0) atomicAdd(&shared.num_dropped, span.dropped);
    if (span.overflow > 0) atomicAdd(&shared.num_overflow, span.overflow);
  }
  if (args.expert_indices) MarkPadding(args, args.Clip(rows_needed), shared);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int e = threadIdx.x * kItems + i;
    if (e < args.num_experts) shared.cursor[e] += taken[i];
  }
  __syncthreads();
  return rows_needed;
}

template <int NumExperts>
__device__ void WriteStatus(const DigestArgs& args, uint32_t rows_needed,
                            const PlaceStorage<NumExperts>& shared) {
  DigestStatus status{rows_needed, shared.num_overflow, shared.invalid.count, 0, 0};
  if (status.num_invalid > 0) {
    status.first_invalid_slot = shared.invalid.first_slot;
    status.first_invalid_id = args.ids[shared.invalid.first_slot];
  }
  if (args.mailbox) args.mailbox->status = status;
  if (args.mails_counts) args.mailbox->counts[args.num_experts] = shared.num_dropped;
  if (args.status) *args.status = status;
  if (args.num_dropped) *args.num_dropped = shared.num_dropped;
  if (args.offsets) args.offsets[args.num_experts] = args.Clip(rows_needed);
}

template <int NumExperts>
__global__ void __launch_bounds__(kThreadsFor<NumExperts>, 1)
    PlaceKernel(DigestArgs args, uint32_t block_slots, int rounds, Table table) {
  using Storage = PlaceStorage<NumExperts>;
  constexpr int kThreads = kThreadsFor<NumExperts>;
  extern __shared__ int4 dynamic_shared[];
  Storage& shared = *reinterpret_cast<Storage*>(dynamic_shared);
  const uint32_t begin = blockIdx.x * block_slots;
  Tile<NumExperts> tile{Min(begin + block_slots, args.num_slots), rounds};
  if (!table.counts) PrefetchIds(args.ids, begin, tile.end);
  tile.Clear(shared);
  ForEachExpert<NumExperts>([&](int e) { shared.cursor[e] = shared.end[e] = 0; });
  if (threadIdx.x == 0) {
    shared.num_dropped = shared.num_overflow = 0;
    shared.invalid = {0, UINT32_MAX};
  }
  __syncthreads();

  // After CountKernel has started the ids are final, so the first tile is ranked while it runs.
  if (!table.counts) WaitForPriorKernel();
  ReleaseNextKernel();
  tile.Load(args, begin);
  if (!table.counts) CountAll(args, begin, shared);
  tile.Rank(args, shared);
  if (table.counts) {
    WaitForPriorKernel();
    SumTable(table, shared);
    __syncthreads();
  }
  const uint32_t rows_needed = LayOutExperts(args, shared);
  if (blockIdx.x == 0 && threadIdx.x == kThreads - 1) WriteStatus(args, rows_needed, shared);
  tile.WriteRows(args, shared);

  const int tile_slots = Storage::kRankWarps * kWarpSize * rounds;
#pragma unroll 1
  for (uint32_t at = begin + tile_slots; at < tile.end; at += tile_slots) {
    tile.Load(args, at);
    __syncthreads();
    tile.AdvanceCursors(shared);
    tile.Clear(shared);
    tile.Rank(args, shared);
    __syncthreads();
    tile.WriteRows(args, shared);
  }
}

template <int NumExperts>
void LaunchDigest(const CudaContext& ctx, const DigestArgs& args) {
  constexpr int kThreads = kThreadsFor<NumExperts>;
  constexpr int kRoundSlots = PlaceStorage<NumExperts>::kRankWarps * kWarpSize;
  const bool counts_first =
      args.num_slots > (args.mailbox ? kMaxAwaitedSlotsWithoutTable : kMaxSlotsWithoutTable);
  int64_t blocks = CeilDiv(args.num_slots, counts_first ? 512 : kRoundSlots);
  // More blocks rank fewer slots each, but each reads a longer table.
  if (counts_first) blocks = Min<int64_t>(blocks, std::sqrt(64.0 * args.num_slots / NumExperts));
  blocks = Max<int64_t>(LoopingBlocks(ctx, Min<int64_t>(blocks, kMaxBlocks)), 1);
  const int64_t block_rounds = Max<int64_t>(CeilDiv(args.num_slots, blocks * kRoundSlots), 1);
  const auto block_slots = static_cast<uint32_t>(block_rounds * kRoundSlots);
  blocks = Max<int64_t>(CeilDiv(args.num_slots, block_slots), 1);

  Table table{};
  if (counts_first) {
    table.counts = ctx.Scratch<int>(blocks * (NumExperts + sizeof(InvalidIds) / sizeof(int)));
    table.invalid = reinterpret_cast<InvalidIds*>(table.counts + blocks * NumExperts);
    Launch(ctx, CountKernel<NumExperts>, {blocks, kThreads}, args, block_slots, table);
  }
  const int rounds = static_cast<int>(Min<int64_t>(block_rounds, kMaxRounds));
  Launch(ctx, PlaceKernel<NumExperts>, {blocks, kThreads, sizeof(PlaceStorage<NumExperts>)}, args,
         block_slots, rounds, table);
}

}  // namespace

void Digest(const CudaContext& ctx, const DigestArgs& args) {
  VisitBucket<8, 16, 32, 64, 128, 256, 512, 1024, kMaxExperts>(
      args.num_experts, [&](auto bucket) { LaunchDigest<decltype(bucket)::value>(ctx, args); });
}

}  // namespace pmd
