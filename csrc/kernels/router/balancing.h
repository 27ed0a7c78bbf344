// Padding, and what depends on how many tokens are real: losses and a capacity. Those numbers stay
// on the device, in a tally, which ranks can add up.
#pragma once

#include "kernels/router/router.h"

namespace pmd::router {

// Copies the rows of real tokens, and fills those of padding.
struct PaddingArgs {
  const void* x = nullptr;  // [num_tokens, row_bytes]
  void* y = nullptr;        // the same
  int64_t num_tokens = 0;
  int64_t row_bytes = 0;
  bool fill_ones = false;         // ones are -1 as an integer and NaN as a float; the default is 0
  const uint8_t* mask = nullptr;  // [num_tokens], or else the next two
  Integers seq_lens;              // [num_tokens / seq_len]
  int64_t seq_len = 0;
  uint8_t* is_token = nullptr;  // [num_tokens], an optional result

  PMD_HOST_DEVICE bool IsToken(int64_t t) const {
    return mask ? mask[t] != 0 : t % seq_len < seq_lens[t / seq_len];
  }
};

// Counts of slots and real tokens, for sequences that are equal runs of tokens.
struct Tally {
  int64_t* cells = nullptr;  // [num_sequences + 1, num_experts + 1]
  int64_t num_sequences = 0;
  int num_experts = 0;

  PMD_HOST_DEVICE int64_t* SlotsOf(int64_t sequence) const {
    return cells + sequence * (num_experts + 1);
  }
  PMD_HOST_DEVICE int64_t& TokensOf(int64_t sequence) const {
    return SlotsOf(sequence)[num_experts];
  }
  PMD_HOST_DEVICE int64_t& Tokens() const { return TokensOf(num_sequences); }
  // The sequences that have a token. A sum over ranks counts each of them several times.
  PMD_HOST_DEVICE int64_t& Sequences() const { return SlotsOf(num_sequences)[0]; }
  PMD_HOST_DEVICE int64_t Size() const { return (num_sequences + 1) * (num_experts + 1); }
};

struct Choices {
  Integers expert_idx;  // [num_tokens, top_k]
  int64_t num_tokens = 0;
  int top_k = 0;
  Tally tally;
};

// Adds to the tally.
struct CountArgs : Choices {
  const uint8_t* is_token = nullptr;  // [num_tokens], optional. Padding's slots are all empty.
  bool from_zero = false;
};

// Empties the slots past a capacity of `factor` times an expert's even share of the tally's tokens.
// An expert keeps its highest weights. A token's ids must be distinct.
struct LimitArgs : Choices {
  Floats weights;  // as expert_idx
  double factor = 0;
  int32_t* kept = nullptr;  // as expert_idx
};

// The balancing loss and the z-loss: these tokens' part of the means over the tally's tokens.
struct LossesArgs {
  Floats logits;  // [num_tokens, num_experts]
  int64_t num_tokens = 0;
  const uint8_t* is_token = nullptr;  // [num_tokens], optional
  Tally tally;
  int top_k = 0;  // 0 for no balancing loss
  Score score = Score::kSoftmax;
  double factor = 1;  // multiplies both
  // One value each. The backward pass reads their gradients here, either of which may be absent.
  Floats loss;
  Floats z_loss;
};

struct LossesGradArgs : LossesArgs {
  Floats logits_grad;
};

// Sets each of `count` values to `factor` times the one value of `scale`.
struct ScaleArgs {
  Floats values;
  int64_t count = 0;
  Floats scale;
  double factor = 1;
};

template <typename Ctx>
void ClearPadding(const Ctx& ctx, const PaddingArgs& args);
template <typename Ctx>
void LimitSlots(const Ctx& ctx, const LimitArgs& args);
template <typename Ctx>
void FillScaled(const Ctx& ctx, const ScaleArgs& args);

void CountSlots(const CpuContext& ctx, const CountArgs& args);
void CountSlots(const CudaContext& ctx, const CountArgs& args);
void Losses(const CpuContext& ctx, const LossesArgs& args);
void Losses(const CudaContext& ctx, const LossesArgs& args);
void LossesGrad(const CpuContext& ctx, const LossesGradArgs& args);
void LossesGrad(const CudaContext& ctx, const LossesGradArgs& args);

}  // namespace pmd::router
