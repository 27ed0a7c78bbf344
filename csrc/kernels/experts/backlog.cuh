// How the Hopper kernel hides an epilogue behind the next tile's products.
#pragma once

#include "kernels/common/hopper_ptx.cuh"
#include "kernels/experts/epilogues.cuh"

namespace pmd {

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
struct Backlog {
  static constexpr int kChunks = kSlabs * Epilogue::kChunks, kPairsPerSlab = kSlabColumns / 4;

  Slab first{};
  int next = kChunks;
  uint32_t second[kPairsPerSlab];
  typename Epilogue::Loaded loaded;

  __device__ static Slab SlabAt(Slab slab, int number) {
    const int skipped = number * (Epilogue::kPairs ? kSlabColumns / 2 : kSlabColumns);
    slab.column += skipped, slab.width -= skipped;
    return slab;
  }

  // All earlier chunks must have been written.
  template <typename Job>
  __device__ __forceinline__ void Take(const Job& job, const Slab& slab, const float* sums) {
    first = slab, next = 0;
    loaded = job.epilogue.Load(first, 0);
#pragma unroll
    for (int number = 0; number < kSlabs; ++number, sums += 2 * kPairsPerSlab) {
#pragma unroll
      for (int i = 0; i < kPairsPerSlab; ++i) {
        second[i] = NarrowPair<T>(sums[2 * i], sums[2 * i + 1]);
      }
      if (number == 0) Fill(first, second);
    }
  }

  template <typename Job>
  __device__ __forceinline__ void Write(const Job& job, int count) {
    constexpr unsigned kEach = Epilogue::kChunks;
#pragma unroll 1
    for (const int end = Min(next + count, kChunks); next < end;) {
      if (kSlabs > 1 && next == kEach) Fill(first, second);
      // The next chunk loads during this one, since the wait for the next stage waits for it too.
      const auto ready = loaded;
      const unsigned chunk = next++;
      if (next < kChunks) loaded = job.epilogue.Load(SlabAt(first, next / kEach), next % kEach);
      job.epilogue.template Write<T>(job.product, job.schedule, SlabAt(first, chunk / kEach),
                                     chunk % kEach, ready);
    }
  }
};

}  // namespace pmd
