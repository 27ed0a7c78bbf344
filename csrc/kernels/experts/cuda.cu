// The experts on a GPU: planning the tiles, and choosing the kernels for the products.
#include <cub/block/block_scan.cuh>

#include "kernels/common/warp.cuh"
#include "kernels/experts/cuda_products.h"
#include "kernels/portable/cuda.cuh"

namespace pmd {
namespace {

using Team = Warp;

template <typename Body>
__global__ void ForEachWarpKernel(int64_t count, Body body) {
  WaitForPriorKernel();
  ReleaseNextKernel();
  const int per_block = blockDim.x / kWarpSize;
  for (int64_t i = int64_t{blockIdx.x} * per_block + threadIdx.x / kWarpSize; i < count;
       i += int64_t{gridDim.x} * per_block) {
    body(ThisWarp(), i);
  }
}

template <typename Body>
void ForEachTeam(const CudaContext& ctx, int64_t count, int64_t, Body body) {
  Launch(ctx, ForEachWarpKernel<Body>, {LoopingBlocks(ctx, CeilDiv(count, 8)), 8 * kWarpSize},
         count, body);
}

}  // namespace
}  // namespace pmd

#include "kernels/experts/float8/passes_impl.h"

namespace pmd {
namespace {

constexpr int kPlanThreads = 512;

struct Larger {
  __device__ int operator()(int a, int b) const { return Max(a, b); }
};

// For a whole block. A running maximum makes the offsets rise, and a prefix sum places each
// expert's runs.
__device__ __forceinline__ void CutIntoRuns(const Schedule& schedule) {
  using Scan = cub::BlockScan<int, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage highest, placing;
  const int32_t* const given = schedule.given_offsets;
  const auto clip = [&](int offset) { return Min<int>(Max(offset, 0), schedule.num_rows); };
  int reached = clip(given[0]), num_runs = 0;
  if (threadIdx.x == 0) schedule.offsets[0] = reached;
  for (int first = 0; first < schedule.num_experts; first += kPlanThreads) {
    const int expert = first + threadIdx.x;
    const int offset = expert < schedule.num_experts ? clip(given[expert + 1]) : 0;
    int begin, most, before, added;
    Scan(highest).ExclusiveScan(offset, begin, reached, Larger{}, most);
    const int end = Max(begin, offset);
    const int count =
        (static_cast<unsigned>(end - begin) + schedule.tile_rows - 1) / schedule.tile_rows;
    Scan(placing).ExclusiveSum(count, before, added);
    if (expert < schedule.num_experts) schedule.offsets[expert + 1] = end;
    for (int i = 0; i < count; ++i) {
      schedule.runs[num_runs + before + i] = schedule.RunOf(expert, begin, end, i);
    }
    reached = Max(reached, most);
    num_runs += added;
    __syncthreads();  // before the scans' storage is used again
  }
  if (threadIdx.x == 0) *schedule.num_runs = num_runs;
  if (threadIdx.x < kMostAtOnce) schedule.tickets[threadIdx.x] = 0;
}

// The first block makes the schedule, and the others take a slot for each thread.
template <typename Inversion>
__global__ void __launch_bounds__(kPlanThreads) PlanKernel(Schedule schedule, Inversion inversion) {
  WaitForPriorKernel();
  ReleaseNextKernel();
  if (blockIdx.x == 0) return CutIntoRuns(schedule);
  const int64_t slot = int64_t{blockIdx.x - 1} * kPlanThreads + threadIdx.x;
  if (slot < inversion.size()) inversion(slot);
}

enum class Path { kGeneral, kAmpere, kHopper };

struct CudaBackend {
  static constexpr int kColumnsPerSum = 1;
  static constexpr bool kCanFuse = true;

  const CudaContext& ctx;
  Path path = Path::kGeneral;
  int tile_rows = kGeneralTileRows;

  // `widest` is the longest side of a weight. `alignment` is that of the call's inputs and of their
  // rows' bytes.
  CudaBackend(const CudaContext& ctx, FloatType type, const ExpertRows& rows, int64_t widest,
              int alignment, bool is_forward)
      : ctx(ctx) {
    const bool is_half = type == FloatType::kFloat16 || type == FloatType::kBFloat16;
    if (!is_half || alignment < 16 || rows.num_rows == 0) return;
    if (kHasSm90aCode && TraitsOf(ctx).runs_sm_90a) {
      const bool has_few_rows = rows.num_rows <= int64_t{32} * rows.num_experts;
      path = Path::kHopper;
      tile_rows = is_forward && has_few_rows ? kDecodeTileRows : kHopperTileRows;
    } else if (HasAmpereKernels() && rows.num_experts * widest <= INT32_MAX) {  // a weight's rows
      path = Path::kAmpere;
      tile_rows = kAmpereTileRows;
    }
  }

  template <typename Inversion>
  void Plan(const Schedule& schedule, const Inversion& inversion) const {
    const Grid grid{1 + CeilDiv(inversion.size(), kPlanThreads), kPlanThreads};
    Launch(ctx, PlanKernel<Inversion>, grid, schedule, inversion);
  }

  bool Fuses() const { return path != Path::kGeneral; }

  // `step`, if there is one, needs Fuses().
  template <typename... Step>
  void Multiply(const Product& product, const Schedule& schedule, const Step&... step) const {
    if constexpr (kHasSm90aCode) {
      if (path == Path::kHopper) return MultiplyOnHopper(ctx, product, schedule, step...);
    }
    if (path == Path::kAmpere) return MultiplyOnAmpere(ctx, product, schedule, step...);
    MultiplyGeneral(ctx, product, schedule);
  }

  template <typename... Step>
  void Multiply(const Float8Product& product, const Schedule& schedule, const Step&... step) const {
    if constexpr (kHasSm90aCode) {
      if (path == Path::kHopper) return MultiplyOnHopper(ctx, product, schedule, step...);
    }
    MultiplyAnywhere(ctx, product, schedule);
  }
};

CudaBackend BackendFor(const CudaContext& ctx, const GroupedArgs& args, const void* out_grad) {
  const int alignment = CommonAlignment(args.x, args.weight, args.bias, out_grad, 2 * args.in_width,
                                        2 * args.out_width);
  return {ctx, args.type, args.rows, Max(args.in_width, args.out_width), alignment, !out_grad};
}

CudaBackend BackendFor(const CudaContext& ctx, const MlpArgs& args, const void* out_grad) {
  const int alignment =
      CommonAlignment(args.x, args.gate_up, args.down, args.gate_up_bias, args.down_bias,
                      args.pre_activation, out_grad, 2 * args.hidden, 2 * args.inner);
  return {ctx, args.type, args.rows, Max(args.hidden, args.gate_up_width()), alignment, !out_grad};
}

// Of the tensor cores, only Hopper's serve float8.
auto Float8BackendFor(const CudaContext& ctx, const MlpArgs& args, const void* out_grad) {
  const Float8Operands& given = *args.float8;
  const int alignment =
      CommonAlignment(given.x.codes, given.gate_up.codes, given.down.codes, args.gate_up_bias,
                      args.down_bias, args.pre_activation, args.hidden, args.inner);
  CudaBackend backend(ctx, args.type, args.rows, 0, alignment, false);
  if (backend.path != Path::kHopper) backend.path = Path::kGeneral;
  return InFloat8(backend, args, out_grad);
}

}  // namespace

void GroupedMatmul(const CudaContext& ctx, const GroupedArgs& args) {
  RunPass(BackendFor(ctx, args, nullptr), args);
}
void GroupedMatmulGrad(const CudaContext& ctx, const GroupedGradArgs& args) {
  RunPass(BackendFor(ctx, args.forward, args.out_grad), args);
}
void Mlp(const CudaContext& ctx, const MlpArgs& args) {
  if (args.float8) return RunPass(Float8BackendFor(ctx, args, nullptr), args);
  RunPass(BackendFor(ctx, args, nullptr), args);
}
void MlpGrad(const CudaContext& ctx, const MlpGradArgs& args) {
  const MlpArgs& forward = args.forward;
  if (forward.float8) return RunPass(Float8BackendFor(ctx, forward, args.out_grad), args);
  RunPass(BackendFor(ctx, forward, args.out_grad), args);
}
void QuantizeWeights(const CudaContext& ctx, const QuantizeWeightsArgs& args) {
  QuantizeBlocks(ctx, args);
}

}  // namespace pmd
