// The digest writes its status straight into pinned host memory, and the host polls that. A copy or
// an event in the stream would keep the next kernel from overlapping the digest.
#include <cstring>
#include <stdexcept>
#include <thread>

#include "kernels/cuda/launch.cuh"
#include "kernels/digest.h"
#include "kernels/runtime.h"

namespace pmd {
namespace {

struct PinnedStatus {
  DigestStatus* status = nullptr;
  bool awaited = false;  // a call that failed between its digest and its read leaves this set
  ~PinnedStatus() {
    if (status) cudaFreeHost(status);
  }
};
thread_local PinnedStatus pinned;

// Fields may land in any order, so each one is checked.
bool TryRead(const DigestStatus* mailbox, DigestStatus* status) {
  int64_t fields[kDigestStatusFields];
  for (int i = 0; i < kDigestStatusFields; ++i) {
    fields[i] = reinterpret_cast<const volatile int64_t*>(mailbox)[i];
    if (fields[i] == -1) return false;
  }
  std::memcpy(status, fields, sizeof(fields));
  return true;
}

}  // namespace

DigestStatus* OpenMailbox(const CudaContext& ctx) {
  if (IsCapturing(ctx)) {
    throw std::runtime_error(
        "this call reads counts on the host, which a CUDA graph cannot capture; use "
        "routemap_digest with max_rows or pad_to_capacity");
  }
  if (!pinned.status) {
    CheckCuda(cudaHostAlloc(&pinned.status, sizeof(DigestStatus),
                            cudaHostAllocPortable | cudaHostAllocMapped),
              "allocating pinned memory");
  }
  if (pinned.awaited) CheckCuda(cudaDeviceSynchronize(), "waiting for an abandoned digest");
  pinned.awaited = true;
  std::memset(pinned.status, 0xff, sizeof(DigestStatus));
  return pinned.status;
}

DigestStatus ReadMailbox(const CudaContext& ctx, const DigestStatus* mailbox) {
  DigestStatus status;
  for (unsigned polls = 1; !TryRead(mailbox, &status); ++polls) {
    if (polls % (1 << 15) != 0) continue;
    // A fault on the GPU must end the wait.
    const cudaError_t state = cudaStreamQuery(StreamOf(ctx));
    if (state != cudaErrorNotReady) {
      CheckCuda(state, "waiting for the digest");
      if (!TryRead(mailbox, &status)) throw std::runtime_error("the digest wrote no status");
    }
    std::this_thread::yield();
  }
  pinned.awaited = false;
  return status;
}

}  // namespace pmd
