// The experts on the CPU.
#include "kernels/portable/cpu.h"

#include <numeric>

#include "kernels/experts/cpu_product.h"

namespace pmd {
namespace {

using Team = OneThread;

template <typename Body>
void ForEachTeam(const CpuContext&, int64_t count, int64_t width, Body body) {
  ForEachIndex(count, 32 * width, [&](int64_t index) { body(Team{}, index); });
}

// Threads take tiles as they come free, so size does not matter here. In their own order, the
// experts fill each fresh page of a gradient while it is still in the cache.
void OrderBySize(const CpuContext&, Schedule schedule) {
  std::iota(schedule.by_size, schedule.by_size + schedule.num_experts, 0);
}

}  // namespace
}  // namespace pmd

#include "kernels/experts/float8/passes_impl.h"

namespace pmd {
namespace {

struct CpuBackend {
  static constexpr int kColumnsPerSum = 64;
  static constexpr bool kCanFuse = false;
  const CpuContext& ctx;
  int tile_rows = kCpuTileRows;

  template <typename Inversion>
  void Plan(const Schedule& schedule, const Inversion& inversion) const {
    int end = 0, count = 0;
    for (int e = 0; e <= schedule.num_experts; ++e) {
      const int begin = end;
      schedule.offsets[e] = end =
          Min<int64_t>(Max(schedule.given_offsets[e], end), schedule.num_rows);
      for (int i = 0; e > 0 && i < CeilDiv(end - begin, tile_rows); ++i) {
        schedule.runs[count++] = schedule.RunOf(e - 1, begin, end, i);
      }
    }
    *schedule.num_runs = count;
    ForEach(ctx, inversion.size(), inversion);
  }

  void Multiply(const Product& product, const Schedule& schedule) const {
    MultiplyOnCpu(product, schedule);
  }
  void Multiply(const Float8Product& product, const Schedule& schedule) const {
    MultiplyAnywhere(ctx, product, schedule);
  }
};

}  // namespace

void GroupedMatmul(const CpuContext& ctx, const GroupedArgs& args) {
  RunPass(CpuBackend{ctx}, args);
}
void GroupedMatmulGrad(const CpuContext& ctx, const GroupedGradArgs& args) {
  RunPass(CpuBackend{ctx}, args);
}
void Mlp(const CpuContext& ctx, const MlpArgs& args) {
  if (args.float8) return RunPass(InFloat8(CpuBackend{ctx}, args, nullptr), args);
  RunPass(CpuBackend{ctx}, args);
}
void MlpGrad(const CpuContext& ctx, const MlpGradArgs& args) {
  const MlpArgs& forward = args.forward;
  if (forward.float8) return RunPass(InFloat8(CpuBackend{ctx}, forward, args.out_grad), args);
  RunPass(CpuBackend{ctx}, args);
}
void QuantizeWeights(const CpuContext& ctx, const QuantizeWeightsArgs& args) {
  QuantizeBlocks(ctx, args);
}

}  // namespace pmd
