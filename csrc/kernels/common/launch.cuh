// Launching kernels: errors, what the GPU offers, and choosing a template instance at run time.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/common/common.h"

namespace pmd {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

void CheckCuda(cudaError_t error, const char* what);

inline cudaStream_t StreamOf(const CudaContext& ctx) {
  return static_cast<cudaStream_t>(ctx.stream);
}

struct GpuTraits {
  int num_sms;
  bool hopper;  // may use what sm_90 added
  bool runs_sm_90a;
};
GpuTraits TraitsOf(const CudaContext& ctx);

// Whether the module's files named *.sm_90a.cu were compiled.
#ifdef PMD_WITH_SM_90A
constexpr bool kHasSm90aCode = true;
#else
constexpr bool kHasSm90aCode = false;
#endif

// Raises a kernel's limit of dynamic shared memory. It never lowers it under another thread.
void AllowSharedBytes(const void* kernel, int device, size_t bytes);

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool may_overlap = true;  // allows programmatic dependent launch
  int cluster = 1;          // on Hopper, this many neighbouring blocks start together
};

// The grid size for a kernel with a grid-stride loop, whose work would fill `blocks` blocks.
inline int64_t LoopingBlocks(const CudaContext& ctx, int64_t blocks) {
  return Min<int64_t>(blocks, ctx.max_blocks > 0 ? ctx.max_blocks : 64 * TraitsOf(ctx).num_sms);
}

// The grid size for a kernel whose blocks each fill an SM and share `tiles` tiles. A block that
// had to wait for a transfer's SM would start its share when the others end theirs.
inline int64_t PersistentBlocks(const CudaContext& ctx, int64_t tiles) {
  const int num_sms = TraitsOf(ctx).num_sms;
  return Min<int64_t>(tiles, num_sms - Min(Max(ctx.spare_sms, 0), num_sms / 2));
}

// On Hopper and later GPUs this uses programmatic dependent launch: a kernel may start while the
// previous one in its stream still runs. So every kernel launched here must call
// WaitForPriorKernel(), and before it reads or writes what an unfinished kernel may be using.
template <typename... Params, typename... Args>
void Launch(const CudaContext& ctx, void (*kernel)(Params...), Grid grid, const Args&... args) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) CheckCuda(cudaErrorInvalidConfiguration, "sizing a grid");
  if (grid.shared_bytes > 40 << 10) {  // the default limit of 48 KiB counts static memory too
    AllowSharedBytes(reinterpret_cast<const void*>(kernel), ctx.device, grid.shared_bytes);
  }
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = StreamOf(ctx);
  config.attrs = attributes;
  if (grid.may_overlap && TraitsOf(ctx).hopper) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  CheckCuda(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

// Turns a run-time size into a template argument, called its bucket: calls `body` with the first
// listed constant that is at least `value`, or else with the last.
template <int Bucket, int... Larger, typename Body>
void VisitBucket(int value, Body&& body) {
  if constexpr (sizeof...(Larger) > 0) {
    if (value > Bucket) return VisitBucket<Larger...>(value, body);
  }
  body(std::integral_constant<int, Bucket>{});
}

}  // namespace pmd
