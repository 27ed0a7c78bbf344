// Checks of operator inputs, and the kernels' views of those that pass. An exported model reaches
// the operators with no Python in between, so every check of a tensor is here.
#pragma once

#include <initializer_list>
#include <sstream>

#include "kernels/common/numeric.h"
#include "paddle/internals.h"

#define PMD_REQUIRE(condition, ...)                                     \
  do {                                                                  \
    if (!(condition)) ::pmd::RaiseValueError(::pmd::Text(__VA_ARGS__)); \
  } while (false)

namespace pmd {

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// A size that RequireShape leaves free, and that shape inference does not know.
constexpr int64_t kAny = -1;

std::string ShapeText(const Shape& shape);
void RequireRange(int64_t value, const char* name, int64_t low, int64_t high);
void RequireDtype(const Tensor& tensor, const char* name, std::initializer_list<DataType> dtypes);
// `form` names the axes, as in "[T, H]". Returns the shape.
Shape RequireShape(const Tensor& tensor, const char* name, const char* form, const Shape& expected);

// An input of no rows may be of any width, and Paddle lets a result's size wrap around.
void RequireAddressable(const Shape& shape, DataType dtype);

// Null for a tensor that is absent or has no elements.
template <typename T = void>
T* DataOf(const Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return nullptr;
  return static_cast<T*>(const_cast<void*>(tensor.data()));
}

inline int64_t ItemBytes(const Tensor& tensor) { return phi::SizeOf(tensor.dtype()); }
bool IsFloat8(DataType dtype);

// float16, bfloat16, float32 or float64. An absent tensor gives empty Floats.
Floats FloatsOf(const Tensor& tensor, const char* name);
Integers IntegersOf(const Tensor& tensor, const char* name);

// Expert ids: [T, K], or [T] for K = 1.
struct Slots {
  Integers ids;
  int64_t num_tokens;
  int top_k;

  int64_t size() const { return num_tokens * top_k; }
};
Slots SlotsOf(const Tensor& expert_idx);

// One value for each slot: [T, K], or [T] for K = 1.
void RequirePerSlot(const Tensor& tensor, const char* name, int64_t num_tokens, int top_k);

// For an int32 tensor that a gradient operator saved. If Paddle's own node runs a second time after
// freeing its saved tensors, it passes the incoming gradient in their place.
inline void RequireRetained(const Tensor& saved) {
  if (!saved.defined() || saved.dtype() != DataType::INT32) RaiseFreedGraph();
}

// A row map for `num_rows` rows, which kAny takes from `expert_indices`.
RowMap RowMapOf(const Tensor& row_map, const Tensor& expert_indices, int64_t num_rows = kAny);

}  // namespace pmd
