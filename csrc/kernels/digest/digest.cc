// A stable counting sort. Each thread counts a run of consecutive slots, then assigns their rows.
#include "kernels/digest/digest.h"

#include <algorithm>
#include <vector>

#include "kernels/common/parallel.h"

namespace pmd {
namespace {

struct Run {
  int64_t begin, end;
  std::vector<int> cursor;  // per expert: this run's slots, then its next row
  int64_t num_invalid = 0;
  int64_t first_invalid = 0;
};

void Count(const DigestArgs& args, Run& run) {
  for (int64_t slot = run.begin; slot < run.end; ++slot) {
    const int64_t id = args.ids[slot];
    if (InRange(id, args.num_experts)) {
      ++run.cursor[id];
    } else if (id != -1 && run.num_invalid++ == 0) {
      run.first_invalid = slot;
    }
  }
}

// `ends` has the row after each expert's last kept one.
void Place(const DigestArgs& args, const std::vector<int>& ends, Run& run) {
  for (int64_t slot = run.begin; slot < run.end; ++slot) {
    const int64_t id = args.ids[slot];
    const bool kept = InRange(id, args.num_experts) && run.cursor[id] < ends[id];
    args.row_map[slot] = kept ? run.cursor[id]++ : -1;
  }
}

}  // namespace

void Digest(const CpuContext&, const DigestArgs& args) {
  const int64_t num_slots = args.num_slots;
  const int parts = ThreadsFor(16 * num_slots);
  std::vector<Run> runs;
  for (int part = 0; part < parts; ++part) {
    runs.push_back({num_slots * part / parts, num_slots * (part + 1) / parts,
                    std::vector<int>(args.num_experts)});
  }
  RunParts(parts, [&](int part) { Count(args, runs[part]); });

  if (args.expert_indices) std::fill_n(args.expert_indices, args.max_rows, -1);
  DigestStatus status{};
  uint32_t start = 0;
  int num_dropped = 0;
  std::vector<int> ends(args.num_experts);
  for (int e = 0; e < args.num_experts; ++e) {
    int count = 0;
    for (const Run& run : runs) count += run.cursor[e];
    const uint32_t rows = args.RowsFor(e, count);
    const ExpertSpan span = args.SpanOf(count, start, rows);
    start = AddRows{}(start, rows);
    args.counts[e] = span.kept;
    if (args.offsets) args.offsets[e] = span.offset;
    ends[e] = span.offset + span.kept;
    num_dropped += span.dropped;
    status.num_overflow += span.overflow;
    if (args.expert_indices) std::fill_n(args.expert_indices + span.offset, span.kept, e);
    int before = 0;
    for (Run& run : runs) {
      const int own = run.cursor[e];
      run.cursor[e] = span.offset + Min(before, span.kept);
      before += own;
    }
  }
  if (args.offsets) args.offsets[args.num_experts] = args.Clip(start);
  RunParts(parts, [&](int part) { Place(args, ends, runs[part]); });

  status.rows_needed = start;
  for (const Run& run : runs) {
    if (run.num_invalid > 0 && status.num_invalid == 0) {
      status.first_invalid_slot = run.first_invalid;
      status.first_invalid_id = args.ids[run.first_invalid];
    }
    status.num_invalid += run.num_invalid;
  }
  if (args.num_dropped) *args.num_dropped = num_dropped;
  if (args.status) *args.status = status;
  if (args.mailbox) args.mailbox->status = status;
  if (args.mails_counts)
    *std::copy_n(args.counts, args.num_experts, args.mailbox->counts) = num_dropped;
}

Mailbox* OpenMailbox(const CpuContext&, const DigestArgs&) {
  thread_local Mailbox mailbox;
  return &mailbox;
}

}  // namespace pmd
