#include "kernels/common/runtime.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include <stdexcept>
#include <string>

#include "kernels/common/launch.cuh"

namespace pmd {
namespace {

__global__ void ProbeKernel() {}

GpuTraits QueryTraits(int device) {
  GpuTraits traits{};
  CheckCuda(cudaDeviceGetAttribute(&traits.num_sms, cudaDevAttrMultiProcessorCount, device),
            "querying the GPU");
  // Ask what the code was compiled for, not what the GPU is. In PTX for an older GPU,
  // WaitForPriorKernel() is empty even when it runs on Hopper.
  cudaFuncAttributes code{};
  CheckCuda(cudaFuncGetAttributes(&code, ProbeKernel), "loading the kernels for this GPU");
  // CUDA graphs can capture a programmatic dependent launch from CUDA 12.3 on. Both the runtime and
  // the driver must be that new.
  int driver = 0;
  CheckCuda(cudaDriverGetVersion(&driver), "querying the driver");
  traits.hopper = code.ptxVersion >= 90 && Min(driver, CUDART_VERSION) >= 12030;
  int major = 0;
  CheckCuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
            "querying the GPU");
  traits.runs_sm_90a = major == 9;
  return traits;
}

// A thread that has chosen no GPU reports GPU 0. Only the driver can tell the two apart.
bool ThreadHasContext() {
  static const auto get_current = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<int (*)(void**)>(driver ? dlsym(driver, "cuCtxGetCurrent") : nullptr);
  }();
  void* context = nullptr;
  return !get_current || get_current(&context) != 0 || context;
}

}  // namespace

void CheckCuda(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA failed ") + what + ": " + cudaGetErrorString(error));
}

GpuTraits TraitsOf(const CudaContext& ctx) {
  thread_local int device = -1;
  thread_local GpuTraits traits;
  if (device != ctx.device) {
    traits = QueryTraits(ctx.device);
    device = ctx.device;
  }
  return {traits.num_sms, traits.hopper && !ctx.plain, traits.runs_sm_90a && !ctx.plain};
}

void AllowSharedBytes(const void* kernel, int device, size_t bytes) {
  static std::mutex mutex;
  static auto& allowed = *new std::map<std::pair<const void*, int>, size_t>;
  const std::lock_guard<std::mutex> lock(mutex);
  size_t& limit = allowed[{kernel, device}];
  if (bytes <= limit) return;
  CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(bytes)),
            "reserving shared memory");
  limit = bytes;
}

CudaDeviceGuard::CudaDeviceGuard(int device) {
  int current = 0;
  CheckCuda(cudaGetDevice(&current), "finding the current GPU");
  if (current == device) return;
  // Going back to a GPU that was never chosen would make a context there, of some 500 MB.
  if (ThreadHasContext()) previous_ = current;
  CheckCuda(cudaSetDevice(device), "selecting the GPU");
}

CudaDeviceGuard::~CudaDeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

bool IsCapturing(const CudaContext& ctx) {
  cudaStreamCaptureStatus status;
  CheckCuda(cudaStreamIsCapturing(StreamOf(ctx), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void CopyBytes(const CudaContext& ctx, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  CheckCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, StreamOf(ctx)), "copying");
}

void ReadBytes(const CudaContext& ctx, void* to, const void* from, size_t bytes) {
  CopyBytes(ctx, to, from, bytes);
  CheckCuda(cudaStreamSynchronize(StreamOf(ctx)), "waiting for a copy");
}

}  // namespace pmd
