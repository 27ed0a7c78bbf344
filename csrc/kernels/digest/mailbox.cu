// The digest writes its status straight into pinned host memory, which the host polls. A copy or an
// event in the stream would prevent programmatic dependent launch of the next kernel.
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "kernels/common/launch.cuh"
#include "kernels/common/runtime.h"
#include "kernels/digest/digest.h"

namespace pmd {
namespace {

struct PinnedMailbox {
  Mailbox* mailbox = nullptr;
  bool awaited = false;  // a call that failed between its digest and its read leaves this set
  ~PinnedMailbox() {
    if (mailbox) cudaFreeHost(mailbox);
  }
};
thread_local PinnedMailbox pinned;

int CountsMailed(const DigestArgs& args) { return args.mails_counts ? args.num_experts + 1 : 0; }

template <typename T>
bool AllWritten(const volatile T* fields, int count) {
  for (int i = 0; i < count; ++i) {
    if (fields[i] == -1) return false;
  }
  return true;
}

// Fields may land in any order, so each one is checked.
bool HasArrived(const DigestArgs& args) {
  return AllWritten(reinterpret_cast<const int64_t*>(&args.mailbox->status), kDigestStatusFields) &&
         AllWritten(args.mailbox->counts, CountsMailed(args));
}

}  // namespace

Mailbox* OpenMailbox(const CudaContext& ctx, const DigestArgs& args) {
  if (IsCapturing(ctx)) {
    throw std::runtime_error(
        "this call reads counts on the host, which a CUDA graph cannot capture; use "
        "routemap_digest with max_rows or pad_to_capacity");
  }
  if (!pinned.mailbox) {
    CheckCuda(cudaHostAlloc(&pinned.mailbox, sizeof(Mailbox),
                            cudaHostAllocPortable | cudaHostAllocMapped),
              "allocating pinned memory");
  }
  if (pinned.awaited) CheckCuda(cudaDeviceSynchronize(), "waiting for an abandoned digest");
  pinned.awaited = true;
  std::memset(pinned.mailbox, 0xff, sizeof(DigestStatus) + sizeof(int32_t) * CountsMailed(args));
  return pinned.mailbox;
}

void AwaitMailbox(const CudaContext& ctx, const DigestArgs& args) {
  for (unsigned polls = 1; !HasArrived(args); ++polls) {
    if (polls % (1 << 15) != 0) continue;
    // A fault on the GPU must end the wait.
    const cudaError_t state = cudaStreamQuery(StreamOf(ctx));
    if (state != cudaErrorNotReady) {
      CheckCuda(state, "waiting for the digest");
      if (!HasArrived(args)) throw std::runtime_error("the digest wrote no status");
    }
    std::this_thread::yield();
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  pinned.awaited = false;
}

}  // namespace pmd
