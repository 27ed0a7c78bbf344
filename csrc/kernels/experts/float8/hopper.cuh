// A float8 product on Hopper. Two e4m3 codes take the room of one half-precision value, so the
// stages, their producer and the epilogues are those of ../hopper.cuh, on matrices of half the
// width.
//
// The tensor cores sum one step of 128 terms at a time. The consumers scale that sum and add it in
// float32. While one consumer does so, the other has the tensor cores.
#pragma once

#include "kernels/experts/float8/tile_scales.cuh"

namespace pmd {

// For a gradient of the weights: a step is one run, and TMA loads both operands.
template <typename Epilogue, typename Loads>
__device__ __forceinline__ void ProduceRuns(const Float8Job<Epilogue>& job, const Tile& tile,
                                            const Loads& loads) {
  const int first = job.first_runs[tile.expert], end = first + StepsFor(tile.depth);
  const int a_row = tile.a_column + loads.a_panel() * kPanelSide;
  const int b_row = tile.b_column + loads.b_panel() * kPanelSide;
  for (int run = first; run < end; ++run) {
    loads.Begin(CeilDiv(tile.height, kPanelSide), {job.a_map, run, a_row, 0},
                Float8Shape::kPanelsOfB, {job.b_map, run, b_row, 0});
    loads.End((end - run) * kPanelSide);
  }
}

template <typename T, Form kForm, typename Epilogue, typename Unwritten, typename LookAhead>
__device__ __forceinline__ void ConsumeFloat8(const Float8Job<Epilogue>& job, const Tile& tile,
                                              Ring<Float8Shape>& ring, Unwritten& backlog, int warp,
                                              LookAhead look_ahead) {
  const int consumer = warp / 4;
  const int steps = CeilDiv(tile.depth, kForm == Form::kWeights ? kStepTerms : kStepTerms / 2);
  if (consumer * kPanelSide >= tile.height) return SkipSteps(ring, steps, job.team), look_ahead();

  const uint32_t shared = ring.base + Float8Shape::kScalesAt + consumer * Float8Shape::kColumns * 4;
  TileScales<kForm, Epilogue> scales(job, tile, shared, warp, steps);
  float sums[2 * kHalfSums] = {};
  if (steps > 0) WaitForPhase(ring.full(), ring.parity);
  for (int step = 0; step < steps; ++step) {
    const uint32_t a = ring.a() + consumer * kPanelBytes, b = ring.b(), empty = ring.empty();
    ring.Advance();
    typename Unwritten::Loaded loaded;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto of_a = [&](int k) { return DescribePanels<false>(a, k); };
      const auto of_b = [&](int k) {
        return DescribePanels<false>(b, k) + half * 2 * kPanelBytes / 16;
      };
      float part[kHalfSums];
      BeginWgmma();
      WgmmaE4M3<false>(part, of_a(0), of_b(0));
#pragma unroll
      for (int k = 16; k < kPanelSide; k += 16) WgmmaE4M3<true>(part, of_a(k), of_b(k));
      CommitWgmma();

      // Whatever does not need `part` runs beside the tensor cores.
      if (half == 0) scales.BeginStep(step + 1 == steps);
      PanelScales<kForm> left = scales.Of(2 * half), right;
      if (kForm != Form::kWeights) right = scales.Of(2 * half + 1);
      if (half == 1) loaded = backlog.Load(job, 1);
      if (half == 1 && step + 1 < steps) WaitForPhase(ring.full(), ring.parity);
      WaitForWgmma<0>();
      PinSums(part);
      if (half == 1) FreeStage(empty, job.team);
      if (kForm == Form::kWeights) right = scales.Of(2 * half + 1);  // no registers were free
      left.Add(part, sums + half * kHalfSums);
      right.Add(part + kPanelSums, sums + half * kHalfSums + kPanelSums);
      PinSums(sums);  // or the next half would start while `part` is still in use
    }
    backlog.Write(job, 1, loaded);
  }

  if (kForm != Form::kWeights && job.product.bias) {
#pragma unroll
    for (int j = 0; j < Float8Shape::kColumns; j += 8) {
      AddBias<T, Epilogue>(job.product, tile, j, sums + j / 2);
    }
  }
  // No registers are free for a backlog, so only the second half waits, in shared memory.
  const Slab slab = SlabOf(ring, tile, warp);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    backlog.WriteAll(job);
    backlog.Take(Unwritten::SlabAt(slab, half), sums + half * kHalfSums);
  }
  look_ahead();
}

template <typename T, Form kForm, typename Epilogue>
__global__ void __launch_bounds__(Float8Shape::kThreads, 1)
    Float8Kernel(const __grid_constant__ Float8Job<Epilogue> job) {
  RunBlock<kForm, Float8Shape, kForm == Form::kWeights ? 24 : 40, Backlog<T, Epilogue, 1>>(
      job,
      [&](const Tile& tile, const auto& loads) {
        if constexpr (kForm == Form::kWeights) {
          ProduceRuns(job, tile, loads);
        } else {
          ProduceRows<kForm>(job, tile, loads);
        }
      },
      [&](auto&&... args) { ConsumeFloat8<T, kForm>(job, args...); });
}

template <Form kForm, typename Epilogue>
void LaunchFloat8(const CudaContext& ctx, const Float8Product& given, const Schedule& schedule,
                  const Epilogue& epilogue) {
  Product product = given;
  if (kForm != Form::kWeights) product.a.width /= 2, product.b.width /= 2;
  const auto plan = PlanJob<kForm, Float8Shape>(ctx, product, schedule, epilogue);
  Float8Job<Epilogue> job{plan.first, given.a_scales, given.b_scales, given.first_runs};
  if constexpr (kForm == Form::kWeights) {
    job.a_map = MapOfPanels(product.a.data, schedule.max_runs(), product.a.width, kPanelSide);
    job.b_map = MapOfPanels(product.b.data, schedule.max_runs(), product.b.width, kPanelSide);
  }
  VisitHalf(product.type, [&](auto value) {
    Launch(ctx, Float8Kernel<decltype(value), kForm, Epilogue>, plan.second, job);
  });
}

}  // namespace pmd
