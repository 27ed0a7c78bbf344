// A Dispatcher's eager dispatch on one rank: a digest and a permute in one call. The read that
// finds N also brings the counts to the host.
#include "ops/digest.h"
#include "ops/registration.h"

namespace pmd {
namespace {

// A copy of up to this many bytes starts before the host knows N, on the guess that no slot is
// empty. A wrong guess wastes about as much time as a right one saves.
constexpr int64_t kMostGuessedBytes = 32 << 20;

Tensors DispatchOnOneRank(const Tensor& x, const Tensor& scale, const Tensor& expert_idx,
                          const Tensor& weights, const Tensor& priority, int64_t num_experts,
                          int64_t padding_alignment, int64_t capacity) {
  const Device device(x, "x");
  RequireDispatchInputs(device, x, scale, expert_idx, weights);
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  const Tensor on_host = Allocate({num_experts + 1}, DataType::INT32, phi::CPUPlace());
  Tensors rows;
  const auto guess = [&](const RowMap& map) {
    if (map.num_rows <= kMostGuessedBytes / RowBytes(x)) rows = ScatterBy(device, map, x, scale);
  };
  const EagerDigest eager{DataOf<int32_t>(on_host), guess};
  Tensors results = DigestInto(&eager, expert_idx, priority, Tensor(), num_experts,
                               padding_alignment, capacity, false, kUnset);
  const Tensor &row_map = results[0], &expert_indices = results[3];
  if (rows.empty() || rows[0].shape()[0] != expert_indices.numel()) {
    rows.clear();
    rows = ScatterBy(device, RowMapOf(row_map, expert_indices), x, scale);
  }
  results.back() = on_host;  // in place of the status
  results.insert(results.end(), rows.begin(), rows.end());
  return results;
}

// Paddle does not know these two, so no saved model can hold them.
const bool registered = [] {
  Operators()["dispatch_on_one_rank"] = {
      {"X", paddle::Optional("Scale"), "ExpertIdx", paddle::Optional("Weights"),
       paddle::Optional("Priority")},
      {"RowMap", "Counts", "Offsets", "ExpertIndices", "NumDropped", "OnHost", "Y", "YScale"},
      {"num_experts", "padding_alignment", "capacity"},
      AsDirectKernel(DispatchOnOneRank)};
  Operators()["dispatch_on_one_rank_grad"] = {
      {"RowMap", paddle::Grad("Y")}, {paddle::Grad("X")}, {}, AsDirectKernel(ScatterRowsGrad)};
  return true;
}();

}  // namespace
}  // namespace pmd
