// How the blocks of a Hopper product share its tiles.
//
// Blocks work in teams: a cluster of two, or a block alone. A team takes a turn, which is one tile
// for each block. Its first warp claims the next turn from a counter shortly before it is needed,
// and passes the tiles to all warps through shared memory. So uneven tiles even out, and tiles that
// share an operand start at nearly the same time. Which block takes a tile changes no result.
#pragma once

#include "kernels/common/ring.cuh"
#include "kernels/experts/product.h"

namespace pmd {

// The queue's places in shared memory. Each has a TilePlace, and then two barriers like a stage's.
constexpr int kQueueDepth = 4, kQueueBytes = 32 * kQueueDepth;

struct Turn {
  Tile tile;
  bool exists;
  bool shares_b;  // the team's tiles have the same panels of B
};

template <Form kForm, typename Job>
class TileQueue {
 public:
  // The whole block calls this, and then waits for the rest of its team.
  __device__ TileQueue(const Job& job, uint32_t address) : job_(job), address_(address) {
    if (threadIdx.x < kQueueDepth) {
      InitBarrier(address + 32 * threadIdx.x + kFull, 1);
      InitBarrier(address + 32 * threadIdx.x + kEmpty, blockDim.x / kWarpSize * job.team);
    }
  }

  __device__ uint32_t Member() const { return blockIdx.x & (job_.team - 1); }
  __device__ bool IsLeader(int warp) const { return warp == 0 && Member() == 0; }

  // Waits for this block's next tile. Each warp calls it once for each turn.
  __device__ __forceinline__ Turn Next() {
    WaitForPhase(Slot() + kFull, Parity());
    // Lane 0 alone reads the slot, since its arrival orders only its own reads before the refill.
    const uint4 words = threadIdx.x % kWarpSize == 0 ? LoadShared16(Slot()) : uint4{};
    const auto uniform = [](uint32_t word) -> int { return __shfl_sync(kAllLanes, word, 0); };
    const int expert = uniform(words.x);
    const TilePlace place{expert & ~kShares, uniform(words.y), uniform(words.z),
                          static_cast<uint32_t>(uniform(words.w))};
    if (threadIdx.x % kWarpSize == 0) ArriveInBlock(Slot() + kEmpty, 0);
    ++taken_;
    return {job_.tiling.template At<kForm>(job_.product, place), expert >= 0,
            (expert & kShares) != 0};
  }

  // The leading warp calls these two: before its first turn, and after each.
  __device__ __forceinline__ void PublishFirst() {
    count_ = job_.tiling.Count(kForm, job_.schedule);
    Publish(blockIdx.x >> (job_.team - 1));
  }
  __device__ __forceinline__ void PublishNext() {
    Claim();
    Publish((gridDim.x >> (job_.team - 1)) + __shfl_sync(kAllLanes, ticket_, 0));
    has_ticket_ = false;
  }

  // Asks for the next turn, and does not wait for the answer. A ticket is drawn in each turn, so
  // the last one takes the counter back to 0.
  __device__ __forceinline__ void Claim() {
    if (!has_ticket_ && threadIdx.x == 0) {
      asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(ticket_)
                   : "l"(job_.schedule.tickets + job_.product.overlaps),
                     "r"((count_ - 1) >> (job_.team - 1)));
    }
    has_ticket_ = true;
  }

 private:
  static constexpr int kFull = 16, kEmpty = 24, kShares = 1 << 30;

  __device__ uint32_t Slot() const { return address_ + 32 * (taken_ % kQueueDepth); }
  __device__ uint32_t Parity() const { return taken_ / kQueueDepth % 2; }

  // Lane m locates the tile of member m. One left without a tile gets its partner's, with no rows.
  __device__ __forceinline__ void Publish(uint32_t turn) const {
    const uint32_t first = turn * job_.team, index = first + (threadIdx.x & (job_.team - 1));
    TilePlace place{-1};
    if (first < count_) {
      place = job_.tiling.template Locate<kForm>(job_.schedule, Min(index, count_ - 1), count_);
      if (index == count_) place.count = 0;
      const bool same_expert = place.expert == __shfl_xor_sync(kAllLanes, place.expert, 1);
      const bool same_number = place.number == __shfl_xor_sync(kAllLanes, place.number, 1);
      if (job_.team > 1 && same_expert && (same_number || kForm == Form::kWeights)) {
        place.expert |= kShares;
      }
    }
    WaitForPhase(Slot() + kEmpty, Parity() ^ 1);
    if (job_.team > 1) {
      if (threadIdx.x < 2) SendToBlock(BitCast<uint4>(place), Slot(), Slot() + kFull, threadIdx.x);
    } else if (threadIdx.x == 0) {
      StoreShared16(Slot(), BitCast<uint4>(place));
      Arrive(Slot() + kFull);
    }
    __syncwarp();
  }

  const Job& job_;
  uint32_t address_, taken_ = 0;
  uint32_t count_ = 0, ticket_ = 0;  // only the leading warp uses these
  bool has_ticket_ = false;
};

}  // namespace pmd
