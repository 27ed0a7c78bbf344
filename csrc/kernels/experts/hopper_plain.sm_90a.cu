// Hopper's products with nothing but a bias after them. Each epilogue has a file of its own, so
// that they compile side by side.
#include <dlfcn.h>

#include <string>

#include "kernels/experts/hopper.cuh"

namespace pmd {

CUtensorMap MapOfPanels(const Matrix& matrix, int count) {
  // The driver is already loaded. Linking to it would keep a machine with no GPU from loading this.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  if (!encode) throw std::runtime_error("the Hopper kernels need a driver for CUDA 12 or later");
  CUtensorMap map{};
  if (matrix.picks) return map;
  const cuuint64_t width = matrix.width, height = matrix.height / count;
  const cuuint64_t sizes[] = {width, height, static_cast<cuuint64_t>(count)};
  const cuuint64_t strides[] = {2 * width, 2 * width * height};
  const cuuint32_t panel[] = {kPanelSide, kPanelSide, 1}, ones[] = {1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(matrix.data), sizes,
             strides, panel, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return map;
  throw std::runtime_error("CUDA failed describing a matrix to TMA: error " +
                           std::to_string(result));
}

void MultiplyOnHopper(const CudaContext& ctx, const Product& product, const Schedule& schedule) {
  switch (product.form) {
    case Form::kRows:
      return LaunchForward(ctx, product, schedule, StoreSums{});
    case Form::kRowsTransposed:
      return LaunchOnHopper<Form::kRowsTransposed, false>(ctx, product, schedule, StoreSums{});
    case Form::kWeights:
      return LaunchOnHopper<Form::kWeights, false>(ctx, product, schedule, StoreSums{});
  }
}

}  // namespace pmd
