// The few runtime services that callers of the kernels need.
#pragma once

#include "kernels/common/common.h"

namespace pmd {

// Makes a GPU current for a scope.
class CudaDeviceGuard {
 public:
  explicit CudaDeviceGuard(int device);
  ~CudaDeviceGuard();
  CudaDeviceGuard(const CudaDeviceGuard&) = delete;
  CudaDeviceGuard& operator=(const CudaDeviceGuard&) = delete;

 private:
  int previous_ = -1;
};

// While a CUDA graph is being captured, the host cannot wait for the device.
inline bool IsCapturing(const CpuContext&) { return false; }
bool IsCapturing(const CudaContext& ctx);

// Copies within the context's memory, in order with its kernels.
void CopyBytes(const CpuContext& ctx, void* to, const void* from, size_t bytes);
void CopyBytes(const CudaContext& ctx, void* to, const void* from, size_t bytes);

// Copies to the host and waits for it.
void ReadBytes(const CpuContext& ctx, void* to, const void* from, size_t bytes);
void ReadBytes(const CudaContext& ctx, void* to, const void* from, size_t bytes);

}  // namespace pmd
