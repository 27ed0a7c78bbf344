// The digest, a stable counting sort of slots by expert. It takes expert ids, and gives each
// expert's count and padded offset, and each slot's row.
#pragma once

#include "kernels/common/numeric.h"

namespace pmd {

// What the digest found. No field is ever -1, which a mailbox uses for "not yet written".
struct DigestStatus {
  int64_t rows_needed;   // expert_offsets[-1], had max_rows not cut it; at most kTooManyRows
  int64_t num_overflow;  // slots within capacity that found no row
  int64_t num_invalid;   // ids outside [-1, num_experts)
  int64_t first_invalid_slot;
  int64_t first_invalid_id;
};
constexpr int kDigestStatusFields = sizeof(DigestStatus) / sizeof(int64_t);

// Pinned host memory, one for each thread, to which the digest writes the results that the host
// needs. Polling it waits for the digest alone, and not for later work in the stream.
struct Mailbox {
  DigestStatus status;
  int32_t counts[kMaxExperts + 1];  // the rows kept per expert, then the slots dropped
};

// Sums of rows stop here, one past the limit, so that they fit 32 bits.
constexpr uint32_t kTooManyRows = kMaxRows + 1;

struct AddRows {
  PMD_HOST_DEVICE uint32_t operator()(uint32_t a, uint32_t b) const {
    return Min(a, kTooManyRows - b) + b;
  }
};

// One expert's share of the result.
struct ExpertSpan {
  int offset;
  int kept;
  int dropped;   // slots beyond the capacity
  int overflow;  // slots that did not fit in the rows
};

struct DigestArgs {
  Integers ids;  // [num_slots]
  uint32_t num_slots = 0;
  int num_experts = 0;
  uint32_t alignment = 1;  // at most kTooManyRows
  int capacity = kMaxRows;
  bool pad_to_capacity = false;
  const int32_t* expert_rows = nullptr;  // [num_experts]: rows to set aside, whatever the counts
  int max_rows = kMaxRows;

  int32_t* row_map = nullptr;         // [num_slots]
  int32_t* counts = nullptr;          // [num_experts]
  int32_t* offsets = nullptr;         // [num_experts + 1], optional
  int32_t* expert_indices = nullptr;  // [max_rows], optional
  int32_t* num_dropped = nullptr;     // [1], optional
  DigestStatus* status = nullptr;     // optional
  Mailbox* mailbox = nullptr;         // optional, from OpenMailbox
  bool mails_counts = false;

  // The rows that an expert named by `count` slots takes up, padding included.
  PMD_HOST_DEVICE uint32_t RowsFor(int expert, int count) const {
    uint32_t rows = pad_to_capacity ? capacity : Min(count, capacity);
    if (expert_rows) rows = Max(expert_rows[expert], 0);
    if (alignment == 1) return rows;
    return Min((rows + alignment - 1) / alignment * alignment, kTooManyRows);
  }
  // `start` is the sum of RowsFor over the experts before this one, and `rows` its own.
  PMD_HOST_DEVICE ExpertSpan SpanOf(int count, uint32_t start, uint32_t rows) const {
    const int offset = Clip(start), wanted = Min(count, capacity);
    const int kept = Min(Min(wanted, Clip(rows)), max_rows - offset);
    return {offset, kept, count - wanted, wanted - kept};
  }
  PMD_HOST_DEVICE int Clip(uint32_t row) const { return Min<uint32_t>(row, max_rows); }
};

// An expert over capacity keeps its first slots.
void Digest(const CpuContext& ctx, const DigestArgs& args);
void Digest(const CudaContext& ctx, const DigestArgs& args);

// After Digest: gives the rows of each expert over capacity to its slots of highest `priority`
// instead. It needs `offsets`, and only `row_map` changes.
template <typename Ctx>
void ApplyPriority(const Ctx& ctx, const DigestArgs& args, Floats priority);

Mailbox* OpenMailbox(const CpuContext& ctx, const DigestArgs& args);
Mailbox* OpenMailbox(const CudaContext& ctx, const DigestArgs& args);
inline void AwaitMailbox(const CpuContext&, const DigestArgs&) {}
void AwaitMailbox(const CudaContext& ctx, const DigestArgs& args);

}  // namespace pmd
