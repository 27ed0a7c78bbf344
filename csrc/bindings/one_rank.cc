// The digest of a Dispatcher on one rank. It also checks the rest of the dispatch's inputs, and
// brings the counts to the host in the read that finds N.
#include "ops/digest.h"
#include "ops/registration.h"

namespace pmd {
namespace {

Tensors DigestForDispatch(const Tensor& x, const Tensor& scale, const Tensor& expert_idx,
                          const Tensor& weights, const Tensor& priority, int64_t num_experts,
                          int64_t padding_alignment, int64_t capacity) {
  RequireDispatchInputs(Device(x, "x"), x, scale, expert_idx, weights);
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  const Tensor on_host = Allocate({num_experts + 1}, DataType::INT32, phi::CPUPlace());
  Tensors route = DigestInto(DataOf<int32_t>(on_host), expert_idx, priority, Tensor(), num_experts,
                             padding_alignment, capacity, false, kUnset);
  route.back() = on_host;  // in place of the status
  return route;
}

const bool registered =
    Procedures().emplace("digest_for_dispatch", AsDirectKernel(DigestForDispatch)).second;

}  // namespace
}  // namespace pmd
