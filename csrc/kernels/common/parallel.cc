#include "kernels/common/parallel.h"

#include <sched.h>
#include <sys/mman.h>

#include <cstdlib>
#include <future>
#include <vector>

namespace pmd {
namespace {

constexpr int64_t kBytesPerThread = 1 << 20;
constexpr int kDefaultMaxThreads = 16;

// Paddle sets OMP_NUM_THREADS to 1 on import, so that variable says nothing about the user's wish.
int MaxThreads() {
  const char* asked = std::getenv("PADDLE_MOE_DISPATCH_THREADS");
  if (asked && std::atoi(asked) > 0) return std::atoi(asked);
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return kDefaultMaxThreads;
  return Min(CPU_COUNT(&cores), kDefaultMaxThreads);
}

}  // namespace

int ThreadsFor(int64_t bytes) {
  if (bytes < 2 * kBytesPerThread) return 1;
  return static_cast<int>(Min<int64_t>(bytes / kBytesPerThread, MaxThreads()));
}

void RunParts(int parts, const std::function<void(int)>& body) {
  std::vector<std::future<void>> others;
  for (int part = 1; part < parts; ++part) {
    // A part that gets no thread runs in get().
    others.push_back(std::async(std::launch::async | std::launch::deferred, std::cref(body), part));
  }
  if (parts > 0) body(0);
  for (auto& other : others) other.get();
}

void PrepareOutput(void* data, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<int64_t>(data);
  const int64_t begin = RoundUp(address, kHugePage),
                end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace pmd
