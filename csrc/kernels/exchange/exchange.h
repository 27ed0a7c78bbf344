// The index work around an exchange between ranks. Rows move by the ordinary scatter.
#pragma once

#include "kernels/digest/digest.h"
#include "kernels/slots/slots.h"

namespace pmd {

// An expert's home is rank * kMaxExperts + its index among that rank's experts.
//
// An expert may have several copies, each with a home. A rank deals its slots to them in turn. It
// starts at the copy of its own number, so that the ranks' remainders spread.
struct Placement {
  const int32_t* homes = nullptr;  // of each copy; null for equal runs of experts
  int num_experts = 0;
  int num_ranks = 0;
  const int32_t* starts = nullptr;  // [num_experts + 1], into `homes`; null for one copy of each
  int num_copies = 0;               // with `starts`

  PMD_HOST_DEVICE int CopiesOf(int expert) const {
    return starts ? Min(Max(starts[expert + 1] - int64_t{starts[expert]}, int64_t{1}),
                        int64_t{num_ranks})
                  : 1;
  }
  PMD_HOST_DEVICE int HomeOf(int expert, int copy) const {
    if (starts) return homes[Min<unsigned>(unsigned(starts[expert]) + copy, num_copies - 1)];
    if (homes) return homes[expert];
    const int per_rank = num_experts / num_ranks;
    return expert / per_rank * kMaxExperts + expert % per_rank;
  }
  // How many of the `count` slots that rank `source` has for an expert go to one of its copies.
  PMD_HOST_DEVICE static int ShareOf(int count, int source, int copy, int copies) {
    const int turn = (copy + copies - source % copies) % copies;
    return count / copies + (turn < count % copies);
  }
};

struct TokenRanksArgs {
  Integers ids;                      // [num_tokens, top_k]
  const int32_t* row_map = nullptr;  // from the ids' digest: negative where a slot goes nowhere
  int64_t num_tokens = 0;
  int top_k = 0;
  Placement placement;
  // For a placement with copies: the digest's offsets, and this rank.
  const int32_t* offsets = nullptr;
  int rank = 0;

  int32_t* slot_homes = nullptr;  // [num_tokens, top_k]; -1 where a slot goes nowhere
  int32_t* ranks = nullptr;       // [num_tokens, MaxRanks()]: distinct, ascending, then -1
  bool* in_rank = nullptr;        // [num_tokens, num_ranks], optional

  PMD_HOST_DEVICE int MaxRanks() const { return Min(top_k, placement.num_ranks); }
};

template <typename Ctx>
void TokenRanks(const Ctx& ctx, const TokenRanksArgs& args);

// Finds the run of ranks that each slot's home lies in, or -1. Run i starts at first_rank + i *
// run.
struct RunsArgs {
  const char* homes = nullptr;  // int32 [top_k] for each token
  int64_t stride = 0;           // between tokens, in bytes
  int64_t num_tokens = 0;
  int top_k = 0;
  int first_rank = 0, run = 1, num_runs = 0;
  int32_t* runs = nullptr;  // [num_tokens, top_k]
};

template <typename Ctx>
void RunsOfHomes(const Ctx& ctx, const RunsArgs& args);

// What one rank tells the others. Its length does not depend on the number of experts, so ranks
// that disagree on that can still exchange it. dispatch/header.py reads this layout, and
// comm/agreement.py makes records of the same length.
constexpr int kHeaderFields = 21;
struct Header {
  int32_t fields[kHeaderFields];  // the caller's
  int32_t num_dropped;
  DigestStatus status;
  int32_t slots_per_expert[kMaxExperts];
  // Then int32 tokens per rank.
};

// In int32 words.
constexpr int kHeaderCountsAt = offsetof(Header, slots_per_expert) / 4;
constexpr int kHeaderTokensAt = sizeof(Header) / 4;
PMD_HOST_DEVICE constexpr int HeaderWords(int num_ranks) { return kHeaderTokensAt + num_ranks; }

// Ranks must agree on fields 1 to kSharedFields. Field 0 is nonzero in a refusal.
constexpr int kSharedFields = 10;

struct HeaderArgs {
  int32_t fields[kHeaderFields] = {};
  const int32_t* num_dropped = nullptr;
  int num_experts = 0;
  Header* header = nullptr;
};

// Writes what the digests have not.
template <typename Ctx>
void FinishHeader(const Ctx& ctx, const HeaderArgs& args);

// Takes the ids and weights off received rows, and this rank's counts out of the headers.
struct UnpackArgs {
  const char* wire_homes = nullptr;
  const char* wire_weights = nullptr;  // optional
  int64_t wire_stride = 0;
  int64_t num_tokens = 0;
  int top_k = 0;
  const int32_t* headers = nullptr;  // one per rank
  int64_t header_words = 0;
  Placement placement;
  int rank = 0;
  int num_local_experts = 0;
  // In a peer exchange, on the device: the tokens that came, and nonzero if the exchange is void.
  const int32_t* num_received = nullptr;
  const int32_t* is_void = nullptr;

  int32_t* local_ids = nullptr;    // [num_tokens, top_k]; -1 for other ranks' slots
  Words weights;                   // [num_tokens, top_k]
  int32_t* recv_counts = nullptr;  // [num_ranks, num_local_experts]
};

template <typename Ctx>
void UnpackSlots(const Ctx& ctx, const UnpackArgs& args);

}  // namespace pmd
