#include "kernels/runtime.h"

#include <atomic>
#include <stdexcept>
#include <string>

#include "kernels/cuda/launch.cuh"

namespace pmd {
namespace {

std::atomic<bool> force_plain{false};

__global__ void ProbeKernel() {}

GpuTraits QueryTraits(int device) {
  GpuTraits traits{};
  CheckCuda(cudaDeviceGetAttribute(&traits.num_sms, cudaDevAttrMultiProcessorCount, device),
            "querying the GPU");
  // Ask what the code was compiled for, not what the GPU is: older PTX run on Hopper has no waits.
  cudaFuncAttributes code{};
  CheckCuda(cudaFuncGetAttributes(&code, ProbeKernel), "loading the kernels for this GPU");
  // Graphs capture overlapping launches from CUDA 12.3 on.
  traits.hopper = code.ptxVersion >= 90 && CUDART_VERSION >= 12030;
  return traits;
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
  return {traits.num_sms, traits.hopper && !force_plain.load(std::memory_order_relaxed)};
}

CudaDeviceGuard::CudaDeviceGuard(int device) {
  int current = 0;
  CheckCuda(cudaGetDevice(&current), "finding the current GPU");
  if (current == device) return;
  CheckCuda(cudaSetDevice(device), "selecting the GPU");
  previous_ = current;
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

void pmd_force_plain_kernels(int plain) { pmd::force_plain = plain != 0; }
