// Draws each round's inputs from a hash, and checks its results against the same hash. Every kernel
// first waits a random time, so that the ranks drift apart. The sizes are peer_programs.py's.
#include <cstdint>

struct Tally {
  unsigned long long round, rows, wrong;
};

namespace {

constexpr int kRanks = 8, kTokens = 48, kHidden = 136, kTopK = 4, kExperts = 32;
constexpr int kLocal = kExperts / kRanks;

__device__ uint32_t Hash(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  uint32_t h = a * 0x9e3779b1u ^ b * 0x85ebca6bu ^ c * 0xc2b2ae35u ^ d * 0x27d4eb2fu;
  h = (h ^ h >> 15) * 0x2c1b3c6du;
  h = (h ^ h >> 12) * 0x297a2d39u;
  return h ^ h >> 15;
}

// Some ranks send nothing in a round, and some rounds crowd onto a few experts.
__device__ int ExpertOf(uint32_t round, int rank, int token, int k) {
  if (token >= Hash(round, rank, 1000, 0) % (2 * kTokens)) return -1;
  const uint32_t h = Hash(round, rank, token, k), spread = 1 + Hash(round, 99, 0, 0) % kExperts;
  return h % 7 == 0 ? -1 : static_cast<int>((round + h / 7 % spread) % kExperts);
}

__device__ float ValueOf(uint32_t round, int rank, int token, int column) {
  return Hash(round, rank, token, 100 + column) % 65536;
}

__device__ void Dawdle(uint32_t round, int rank, int step) {
  const uint32_t h = Hash(round, rank, 2000, step);
  const long long until = clock64() + (h % 4 == 0 ? h / 4 % 100000 : 0);
  while (clock64() < until) {
  }
}

__global__ void Draw(int rank, Tally* tally, float* x, int* ids) {
  const uint32_t round = tally->round;
  Dawdle(round, rank, 0);
  for (int i = threadIdx.x; i < kTokens * kHidden; i += blockDim.x) {
    x[i] = ValueOf(round, rank, i / kHidden, i % kHidden);
    if (i < kTokens * kTopK) ids[i] = ExpertOf(round, rank, i / kTopK, i % kTopK);
  }
}

// A block for each local expert lists its slots in order, then compares their rows.
__global__ void CheckRows(int rank, Tally* tally, const float* y, const int* offsets) {
  constexpr int kSlots = kRanks * kTokens * kTopK;
  __shared__ short slots[kSlots];
  __shared__ int count;
  const uint32_t round = tally->round;
  Dawdle(round, rank, 1);
  if (threadIdx.x < 32) {
    int found = 0;
    for (int slot = threadIdx.x; slot < kSlots; slot += 32) {
      const int token = slot / kTopK;
      const bool mine = ExpertOf(round, token / kTokens, token % kTokens, slot % kTopK) ==
                        rank * kLocal + blockIdx.x;
      const unsigned lanes = __ballot_sync(~0u, mine);
      if (mine) slots[found + __popc(lanes & ((1u << threadIdx.x) - 1))] = token;
      found += __popc(lanes);
    }
    count = found;
  }
  __syncthreads();
  const bool counted = count == offsets[blockIdx.x + 1] - offsets[blockIdx.x];
  if (threadIdx.x == 0) atomicAdd(counted ? &tally->rows : &tally->wrong, counted ? count : 1);
  for (int i = threadIdx.x; counted && i < count * kHidden; i += blockDim.x) {
    const int token = slots[i / kHidden];
    const float expected = ValueOf(round, token / kTokens, token % kTokens, i % kHidden);
    if (y[offsets[blockIdx.x] * kHidden + i] != expected) atomicAdd(&tally->wrong, 1);
  }
}

__global__ void CheckSums(int rank, Tally* tally, const float* out) {
  const uint32_t round = tally->round;
  Dawdle(round, rank, 2);
  for (int i = threadIdx.x; i < kTokens * kHidden; i += blockDim.x) {
    int slots = 0;
    for (int k = 0; k < kTopK; ++k) slots += ExpertOf(round, rank, i / kHidden, k) >= 0;
    if (out[i] != slots * ValueOf(round, rank, i / kHidden, i % kHidden))
      atomicAdd(&tally->wrong, 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) ++tally->round;
}

}  // namespace

extern "C" {

int draw(int rank, cudaStream_t stream, Tally* tally, float* x, int* ids) {
  Draw<<<1, 512, 0, stream>>>(rank, tally, x, ids);
  return cudaGetLastError();
}

int check_rows(int rank, cudaStream_t stream, Tally* tally, const float* y, const int* offsets) {
  CheckRows<<<kLocal, 512, 0, stream>>>(rank, tally, y, offsets);
  return cudaGetLastError();
}

int check_sums(int rank, cudaStream_t stream, Tally* tally, const float* out) {
  CheckSums<<<1, 512, 0, stream>>>(rank, tally, out);
  return cudaGetLastError();
}
}
