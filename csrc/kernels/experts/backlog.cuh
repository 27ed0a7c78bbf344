// How the Hopper kernel hides an epilogue behind the next tile's products.
#pragma once

#include "kernels/common/hopper_ptx.cuh"
#include "kernels/experts/epilogues.cuh"

namespace pmd {

// TMA writes each slab of plain sums that has all its rows. compute-sanitizer's initcheck does not
// see those writes, so it needs a build without them.
#ifdef PMD_NO_TMA_STORES
template <typename Epilogue>
constexpr bool kStoresByTma = false;
#else
template <typename Epilogue>
constexpr bool kStoresByTma = std::is_same_v<Epilogue, StoreSums>;
#endif

// `pairs` are a lane's rounded sums, in wgmma's order.
__device__ __forceinline__ void Fill(const Slab& slab, const uint32_t* pairs) {
  const int lane = threadIdx.x % kWarpSize;
  __syncwarp();  // every lane has read what was here
#pragma unroll
  for (int j = 0; j < kSlabColumns / 16; ++j, pairs += 4) {
    StoreMatrices(slab.AddressOf(lane % 16, 2 * j + lane / 16),
                  {pairs[0], pairs[1], pairs[2], pairs[3]});
  }
  __syncwarp();
}

// A warp's rounded sums of its last tile. It writes them a chunk at a time while the tensor cores
// multiply the next tile. The first slab waits in shared memory, and a second one in registers.
template <typename T, typename Epilogue, int kSlabs>
class Backlog {
 public:
  using Loaded = typename Epilogue::Loaded;
  static constexpr int kChunks = kSlabs * Epilogue::kChunks;

  __device__ static Slab SlabAt(Slab slab, int number) {
    const int skipped = number * (Epilogue::kPairs ? kSlabColumns / 2 : kSlabColumns);
    slab.column += skipped, slab.width -= skipped;
    return slab;
  }

  // All earlier chunks must have been written.
  __device__ __forceinline__ void Take(const Slab& slab, const float* sums) {
    first_ = slab, next_ = 0;
#pragma unroll
    for (int number = 0; number < kSlabs; ++number, sums += 2 * kPairsPerSlab) {
#pragma unroll
      for (int i = 0; i < kPairsPerSlab; ++i) {
        second_[i] = NarrowPair<T>(sums[2 * i], sums[2 * i + 1]);
      }
      if (number == 0) Open();
    }
  }

  // What the next `count` chunks start with. Use it within the same step: the compiler would wait
  // for it before the next.
  template <typename Job>
  __device__ __forceinline__ Loaded Load(const Job& job, int count) const {
    if (count == 0 || next_ == kChunks) return {};
    return job.epilogue.Load(SlabAt(first_, next_ / kEach), next_ % kEach);
  }

  template <typename Job>
  __device__ __forceinline__ void Write(const Job& job, int count, Loaded loaded) {
#pragma unroll 1
    for (const int end = Min(next_ + count, kChunks); next_ < end;) {
      if (kSlabs > 1 && next_ == kEach) Open();
      const Slab slab = SlabAt(first_, next_ / kEach);
      if (kStoresByTma<Epilogue> && job.has_out_map && slab.height >= kSlabRows) {
        Store(job.out_map, slab);
        next_ += kEach;
        continue;
      }
      const unsigned chunk = next_++;
      const Loaded ahead = Load(job, end - next_);
      job.epilogue.template Write<T>(job.product, job.schedule, slab, chunk % kEach, loaded);
      loaded = ahead;
    }
  }

  template <typename Job>
  __device__ __forceinline__ void WriteAll(const Job& job) {
    Write(job, kChunks, Load(job, kChunks));
  }

 private:
  static constexpr unsigned kEach = Epilogue::kChunks;
  static constexpr int kPairsPerSlab = kSlabColumns / 4;

  // Moves a slab from the registers to shared memory.
  __device__ __forceinline__ void Open() const {
    if (kStoresByTma<Epilogue>) AwaitPanelsRead();
    Fill(first_, second_);
  }

  __device__ __forceinline__ static void Store(const CUtensorMap& map, const Slab& slab) {
    FenceSharedForAsyncProxy();
    __syncwarp();
    if (!IsElected()) return;
    StorePanel(map, slab.row, slab.column, slab.AddressOf(0, 0));
    StorePanel(map, slab.row, slab.column + kPanelSide, slab.AddressOf(0, 8));
  }

  Slab first_{};
  int next_ = kChunks;
  uint32_t second_[kPairsPerSlab];
};

}  // namespace pmd
