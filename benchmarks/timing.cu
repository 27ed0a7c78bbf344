// The GPU's clock, and the copy kernel whose bandwidth sets the floor.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr size_t kBytes = size_t{1} << 30;
constexpr int kThreads = 256;
cudaEvent_t started, stopped;

void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "the benchmark's clock failed: %s\n", cudaGetErrorString(error));
  std::abort();
}

__global__ void Scramble(uint4* words) {
  const unsigned i = blockIdx.x * kThreads + threadIdx.x;
  words[i] = {i * 2654435761u, i * 2246822519u, i * 3266489917u, i * 668265263u};
}

__global__ void Copy(const uint4* from, uint4* to) {
  const unsigned i = blockIdx.x * kThreads + threadIdx.x;
  to[i] = from[i];
}

}  // namespace

extern "C" {

void synchronize() { Check(cudaDeviceSynchronize()); }

void start_clock(cudaStream_t stream) {
  if (!started) {
    Check(cudaEventCreate(&started));
    Check(cudaEventCreate(&stopped));
  }
  Check(cudaEventRecord(started, stream));
}

float stop_clock(cudaStream_t stream) {
  float ms;
  Check(cudaEventRecord(stopped, stream));
  Check(cudaEventSynchronize(stopped));
  Check(cudaEventElapsedTime(&ms, started, stopped));
  return ms;
}

float copy_gibibyte_ms() {
  constexpr int kBlocks = kBytes / sizeof(uint4) / kThreads, kRounds = 11, kCopies = 4;
  uint4 *from, *to;
  Check(cudaMalloc(&from, kBytes));
  Check(cudaMalloc(&to, kBytes));
  Scramble<<<kBlocks, kThreads>>>(from);
  float times[kRounds];
  for (float& time : times) {
    Copy<<<kBlocks, kThreads>>>(from, to);
    start_clock(nullptr);
    for (int i = 0; i < kCopies; ++i) Copy<<<kBlocks, kThreads>>>(from, to);
    time = stop_clock(nullptr) / kCopies;
  }
  Check(cudaGetLastError());
  Check(cudaFree(from));
  Check(cudaFree(to));
  std::sort(times, times + kRounds);
  return times[kRounds / 2];
}
}
