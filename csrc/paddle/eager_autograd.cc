#include "paddle/eager_autograd.h"

#include <dlfcn.h>

#include <cstring>

#include "paddle/utils/small_vector.h"

// Paddle's library exports these, but its wheel has no headers for them. They are the same from 2.6
// to 3.3. Only Paddle's own code touches their fields, so `room` need only be large enough.
#pragma GCC visibility push(default)
namespace egr {

using Slots = paddle::small_vector<std::vector<paddle::Tensor>, 15>;

class AutogradMeta;

class GradNodeBase {
 public:
  GradNodeBase(size_t num_results, size_t num_inputs);
  GradNodeBase(const GradNodeBase&);
  virtual ~GradNodeBase();
  virtual Slots operator()(Slots& gradients, bool create_graph, bool is_new_grad) = 0;
  virtual void ClearTensorWrappers() = 0;
  virtual std::shared_ptr<GradNodeBase> Copy() const = 0;
  virtual std::string name() = 0;

  Slots ApplyGradientHooks(const Slots& gradients);
  void SetGradInMeta(const paddle::Tensor& result, size_t slot);
  void SetGradOutMeta(const paddle::Tensor& input, size_t slot);

 private:
  alignas(16) char room[4096];
};

class TensorWrapper {
 public:
  TensorWrapper(const paddle::Tensor& tensor, bool no_need_buffer);
  TensorWrapper(const TensorWrapper&) = delete;
  ~TensorWrapper();

 private:
  alignas(16) char room[768];
};

class EagerUtils {
 public:
  static AutogradMeta* autograd_meta(paddle::Tensor* tensor);
  static std::shared_ptr<GradNodeBase> grad_node(const paddle::Tensor& tensor);
  static paddle::Tensor RecoverTensorWrapper(TensorWrapper* wrapper);
  static void SetHistory(AutogradMeta* meta, const std::shared_ptr<GradNodeBase>& node);
  static void SetOutRankWithSlot(AutogradMeta* meta, size_t slot);
};

// Paddle 3.3 casts a leaf's gradient to the dtype that its node remembers, and each operator calls
// this to renew that after a cast in place. Earlier versions do neither, and leave this null.
__attribute__((weak)) void CheckGradNodeAccumulation(const paddle::Tensor& input);

}  // namespace egr
#pragma GCC visibility pop

namespace pmd {
namespace {

// What a node runs. `paddle.grad` works on copies of the nodes, which share this.
struct Work {
  Backward backward;
  size_t num_inputs;
  bool has_hidden_inputs;
  std::vector<std::unique_ptr<egr::TensorWrapper>> saved;  // null for an absent tensor
};

// Gives `found` a history that raises when differentiated, unless they are constants.
void ForbidSecondDerivative(Tensors& found, const Tensors& gradients, const Tensors& saved,
                            bool has_hidden_inputs) {
  const WithGil locked;
  Step step;
  for (const Tensors* sources : {&gradients, &saved}) {
    for (const Tensor& source : *sources) {
      if (source.defined() && NeedsGradient(ToPython(source).get())) step.inputs.push_back(source);
    }
  }
  if (step.inputs.empty() && !has_hidden_inputs) return;
  step.backward = [](const Tensors&, const Tensors&) -> Tensors {
    RaiseRuntimeError("paddle_moe_dispatch's calls have no second derivative");
  };
  for (Tensor& gradient : found) {
    if (!gradient.defined()) continue;
    const Object result = ToPython(Detached(gradient));
    Record(step, {result.get()});
    gradient = TensorOf(result.get());
  }
}

class Node : public egr::GradNodeBase {
 public:
  Node(std::shared_ptr<Work> work, size_t num_results)
      : GradNodeBase(num_results, work->num_inputs), work_(std::move(work)) {}

  egr::Slots operator()(egr::Slots& slots, bool create_graph, bool) override {
    if (!work_) RaiseFreedGraph();
    Tensors gradients, saved;
    for (const auto& slot : ApplyGradientHooks(slots)) {
      gradients.push_back(!slot.empty() && slot[0].initialized() ? slot[0] : Tensor());
    }
    for (const auto& wrapper : work_->saved) {
      saved.push_back(wrapper ? egr::EagerUtils::RecoverTensorWrapper(wrapper.get()) : Tensor());
    }
    Tensors found = work_->backward(gradients, saved);
    found.resize(work_->num_inputs);
    if (create_graph) ForbidSecondDerivative(found, gradients, saved, work_->has_hidden_inputs);
    // A slot with no tensor at all would keep the node behind it waiting.
    egr::Slots results;
    for (Tensor& gradient : found) results.push_back({std::move(gradient)});
    return results;
  }

  void ClearTensorWrappers() override { work_.reset(); }
  std::shared_ptr<GradNodeBase> Copy() const override { return std::make_shared<Node>(*this); }
  std::string name() override { return "pmd_backward"; }

  bool is_freed() const { return !work_; }

 private:
  std::shared_ptr<Work> work_;
};

}  // namespace

void Record(Step step, const std::vector<PyObject*>& results) {
  const auto work = std::make_shared<Work>(
      Work{std::move(step.backward), step.inputs.size(), step.has_hidden_inputs});
  const std::shared_ptr<egr::GradNodeBase> node = std::make_shared<Node>(work, results.size());
  for (size_t i = 0; i < step.inputs.size(); ++i) {
    if (egr::CheckGradNodeAccumulation) egr::CheckGradNodeAccumulation(step.inputs[i]);
    node->SetGradOutMeta(step.inputs[i], i);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Tensor& result = TensorOf(results[i]);
    egr::AutogradMeta* meta = egr::EagerUtils::autograd_meta(&result);
    egr::EagerUtils::SetOutRankWithSlot(meta, i);
    egr::EagerUtils::SetHistory(meta, node);
    SetNeedsGradient(results[i]);
    node->SetGradInMeta(result, i);
  }
  for (const Tensor& tensor : step.saved) {
    work->saved.emplace_back(tensor.defined() ? new egr::TensorWrapper(tensor, false) : nullptr);
  }
}

bool IsFreed(const Tensor& result) {
  const auto node = std::dynamic_pointer_cast<Node>(egr::EagerUtils::grad_node(result));
  return !node || node->is_freed();
}

bool CanRecord() {
  // Compares the table of virtual functions of one of Paddle's own nodes with the order above.
  Dl_info found;
  if (!dladdr(reinterpret_cast<void*>(&egr::EagerUtils::grad_node), &found)) return false;
  void* const paddle = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const auto table = static_cast<void**>(dlsym(paddle, "_ZTVN3egr15RunCustomOpNodeE"));
  if (!table) return false;
  void** entry = table + 4;  // past the offset, the type and the two destructors
  for (const char* name : {"clER", "ClearTensorWrappers", "4Copy", "4name"}) {
    const bool is_named = dladdr(*entry++, &found) && found.dli_sname;
    if (!is_named || !std::strstr(found.dli_sname, name)) return false;
  }
  return !dladdr(entry, &found) || found.dli_saddr != table;  // it ends there
}

}  // namespace pmd
