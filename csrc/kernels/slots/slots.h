// Kernels that handle one number per slot. Each is written once for both devices, in slots_impl.h.
#pragma once

#include "kernels/common/numeric.h"

namespace pmd {

// An array whose elements are only copied.
struct Words {
  void* data = nullptr;
  int bytes = 0;  // 2, 4 or 8

  PMD_HOST_DEVICE void CopyFrom(int64_t to, const void* source, int64_t from) const {
    if (bytes == 2) Copy<uint16_t>(to, source, from);
    if (bytes == 4) Copy<uint32_t>(to, source, from);
    if (bytes == 8) Copy<uint64_t>(to, source, from);
  }

 private:
  template <typename Word>
  PMD_HOST_DEVICE void Copy(int64_t to, const void* source, int64_t from) const {
    static_cast<Word*>(data)[to] = source ? static_cast<const Word*>(source)[from] : 0;
  }
};

// per_row[row of slot] = per_slot[slot], and 0 on padding.
template <typename Ctx>
void SlotsToRows(const Ctx& ctx, const RowMap& map, const void* per_slot, Words per_row);

// per_slot[slot] = per_row[row of slot], and 0 for an empty slot.
template <typename Ctx>
void RowsToSlots(const Ctx& ctx, const RowMap& map, const void* per_row, Words per_slot);

// The gradient of RowsToSlots where slots of one token may share a row: they add up, in order.
template <typename Ctx>
void AddSlotsToRows(const Ctx& ctx, const RowMap& map, Floats per_slot, Floats per_row);

// slot_of_row[row], and -1 on padding.
template <typename Ctx>
void InvertRowMap(const Ctx& ctx, const RowMap& map, int32_t* slot_of_row);

template <typename Ctx>
void ConvertFloats(const Ctx& ctx, Floats from, Floats to, int64_t count);

// Empties each slot that repeats an earlier id of its token.
template <typename Ctx>
void KeepFirstSlots(const Ctx& ctx, Integers ids, int64_t num_tokens, int top_k, int64_t* kept);

// dense[token, expert] = the token's row for that expert, or -1.
template <typename Ctx>
void DensifyRowMap(const Ctx& ctx, const RowMap& map, int num_experts, int32_t* dense);

// The reverse of DensifyRowMap, given the ids.
struct SparsifyArgs {
  const int32_t* dense = nullptr;  // [num_tokens, num_experts]
  Integers ids;                    // [num_tokens, top_k]
  int64_t num_tokens = 0;
  int top_k = 0;
  int num_experts = 0;
  int64_t num_rows = 0;

  int32_t* by_slot = nullptr;         // [num_tokens, top_k]; repeated ids share a row
  int32_t* by_expert = nullptr;       // [num_tokens, top_k]; each row once, in ascending expert id
  int32_t* expert_indices = nullptr;  // [num_rows]
};

template <typename Ctx>
void SparsifyRowMap(const Ctx& ctx, const SparsifyArgs& args);

}  // namespace pmd
