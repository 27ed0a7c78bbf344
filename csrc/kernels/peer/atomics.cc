#include "kernels/peer/atomics.h"

#include <dlfcn.h>

#include <optional>
#include <stdexcept>

namespace pmd {
namespace {

// CUDA's driver API and NVML come with the driver, so they are looked up at run time.
class DriverLibrary {
 public:
  explicit DriverLibrary(const char* name) : handle_(dlopen(name, RTLD_NOW)) {}

  // Whether the function exists and reported success.
  template <typename... Args>
  bool Call(const char* name, Args... args) const {
    void* function = handle_ ? dlsym(handle_, name) : nullptr;
    return function && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
  }

 private:
  void* handle_;
};

// CUDA knows only the GPUs that CUDA_VISIBLE_DEVICES shows to this process.
std::optional<bool> AskCuda(const char* from, const char* to) {
  constexpr int kNativeAtomicSupported = 3;  // CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
  const DriverLibrary cuda("libcuda.so.1");
  int source = 0, target = 0, supported = 0;
  if (cuda.Call("cuDeviceGetByPCIBusId", &source, from) &&
      cuda.Call("cuDeviceGetByPCIBusId", &target, to) &&
      cuda.Call("cuDeviceGetP2PAttribute", &supported, kNativeAtomicSupported, source, target)) {
    return supported != 0;
  }
  return {};
}

// NVML ignores CUDA_VISIBLE_DEVICES.
std::optional<bool> AskNvml(const char* from, const char* to) {
  constexpr int kAtomics = 3;  // NVML_P2P_CAPS_INDEX_ATOMICS
  constexpr int kOk = 0;       // NVML_P2P_STATUS_OK
  const DriverLibrary nvml("libnvidia-ml.so.1");
  if (!nvml.Call("nvmlInit_v2")) return {};
  void *source = nullptr, *target = nullptr;
  int status = 0;
  const bool answered = nvml.Call("nvmlDeviceGetHandleByPciBusId_v2", from, &source) &&
                        nvml.Call("nvmlDeviceGetHandleByPciBusId_v2", to, &target) &&
                        nvml.Call("nvmlDeviceGetP2PStatus", source, target, kAtomics, &status);
  nvml.Call("nvmlShutdown");
  if (!answered) return {};
  return status == kOk;
}

}  // namespace

void RequireNativeAtomics(const std::string& my_gpu, const std::string& their_gpu, int their_rank) {
  if (my_gpu == their_gpu) return;
  std::optional<bool> supported = AskCuda(my_gpu.c_str(), their_gpu.c_str());
  if (!supported.has_value()) supported = AskNvml(my_gpu.c_str(), their_gpu.c_str());
  if (supported.value_or(false)) return;
  const std::string theirs = "GPU " + their_gpu + " of rank " + std::to_string(their_rank);
  throw std::runtime_error(
      supported.has_value()
          ? "GPU " + my_gpu + " has no native atomics to " + theirs
          : theirs + " is hidden from this rank, so native atomics to it cannot be confirmed");
}

}  // namespace pmd
