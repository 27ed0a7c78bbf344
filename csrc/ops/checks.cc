#include "ops/checks.h"

#include <algorithm>

namespace pmd {

std::string ShapeText(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

void RequireRange(int64_t value, const char* name, int64_t low, int64_t high) {
  PMD_REQUIRE(low <= value && value <= high, name, " is ", value, "; expected ", low, " to ", high);
}

void RequireDtype(const Tensor& tensor, const char* name, std::initializer_list<DataType> dtypes) {
  PMD_REQUIRE(tensor.defined(), name, " is missing");
  if (std::count(dtypes.begin(), dtypes.end(), tensor.dtype()) > 0) return;
  std::string expected;
  for (auto dtype = dtypes.begin(); dtype != dtypes.end(); ++dtype) {
    if (std::count(dtypes.begin(), dtype, *dtype) > 0) continue;
    expected += (expected.empty() ? "" : " or ") + NameOf(*dtype);
  }
  RaiseValueError(Text(name, " has dtype ", NameOf(tensor.dtype()), "; expected ", expected));
}

Shape RequireShape(const Tensor& tensor, const char* name, const char* form,
                   const Shape& expected) {
  PMD_REQUIRE(tensor.defined(), name, " is missing");
  const Shape shape = tensor.shape();
  const bool fits =
      std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(),
                 [](int64_t got, int64_t want) { return want == kAny || got == want; });
  const bool is_free = std::count(expected.begin(), expected.end(), kAny) == expected.size();
  PMD_REQUIRE(fits, name, " has shape ", ShapeText(shape), "; expected ", form,
              is_free ? "" : " = " + ShapeText(expected));
  return shape;
}

void RequireAddressable(const Shape& shape, DataType dtype) {
  int64_t bytes = phi::SizeOf(dtype);
  for (int64_t size : shape) {
    PMD_REQUIRE(!__builtin_mul_overflow(bytes, Max<int64_t>(size, 1), &bytes), "a result of shape ",
                ShapeText(shape), " takes 2^63 bytes or more; expected fewer");
  }
}

bool IsFloat8(DataType dtype) { return NameOf(dtype).rfind("float8", 0) == 0; }

Floats FloatsOf(const Tensor& tensor, const char* name) {
  if (!tensor.defined()) return {};
  RequireDtype(tensor, name,
               {DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32, DataType::FLOAT64});
  const DataType dtype = tensor.dtype();
  return {DataOf(tensor), dtype == DataType::FLOAT16    ? FloatType::kFloat16
                          : dtype == DataType::BFLOAT16 ? FloatType::kBFloat16
                          : dtype == DataType::FLOAT32  ? FloatType::kFloat32
                                                        : FloatType::kFloat64};
}

Integers IntegersOf(const Tensor& tensor, const char* name) {
  RequireDtype(tensor, name, {DataType::INT32, DataType::INT64});
  return {DataOf(tensor), tensor.dtype() == DataType::INT64};
}

namespace {

int CheckedTopK(const char* name, int64_t num_tokens, int64_t top_k) {
  PMD_REQUIRE(1 <= top_k && top_k <= kMaxTopK, name, " has ", top_k,
              " slots per token; expected 1 to ", kMaxTopK);
  PMD_REQUIRE(num_tokens <= kMaxRows / top_k, name, " has ", num_tokens, " x ", top_k,
              " slots; expected fewer than 2^31");
  return static_cast<int>(top_k);
}

}  // namespace

Slots SlotsOf(const Tensor& expert_idx) {
  const Integers ids = IntegersOf(expert_idx, "expert_idx");
  const Shape shape = expert_idx.shape();
  PMD_REQUIRE(shape.size() == 1 || shape.size() == 2, "expert_idx has shape ", ShapeText(shape),
              "; expected [T, K] or [T]");
  return {ids, shape[0], CheckedTopK("expert_idx", shape[0], shape.size() == 1 ? 1 : shape[1])};
}

void RequirePerSlot(const Tensor& tensor, const char* name, int64_t num_tokens, int top_k) {
  if (!tensor.defined() || (top_k == 1 && tensor.shape() == Shape{num_tokens})) return;
  RequireShape(tensor, name, "[T, K]", {num_tokens, top_k});
}

RowMap RowMapOf(const Tensor& row_map, const Tensor& expert_indices, int64_t num_rows) {
  RequireDtype(row_map, "row_map", {DataType::INT32});
  const Shape shape = RequireShape(row_map, "row_map", "[T, K]", {kAny, kAny});
  if (num_rows == kAny) {
    RequireDtype(expert_indices, "expert_indices", {DataType::INT32});
    num_rows = RequireShape(expert_indices, "expert_indices", "[N]", {kAny})[0];
  }
  RequireRange(num_rows, "the number of rows", 0, kMaxRows);
  return {DataOf<int32_t>(row_map), DataOf<int32_t>(expert_indices), shape[0],
          CheckedTopK("row_map", shape[0], shape[1]), num_rows};
}

}  // namespace pmd
