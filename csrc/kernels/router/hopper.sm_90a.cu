// The router's products on Hopper. Each SM keeps one block, which takes tiles of 128 x 128. One
// thread loads the terms with TMA, and two warpgroups multiply 64 rows each with wgmma.
#include "kernels/common/ring.cuh"
#include "kernels/router/results.cuh"
#include "kernels/router/term_products.h"

namespace pmd::router {
namespace {

constexpr int kSide = 2 * kPanelSide, kSums = kSide / 2, kThreads = 3 * kWarpgroup;

// A stage holds two panels of each term.
template <int kA, int kB, bool kSumsRowsOfA, bool kSumsRowsOfB>
struct Stage {
  static constexpr int kPanelsOfA = 2 * kA, kPanelsOfB = 2 * kB;
  static constexpr int kStageBytes = (kPanelsOfA + kPanelsOfB) * kPanelBytes;
  static constexpr int kStages = (192 << 10) / kStageBytes, kBarriersAt = kStages * kStageBytes;

  template <int kPanels, bool kSumsRows>
  __device__ static void Load(const CUtensorMap& map, int outer, int k, uint32_t to,
                              uint32_t barrier) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int at = outer + i % 2 * kPanelSide;
      LoadPanel(map, i / 2, kSumsRows ? k : at, kSumsRows ? at : k, to + i * kPanelBytes, barrier);
    }
  }

  __device__ static void Fill(const CUtensorMap& a, const CUtensorMap& b, const BlockWork& work,
                              int step, const Ring<Stage>& ring) {
    const int k = (work.first_step + step) * kPanelSide;
    ArriveAndExpect(ring.full(), kStageBytes);
    Load<kPanelsOfA, kSumsRowsOfA>(a, work.row, k, ring.a(), ring.full());
    Load<kPanelsOfB, kSumsRowsOfB>(b, work.column, k, ring.b(), ring.full());
  }

  // Starts the product of two terms. Without kAdds, it replaces the sums.
  template <bool kAdds = true>
  __device__ __forceinline__ static void Multiply(float (&sums)[kSums], const Ring<Stage>& ring,
                                                  int consumer, int a_term, int b_term) {
    const auto a = [&](int k) {
      return DescribePanels<kSumsRowsOfA>(ring.a() + (2 * a_term + consumer) * kPanelBytes, k);
    };
    const auto b = [&](int k) {
      return DescribePanels<kSumsRowsOfB>(ring.b() + 2 * b_term * kPanelBytes, k);
    };
    Wgmma<BFloat16, kSumsRowsOfA, kSumsRowsOfB>(sums, a(0), b(0), kAdds);
#pragma unroll
    for (int k = 16; k < kPanelSide; k += 16) {
      Wgmma<BFloat16, kSumsRowsOfA, kSumsRowsOfB>(sums, a(k), b(k));
    }
  }
};

// x, or its transpose, times a matrix of kTerms terms.
template <int kTerms, bool kTransposed>
struct Exact {
  using Shape = Stage<1, kTerms, kTransposed, true>;
  ExactResult result;

  __device__ __forceinline__ void Consume(const BlockWork& work, Ring<Shape>& ring,
                                          int warp) const {
    // Tensor cores round their sums toward zero, which would add up over a long depth. So they sum
    // only one step of the leading term, and an ordinary addition does the rest.
    float leading[kSums] = {}, trailing[kSums] = {}, latest[kSums] = {};
    for (int step = 0; step < work.steps; ++step, ring.Advance()) {
      WaitForPhase(ring.full(), ring.parity);
      PinSums(latest);
      if (kTerms > 1) PinSums(trailing);
      BeginWgmma();
      Shape::template Multiply<false>(latest, ring, warp / 4, 0, 0);
#pragma unroll
      for (int term = 1; term < kTerms; ++term) Shape::Multiply(trailing, ring, warp / 4, 0, term);
      CommitWgmma();
      WaitForWgmma<0>();
      PinSums(latest);
      if (kTerms > 1) PinSums(trailing);
      ArriveAsWarp(ring.empty());
#pragma unroll
      for (int i = 0; i < kSums; ++i) leading[i] += latest[i];
    }
#pragma unroll
    for (int i = 0; i < kSums; i += 4)
      result.Store(work, warp * 16, 2 * i, leading + i, trailing + i);
  }
};

template <int kWeightTerms>
struct XGrad {
  using Shape = Stage<kXGradTerms, kWeightTerms, false, false>;
  RoundedResult result;

  __device__ __forceinline__ void Consume(const BlockWork& work, Ring<Shape>& ring,
                                          int warp) const {
    float sums[kSums] = {};
    for (int step = 0; step < work.steps; ++step, ring.Advance()) {
      WaitForPhase(ring.full(), ring.parity);
      PinSums(sums);
      BeginWgmma();
      Shape::Multiply(sums, ring, warp / 4, 1, 0);
      if constexpr (kWeightTerms > 1) Shape::Multiply(sums, ring, warp / 4, 0, 1);
      Shape::Multiply(sums, ring, warp / 4, 0, 0);
      CommitWgmma();
      WaitForWgmma<0>();
      PinSums(sums);
      ArriveAsWarp(ring.empty());
    }
#pragma unroll
    for (int i = 0; i < kSums; i += 8) result.Store(work, warp * 16, 2 * i, sums + i, sums + i + 4);
  }
};

template <typename Form>
__global__ void __launch_bounds__(kThreads, 1)
    HopperKernel(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                 Tiling tiling, unsigned count, Form form) {
  auto ring = Ring<typename Form::Shape>::Create(1, 8);
  WaitForPriorKernel();
  const int warp = WarpNumber();
  if (warp < 4) {
    KeepRegisters<40>();
    for (unsigned index = blockIdx.x; threadIdx.x == 0 && index < count; index += gridDim.x) {
      const BlockWork work = tiling.At(index);
      for (int step = 0; step < work.steps; ++step, ring.Advance()) {
        WaitForPhase(ring.empty(), ring.parity ^ 1);
        Form::Shape::Fill(a, b, work, step, ring);
      }
    }
  } else {
    TakeRegisters<232>();
    for (unsigned index = blockIdx.x; index < count; index += gridDim.x) {
      form.Consume(tiling.At(index), ring, warp - 4);
    }
  }
}

template <typename Form>
void Multiply(const CudaContext& ctx, const Terms& a, const Terms& b, const Tiling& tiling,
              const Form& form) {
  using Shape = typename Form::Shape;
  if (tiling.Blocks() > INT32_MAX) throw std::runtime_error("the router's product is too large");
  const auto map = [](const Terms& of) {
    return MapOfPanels(of.data, of.count, of.rows, of.width);
  };
  const Grid grid{PersistentBlocks(ctx, tiling.Blocks()), kThreads,
                  Shape::kBarriersAt + RingBarrierBytes(Shape::kStages)};
  Launch(ctx, HopperKernel<Form>, grid, map(a), map(b), tiling,
         static_cast<unsigned>(tiling.Blocks()), form);
}

template <typename Form>
void ExactProduct(const CudaContext& ctx, const Product& product, const Terms& a, const Terms& b) {
  const Tiling tiling(product, kSide, kSide, TraitsOf(ctx).num_sms, 2, kPanelSide);
  WithExactResult(ctx, product, tiling.parts,
                  [&](const ExactResult& result) { Multiply(ctx, a, b, tiling, Form{result}); });
}

void LogitsOf(const CudaContext& ctx, const Product& product, const Terms& x, const Terms& weight) {
  if (weight.count == 1) return ExactProduct<Exact<1, false>>(ctx, product, x, weight);
  ExactProduct<Exact<kExactTerms, false>>(ctx, product, x, weight);
}

void XGradOf(const CudaContext& ctx, const Product& product, const Terms& grad,
             const Terms& weight) {
  const Tiling tiling(product, kSide, kSide, 1, 1, kPanelSide);  // in one part
  const RoundedResult result(product);
  if (weight.count == 1) return Multiply(ctx, grad, weight, tiling, XGrad<1>{result});
  Multiply(ctx, grad, weight, tiling, XGrad<kXGradTerms>{result});
}

}  // namespace

TermProducts HopperProducts() {
  return {LogitsOf, ExactProduct<Exact<kExactTerms, true>>, XGradOf};
}

}  // namespace pmd::router
