// The place where an operator runs: its memory, and the kernels' context for it.
#pragma once

#include <new>
#include <optional>
#include <stdexcept>

#include "kernels/common/runtime.h"
#include "ops/checks.h"

namespace pmd {

class Device {
 public:
  // Runs where `lead` lies. Other inputs are compared with it.
  Device(const Tensor& lead, const char* name) : lead_(lead), name_(name) {
    PMD_REQUIRE(lead.defined() && lead.is_dense_tensor(), name, " must be a dense tensor");
    PMD_REQUIRE(lead.is_cpu() || lead.is_gpu(), name, " is on ", lead.place(),
                "; expected the CPU or a GPU");
#ifdef PMD_WITH_CUDA
    if (!lead.is_gpu()) return;
    RaisingAsPaddle([&] { guard_.emplace(lead.place().GetDeviceId()); });
    stream_ = StreamOf(lead);
#endif
  }

  // An optional input that is absent passes.
  void RequireHere(const Tensor& tensor, const char* name) const {
    if (!tensor.defined()) return;
    PMD_REQUIRE(tensor.is_dense_tensor(), name, " must be a dense tensor");
    if (tensor.numel() == 0) return;
    PMD_REQUIRE(tensor.is_cpu() ? lead_.is_cpu() : tensor.place() == lead_.place(), name, " is on ",
                tensor.place(), "; expected ", lead_.place(), ", where ", name_, " is");
  }

  Tensor Empty(const Shape& shape, DataType dtype = DataType::INT32) const {
    RequireAddressable(shape, dtype);
    return Allocate(shape, dtype, lead_.place(), stream_);
  }

  // Calls `body` with a CpuContext or a CudaContext.
  template <typename Body>
  void Run(Body body) const {
    // Paddle reuses memory in stream order, so scratch may be freed once the work is queued.
    Tensors scratch;
    const Context base{[&](size_t bytes) {
      return scratch.emplace_back(Empty({static_cast<int64_t>(bytes)}, DataType::UINT8)).data();
    }};
    RaisingAsPaddle([&] {
      if (lead_.is_cpu()) return body(CpuContext{base});
#ifdef PMD_WITH_CUDA
      body(CudaContext{base, lead_.place().GetDeviceId(), stream_});
#else
      throw std::runtime_error("these operators were built without CUDA");
#endif
    });
  }

 private:
  template <typename Body>
  static void RaisingAsPaddle(Body body) {
    try {
      body();
    } catch (const std::runtime_error& error) {
      RaiseRuntimeError(error.what());
    } catch (const std::logic_error& error) {
      RaiseRuntimeError(error.what());
    } catch (const std::bad_alloc&) {
      RaiseRuntimeError("the host is out of memory");
    }
  }

  const Tensor& lead_;
  const char* name_;
  void* stream_ = nullptr;
#ifdef PMD_WITH_CUDA
  // Paddle allocates on the thread's current GPU, whichever one the place names.
  std::optional<CudaDeviceGuard> guard_;
#endif
};

}  // namespace pmd
