// The quantising scatter. A warp loads one chunk of a token's columns once, quantises it in
// registers, and stores it to each of the token's rows. Eight lanes share a block of 128 columns.
#include "kernels/quantize/quantize.h"

#include <algorithm>

#include "kernels/common/slots.cuh"
#include "kernels/gather/pack.cuh"
#include "kernels/quantize/rounding.h"

namespace pmd {
namespace {

constexpr int kLaneColumns = 16;
constexpr int kLanesPerScale = kColumnsPerScale / kLaneColumns;
constexpr int kStripColumns = kWarpSize * kLaneColumns;
// The strips in a chunk of the fast kernel. With two, a warp's scales are 32 bytes, like a sector.
constexpr int kFastStrips = 2;
constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// Brings the tokens into L2 a wave at a time, since DRAM loses bandwidth each time it switches
// between reads and writes. The first wave is fetched while the digest runs and DRAM is idle.
// After that, the first thread blocks of each wave fetch the next one, a piece each.
struct ReadAhead {
  static constexpr int kBlocksPerPiece = 4, kWaveBytesPerSm = 48 << 10;

  uint32_t wave_pieces;  // 0 turns it off
  uint32_t piece_bytes;
  int64_t total_bytes;

  static ReadAhead Of(int num_sms, int64_t num_tokens, int64_t token_bytes, uint32_t chunks) {
    const uint32_t piece_bytes = RoundUp(token_bytes * kWarps * kBlocksPerPiece / chunks, 16);
    const uint32_t wave_pieces = CeilDiv(num_sms * kWaveBytesPerSm, piece_bytes);
    return {wave_pieces, piece_bytes, num_tokens * token_bytes};
  }

  __device__ void Early(const void* tokens) const {
    if (threadIdx.x == 0 && blockIdx.x < wave_pieces) Fetch(tokens, blockIdx.x);
  }
  __device__ void Next(const void* tokens) const {
    if (threadIdx.x != 0 || wave_pieces == 0) return;
    const uint32_t wave = blockIdx.x / (wave_pieces * kBlocksPerPiece);
    const uint32_t in_wave = blockIdx.x - wave * wave_pieces * kBlocksPerPiece;
    const uint32_t piece = (wave + 1) * wave_pieces + in_wave;
    if (in_wave < wave_pieces) Fetch(tokens, piece);
  }

 private:
  __device__ void Fetch(const void* tokens, uint32_t piece) const {
    const int64_t at = int64_t{piece} * piece_bytes;
    if (at >= total_bytes) return;
    BulkPrefetchToL2(static_cast<const char*>(tokens) + at,
                     Min<int64_t>(piece_bytes, total_bytes - at));
  }
};

struct Layout {
  uint32_t row_chunks;
  WarpTasks tasks;  // one more chunk if there are side planes
  PaddingShare padding;
  ReadAhead ahead;
};

// The fast kernel is launched only where its sizes fit 32 bits. Telling the compiler so spares it
// half of the arithmetic on addresses.
template <bool kGeneral>
__device__ __forceinline__ auto Size(int64_t size) {
  return static_cast<std::conditional_t<kGeneral, int64_t, uint32_t>>(size);
}

// A lane's columns, as they were loaded. Those past the row's end are zeros.
template <typename T, bool kAligned>
__device__ __forceinline__ Pack<T, kLaneColumns> LoadColumns(const T* from, int count) {
  Pack<T, kLaneColumns> pack{};
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < sizeof(pack) / 16; ++i) {
      if (count == 0) continue;
      // A streaming load frees its L2 line for the next wave's tokens.
      const uint4 words = __ldcs(reinterpret_cast<const uint4*>(from) + i);
      memcpy(pack.words + 4 * i, &words, 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      const T element = i < count ? from[i] : T{};
      memcpy(reinterpret_cast<char*>(pack.words) + i * sizeof(T), &element, sizeof(T));
    }
  }
  return pack;
}

// The largest MagnitudeBits in this lane's block. The whole warp calls it.
__device__ __forceinline__ uint32_t PeakOfBlock(const float (&values)[kLaneColumns]) {
  uint32_t bits = PeakOf(values);
#pragma unroll
  for (int step = kLanesPerScale / 2; step > 0; step /= 2) {
    bits = Max(bits, __shfl_xor_sync(kAllLanes, bits, step));
  }
  return bits;
}

// A lane's part of a quantised row.
struct Quantized {
  uint32_t codes[kLaneColumns / 4];
  float scale;

  template <typename T>
  __device__ static Quantized Of(const Pack<T, kLaneColumns>& pack, bool power_of_two) {
    float values[kLaneColumns];
    pack.WidenTo(values);
    Quantized result;
    result.scale = ScaleOf(PeakOfBlock(values), power_of_two);
    const Divisor scale = Divisor::Of(result.scale);
#pragma unroll
    for (int i = 0; i < kLaneColumns; i += 4) result.codes[i / 4] = FourE4M3(values + i, scale);
    return result;
  }

  template <bool kAligned>
  __device__ void StoreCodes(char* to, int count) const {
    if constexpr (kAligned) {
      // Streaming stores leave L2 to the prefetched tokens.
      const uint4 words{codes[0], codes[1], codes[2], codes[3]};
      if (count > 0) __stcs(reinterpret_cast<uint4*>(to), words);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        if (i < count) to[i] = static_cast<char>(codes[i / 4] >> (i % 4 * 8));
      }
    }
  }
};

// The rows that one warp writes: its token's, and its share of the padding. Making this issues the
// loads. Only the `kGeneral` form takes more than 32 slots, or the peer transport's map.
template <bool kGeneral>
class Targets {
 public:
  // There are fewer than 2^31 slots and rows. The token is past the last one if its warp only
  // zeroes padding.
  __device__ Targets(const RowMap& map, PaddingShare padding, uint32_t token, uint32_t lane)
      : map_(map), token_(token), lane_(lane), checked_row_(token * padding.rows + lane) {
    const bool has_slot = HasToken() && lane < static_cast<uint32_t>(map.top_k);
    if (has_slot) first_ = map.rows ? map.rows[token * map.top_k + lane] : token;
    if (lane < padding.rows && checked_row_ < static_cast<uint32_t>(map.num_rows)) {
      checked_expert_ = map.expert_indices[checked_row_];
    }
  }

  __device__ bool HasToken() const { return token_ < static_cast<uint32_t>(map_.num_tokens); }

  template <typename Body>
  __device__ void ForEachOfToken(Body body) const {
    ForEachRow(CheckedRow(map_, first_), body);
    for (int k = kWarpSize; kGeneral && k < map_.top_k; k += kWarpSize) {
      ForEachRow(CheckedRow(map_, LoadSlot(map_, token_, k + lane_)), body);
    }
  }
  template <typename Body>
  __device__ void ForEachOfPadding(Body body) const {
    ForEachRow(checked_expert_ < 0 ? static_cast<int>(checked_row_) : -1, body);
  }

  __device__ int64_t OffsetOf(uint32_t row, int64_t stride) const {
    return kGeneral ? map_.peer.OffsetOf(row, stride) : uint64_t{row} * Size<false>(stride);
  }

 private:
  const RowMap& map_;
  uint32_t token_, lane_, checked_row_;
  int first_ = -1, checked_expert_ = 0;
};

// Side planes have a few bytes for each slot, so a lane moves one byte at a time.
template <bool kGeneral>
__device__ __forceinline__ void CopySide(const Plane& side, const Targets<kGeneral>& targets,
                                         int64_t token, uint32_t lane) {
  for (int64_t first = 0; first < side.bytes; first += kWarpSize) {
    const int64_t at = first + lane;
    const bool is_mine = at < side.bytes;
    char byte = is_mine && targets.HasToken() ? side.from[token * side.from_stride + at] : 0;
    const auto store = [&](int row, int) {
      if (is_mine) side.to[targets.OffsetOf(row, side.to_stride) + at] = byte;
    };
    targets.ForEachOfToken(store);
    byte = 0;
    targets.ForEachOfPadding(store);
  }
}

template <typename T, bool kAligned, bool kGeneral>
__device__ __forceinline__ void QuantizeTask(const QuantizeArgs& args, const RowMap& map,
                                             const Layout& layout, PaddingShare padding,
                                             WarpTask task) {
  constexpr int kStrips = kGeneral ? 1 : kFastStrips;
  const uint32_t token = task.token, lane = threadIdx.x % kWarpSize;
  const auto hidden = Size<kGeneral>(args.hidden);
  const auto left = Size<kGeneral>(task.chunk) * kStrips * kStripColumns;
  const auto first = left + lane * kLaneColumns;
  const Targets<kGeneral> targets(map, padding, token, lane);
  const T* from = static_cast<const T*>(args.x.data) + (uint64_t{token} * hidden + first);
  int counts[kStrips];
  Pack<T, kLaneColumns> packs[kStrips];
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    const auto column = first + i * kStripColumns;
    const int most = kAligned ? kLaneColumns : Min<int64_t>(hidden - column, kLaneColumns);
    counts[i] = column < hidden ? most : 0;
    packs[i] =
        LoadColumns<T, kAligned>(from + i * kStripColumns, targets.HasToken() ? counts[i] : 0);
  }
  if (!kGeneral) layout.ahead.Next(args.x.data);
  if (task.chunk == layout.row_chunks) {
#pragma unroll
    for (const Plane& side : args.sides) CopySide(side, targets, token, lane);
    return;
  }

  // Of the lanes that share blocks, the i-th writes strip i's scale. So one store writes them all.
  const uint32_t own_strip = lane % kLanesPerScale;
  const auto own_block = (first + own_strip * kStripColumns) / kColumnsPerScale;
  const bool has_scale = own_strip < kStrips && own_block * kColumnsPerScale < hidden;
  Quantized parts[kStrips];
  float scale = 0;
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    parts[i] = Quantized::Of(packs[i], args.power_of_two);
    if (i == 0 || i == own_strip) scale = parts[i].scale;
  }
  char* const first_code = args.rows.data + first;
  char* const first_scale = args.scales.data + own_block * sizeof(float);
  const auto store = [&](int row, int) {
    char* codes = first_code + targets.OffsetOf(row, args.rows.stride);
    auto* scales =
        reinterpret_cast<float*>(first_scale + targets.OffsetOf(row, args.scales.stride));
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      parts[i].template StoreCodes<kAligned>(codes + i * kStripColumns, counts[i]);
    }
    if (has_scale && !kGeneral) __stcs(scales, scale);
    // Half a sector should stay in L2 until another warp has filled it.
    if (has_scale && kGeneral) *scales = scale;
  };
  targets.ForEachOfToken(store);
#pragma unroll
  for (Quantized& part : parts) part = {};
  scale = 0;
  targets.ForEachOfPadding(store);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) QuantizeKernel(QuantizeArgs args, Layout layout) {
  const WarpTask task = layout.tasks.At(blockIdx.x * kWarps + threadIdx.x / kWarpSize);
  if (Size<false>(task.token) >= Size<false>(layout.padding.workers)) return;
  layout.ahead.Early(args.x.data);
  WaitForPriorKernel();
  ReleaseNextKernel();
  QuantizeTask<T, true, false>(args, args.map, layout, layout.padding, task);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxLoopingThreads, 2)
    GeneralQuantizeKernel(QuantizeArgs args, Layout layout) {
  WaitForPriorKernel();
  const RowMap map = args.map.InUse();
  const auto padding = PaddingShare::Among(map.num_tokens, map);
  layout.tasks.ForEach(padding.workers, [&](WarpTask task) {
    QuantizeTask<T, kAligned, true>(args, map, layout, padding, task);
  });
}

Layout LayoutOf(const QuantizeArgs& args, int strips) {
  const uint32_t row_chunks = CeilDiv(args.hidden, strips * kStripColumns);
  const bool has_sides = args.sides[0].bytes > 0 || args.sides[1].bytes > 0;
  return {row_chunks, WarpTasks::Of(row_chunks + has_sides),
          PaddingShare::Among(args.map.num_tokens, args.map)};
}

bool SuitsFastKernel(const QuantizeArgs& args, const Layout& layout) {
  const int64_t largest =
      std::max({layout.padding.workers * layout.tasks.chunks, args.rows.stride, args.scales.stride,
                args.sides[0].to_stride, args.sides[1].to_stride});
  return largest <= INT32_MAX && !args.map.peer && args.map.top_k <= kWarpSize;
}

template <typename T>
void LaunchFast(const CudaContext& ctx, const QuantizeArgs& args, Layout layout) {
  if (const GpuTraits gpu = TraitsOf(ctx); gpu.hopper) {
    layout.ahead = ReadAhead::Of(gpu.num_sms, args.map.num_tokens, args.hidden * sizeof(T),
                                 layout.tasks.chunks);
  }
  const Grid grid{CeilDiv(layout.padding.workers * layout.tasks.chunks, kWarps), kThreads};
  Launch(ctx, QuantizeKernel<T>, grid, args, layout);
}

}  // namespace

void Quantize(const CudaContext& ctx, const QuantizeArgs& args) {
  if (args.map.num_rows == 0) return;
  const bool is_aligned =
      CommonAlignment(args.x.data, args.hidden, args.rows.data, args.rows.stride) == 16;
  VisitFloat(args.x.type, [&](auto element) {
    using T = decltype(element);
    const Layout fast = LayoutOf(args, kFastStrips);
    if (is_aligned && SuitsFastKernel(args, fast)) return LaunchFast<T>(ctx, args, fast);
    const Layout general = LayoutOf(args, 1);
    Launch(ctx, is_aligned ? GeneralQuantizeKernel<T, true> : GeneralQuantizeKernel<T, false>,
           general.tasks.LoopingGrid(ctx, general.padding.workers), args, general);
  });
}

}  // namespace pmd
