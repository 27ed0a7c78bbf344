// The scatter. A warp loads one chunk of a token's columns once, and stores it to each of its rows.
#include "kernels/scatter/scatter.h"

#include "kernels/common/ptx.cuh"
#include "kernels/common/slots.cuh"

namespace pmd {
namespace {

// kFew is for inputs that give each SM some work but fill at most one wave of blocks. There, fewer
// and larger blocks are faster.
template <typename Word, int TopK, bool kFew = false>
struct Tuning {
  static constexpr int kThreads = kFew ? 256 : 128;
  static constexpr int kWarps = kThreads / kWarpSize;
  // Each warp moves more bytes when words are narrow, top_k is 1, or the loop over slots is long.
  static constexpr int kUnroll =
      (sizeof(Word) != 16 || TopK == kMaxTopK) ? 4 : (TopK == 1 || kFew ? 2 : 1);
  // kWaveThreads is the threads in one wave, for each SM. A streaming load frees its L2 line for
  // the next wave's tokens, so waves can be longer. That helps when a token is written several
  // times.
  static constexpr bool kStreamsTokens = kUnroll == 1;
  static constexpr int kWaveThreads = kStreamsTokens ? 3072 : 2048 / kUnroll;
};

// DRAM loses bandwidth each time it switches between reads and writes. So on Hopper the first
// eighth of each wave of blocks prefetches all the next wave's tokens into L2 in one burst. The
// first wave prefetches its own while the digest still runs.
struct Prefetch {
  static constexpr int kBurst = 8;

  uint32_t wave_blocks;  // 0 turns it off
  uint32_t block_bytes;
  int64_t total_bytes;

  __device__ void FirstWave(const char* tokens) const {
    if (threadIdx.x == 0 && blockIdx.x < wave_blocks / kBurst) Fetch(tokens, blockIdx.x * kBurst);
  }
  __device__ void NextWave(const char* tokens) const {
    if (threadIdx.x != 0 || wave_blocks == 0) return;
    const uint32_t i = blockIdx.x % wave_blocks;
    if (i < wave_blocks / kBurst) Fetch(tokens, blockIdx.x - i + wave_blocks + i * kBurst);
  }

 private:
  __device__ void Fetch(const char* tokens, uint32_t block) const {
    const int64_t at = int64_t{block} * block_bytes;
    if (at >= total_bytes) return;
    BulkPrefetchToL2(tokens + at, Min<int64_t>(kBurst * block_bytes, total_bytes - at));
  }
};

struct Layout {
  uint32_t row_chunks;  // of the main plane
  WarpTasks tasks;      // one more chunk if there are side planes
  bool side_words;      // every side plane is aligned to 4 bytes
  PaddingShare padding;
  Prefetch prefetch;
};

// Copies the words first, first + 32, ... of one plane.
template <typename Word, int kUnroll, bool kStreams, int TopK, bool kPeer, typename Between>
__device__ __forceinline__ void CopyChunk(const RowMap& map, const Plane& plane, int64_t token,
                                          int64_t first, PaddingShare padding, Between between) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t words_left = plane.bytes / static_cast<int64_t>(sizeof(Word)) - first;
  int row = LoadSlot(map, token, lane);
  const int checked_expert = padding.LoadExpert(map, token, lane);
  Word words[kUnroll];
  const Word* from = reinterpret_cast<const Word*>(plane.from + token * plane.from_stride) + first;
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    if (token >= map.num_tokens || u * kWarpSize >= words_left) continue;
    words[u] = kStreams ? __ldcs(from + u * kWarpSize) : from[u * kWarpSize];
  }
  between();

  char* const to = plane.to + first * sizeof(Word);
  const auto store = [&](int row, int) {
    const int64_t at = kPeer ? map.peer.OffsetOf(row, plane.to_stride) : row * plane.to_stride;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      // Streaming stores leave L2 to the prefetched tokens.
      Word* word = reinterpret_cast<Word*>(to + at) + u * kWarpSize;
      if (u * kWarpSize < words_left) __stcs(word, words[u]);
    }
  };
  for (int k = 0; k < SlotsToWalk<TopK>(map); k += kWarpSize) {
    const int next = TopK > kWarpSize ? LoadSlot(map, token, k + kWarpSize + lane) : -1;
    ForEachRow(CheckedRow(map, row), store);
    row = next;
  }
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) words[u] = Word{};
  ForEachRow(padding.PaddingRow(checked_expert, token, lane), store);
}

template <typename Word, int TopK, bool kPeer>
__device__ __forceinline__ void CopySide(const RowMap& map, const Plane& plane, int64_t token,
                                         PaddingShare padding) {
  constexpr int kUnroll = 2;
  for (int64_t at = 0; at * sizeof(Word) < plane.bytes; at += kUnroll * kWarpSize) {
    CopyChunk<Word, kUnroll, false, TopK, kPeer>(map, plane, token, at + threadIdx.x % kWarpSize,
                                                 padding, [] {});
  }
}

template <typename Word, int TopK, bool kFew, bool kHasSides, bool kPeer>
__device__ __forceinline__ void ScatterTask(const ScatterArgs& args, const RowMap& map,
                                            const Layout& layout, PaddingShare padding,
                                            WarpTask task) {
  using Tuned = Tuning<Word, TopK, kFew>;
  const auto prefetch = [&] {
    if (!kPeer) layout.prefetch.NextWave(args.rows.from);
  };
  if (kHasSides && task.chunk == layout.row_chunks) {
    prefetch();
#pragma unroll
    for (const Plane& side : args.sides) {
      if (layout.side_words) {
        CopySide<unsigned, TopK, kPeer>(map, side, task.token, padding);
      } else {
        CopySide<unsigned char, TopK, kPeer>(map, side, task.token, padding);
      }
    }
    return;
  }
  const int64_t first = int64_t{task.chunk} * Tuned::kUnroll * kWarpSize + threadIdx.x % kWarpSize;
  CopyChunk<Word, Tuned::kUnroll, Tuned::kStreamsTokens, TopK, kPeer>(map, args.rows, task.token,
                                                                      first, padding, prefetch);
}

template <typename Word, int TopK, bool kFew, bool kHasSides>
__global__ void __launch_bounds__((Tuning<Word, TopK, kFew>::kThreads))
    ScatterKernel(ScatterArgs args, Layout layout) {
  const WarpTask task = layout.tasks.Mine(Tuning<Word, TopK, kFew>::kWarps);
  if (task.token >= layout.padding.workers) return;
  layout.prefetch.FirstWave(args.rows.from);
  WaitForPriorKernel();
  ReleaseNextKernel();
  ScatterTask<Word, TopK, kFew, kHasSides, false>(args, args.map, layout, layout.padding, task);
}

template <typename Word>
__global__ void __launch_bounds__(kMaxLoopingThreads)
    PeerScatterKernel(ScatterArgs args, Layout layout) {
  WaitForPriorKernel();
  const RowMap map = args.map.InUse();
  const auto padding = PaddingShare::Among(map.num_tokens, map);
  layout.tasks.ForEach(padding.workers, [&](WarpTask task) {
    ScatterTask<Word, kMaxTopK, false, true, true>(args, map, layout, padding, task);
  });
}

template <typename Word, int TopK, bool kFew = false>
void LaunchScatter(const CudaContext& ctx, const ScatterArgs& args) {
  using Tuned = Tuning<Word, TopK, kFew>;
  const GpuTraits gpu = TraitsOf(ctx);
  if constexpr (Tuned::kUnroll == 1) {
    const int64_t words = args.map.num_tokens * args.rows.bytes / sizeof(Word);
    const bool few = gpu.num_sms * 256 < words && words <= gpu.num_sms * 2048;
    if (few) return LaunchScatter<Word, TopK, true>(ctx, args);
  }
  Layout layout{};
  bool has_sides = false;
  layout.side_words = true;
  for (const Plane& side : args.sides) {
    has_sides |= side.bytes > 0;
    layout.side_words &=
        CommonAlignment(side.from, side.to, side.bytes, side.from_stride, side.to_stride) >= 4;
  }
  layout.row_chunks = CeilDiv(args.rows.bytes, sizeof(Word) * Tuned::kUnroll * kWarpSize);
  layout.tasks = WarpTasks::Of(layout.row_chunks + has_sides);
  layout.padding = PaddingShare::Among(args.map.num_tokens, args.map);
  if (args.map.peer) {
    const Grid grid = layout.tasks.LoopingGrid(ctx, layout.padding.workers);
    return Launch(ctx, PeerScatterKernel<Word>, grid, args, layout);
  }

  if (gpu.hopper && Tuned::kUnroll <= 2 && args.map.num_tokens > 0) {
    layout.prefetch.wave_blocks =
        gpu.num_sms * Tuned::kWaveThreads / Tuned::kThreads / Prefetch::kBurst * Prefetch::kBurst;
    layout.prefetch.block_bytes =
        RoundUp(args.rows.from_stride * Tuned::kWarps / layout.tasks.chunks, 2);
    layout.prefetch.total_bytes =
        (args.map.num_tokens - 1) * args.rows.from_stride + args.rows.bytes;
  }
  const Grid grid{CeilDiv(layout.padding.workers * layout.tasks.chunks, Tuned::kWarps),
                  Tuned::kThreads};
  Launch(ctx,
         has_sides ? ScatterKernel<Word, TopK, kFew, true> : ScatterKernel<Word, TopK, kFew, false>,
         grid, args, layout);
}

}  // namespace

void Scatter(const CudaContext& ctx, const ScatterArgs& args) {
  if (args.map.num_rows == 0) return;
  const Plane& rows = args.rows;
  VisitBucket<1, kWarpSize, kMaxTopK>(args.map.peer ? kMaxTopK : args.map.top_k, [&](auto bucket) {
    constexpr int TopK = decltype(bucket)::value;
    switch (CommonAlignment(rows.from, rows.to, rows.bytes, rows.from_stride, rows.to_stride)) {
      case 16:
        return LaunchScatter<uint4, TopK>(ctx, args);
      case 8:
        return LaunchScatter<uint2, TopK>(ctx, args);
      case 4:
        return LaunchScatter<unsigned, TopK>(ctx, args);
      case 2:
        return LaunchScatter<unsigned short, TopK>(ctx, args);
      default:
        return LaunchScatter<unsigned char, TopK>(ctx, args);
    }
  });
}

}  // namespace pmd
