// Include after the context's ForEach.
#pragma once

#include "kernels/slots/slots.h"

namespace pmd {

template <typename Ctx>
void Fill(const Ctx& ctx, int32_t* data, int64_t count, int32_t value) {
  ForEach(ctx, count, [=] PMD_LAMBDA(int64_t i) { data[i] = value; });
}

template <typename Ctx>
void SlotsToRows(const Ctx& ctx, const RowMap& map, const void* per_slot, Words per_row) {
  const int64_t num_slots = map.num_tokens * map.top_k;
  ForEach(ctx, Max(num_slots, map.num_rows), [=] PMD_LAMBDA(int64_t i) {
    if (i < map.num_rows && map.expert_indices[i] < 0) per_row.CopyFrom(i, nullptr, 0);
    if (i < num_slots && InRange(map.rows[i], map.num_rows)) {
      per_row.CopyFrom(map.rows[i], per_slot, i);
    }
  });
}

template <typename Ctx>
void RowsToSlots(const Ctx& ctx, const RowMap& map, const void* per_row, Words per_slot) {
  ForEach(ctx, map.num_tokens * map.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const int row = map.rows[slot];
    per_slot.CopyFrom(slot, InRange(row, map.num_rows) ? per_row : nullptr, row);
  });
}

template <typename Ctx>
void AddSlotsToRows(const Ctx& ctx, const RowMap& map, Floats per_slot, Floats per_row) {
  ForEach(ctx, map.num_rows, [=] PMD_LAMBDA(int64_t row) { per_row.Store(row, 0.0f); });
  // Slots that share a row each find, and store, the same sum.
  ForEach(ctx, map.num_tokens * map.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const int row = map.rows[slot];
    if (!InRange(row, map.num_rows)) return;
    const int64_t first = slot / map.top_k * map.top_k;
    double sum = 0;
    for (int64_t other = first; other < first + map.top_k; ++other) {
      if (map.rows[other] == row) sum += per_slot.Load<double>(other);
    }
    per_row.Store(row, sum);
  });
}

template <typename Ctx>
void InvertRowMap(const Ctx& ctx, const RowMap& map, int32_t* slot_of_row) {
  Fill(ctx, slot_of_row, map.num_rows, -1);
  ForEach(ctx, map.num_tokens * map.top_k, [=] PMD_LAMBDA(int64_t slot) {
    if (InRange(map.rows[slot], map.num_rows)) slot_of_row[map.rows[slot]] = slot;
  });
}

template <typename Ctx>
void ConvertFloats(const Ctx& ctx, Floats from, Floats to, int64_t count) {
  ForEach(ctx, count, [=] PMD_LAMBDA(int64_t i) { to.Store(i, from.Load<float>(i)); });
}

PMD_HOST_DEVICE bool RepeatsEarlierId(Integers ids, int64_t slot, int top_k) {
  for (int64_t other = slot / top_k * top_k; other < slot; ++other) {
    if (ids[other] == ids[slot]) return true;
  }
  return false;
}

template <typename Ctx>
void KeepFirstSlots(const Ctx& ctx, Integers ids, int64_t num_tokens, int top_k, int64_t* kept) {
  ForEach(ctx, num_tokens * top_k, [=] PMD_LAMBDA(int64_t slot) {
    kept[slot] = ids[slot] >= 0 && RepeatsEarlierId(ids, slot, top_k) ? -1 : ids[slot];
  });
}

template <typename Ctx>
void DensifyRowMap(const Ctx& ctx, const RowMap& map, int num_experts, int32_t* dense) {
  Fill(ctx, dense, map.num_tokens * num_experts, -1);
  ForEach(ctx, map.num_tokens * map.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const int row = map.rows[slot];
    if (!InRange(row, map.num_rows) || !InRange(map.expert_indices[row], num_experts)) return;
    dense[slot / map.top_k * num_experts + map.expert_indices[row]] = row;
  });
}

template <typename Ctx>
void SparsifyRowMap(const Ctx& ctx, const SparsifyArgs& args) {
  Fill(ctx, args.expert_indices, args.num_rows, -1);
  ForEach(ctx, args.num_tokens * args.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const int64_t token = slot / args.top_k, first = token * args.top_k, id = args.ids[slot];
    int row = InRange(id, args.num_experts) ? args.dense[token * args.num_experts + id] : -1;
    if (!InRange(row, args.num_rows)) row = -1;
    int64_t sorted = first;
    for (int64_t other = first; other < first + args.top_k; ++other) {
      sorted += args.ids[other] < id || (args.ids[other] == id && other < slot);
    }
    const bool owns_row = row >= 0 && !RepeatsEarlierId(args.ids, slot, args.top_k);
    args.by_slot[slot] = row;
    args.by_expert[sorted] = owns_row ? row : -1;
    if (owns_row) args.expert_indices[row] = static_cast<int32_t>(id);
  });
}

}  // namespace pmd
