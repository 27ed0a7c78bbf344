#include "ops/registration.h"

#include <algorithm>

namespace pmd {

std::vector<size_t> Operator::RequiredInputs() const {
  std::vector<size_t> positions;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_optional = inputs[i].find(paddle::Optional("")) != std::string::npos ||
                             std::count(may_lack.begin(), may_lack.end(), inputs[i]) > 0;
    if (!is_optional) positions.push_back(i);
  }
  return positions;
}

std::unordered_map<std::string, Operator>& Operators() {
  static std::unordered_map<std::string, Operator> operators;
  return operators;
}

std::unordered_map<std::string, DirectKernel>& Procedures() {
  static std::unordered_map<std::string, DirectKernel> procedures;
  return procedures;
}

OperatorBuilder::OperatorBuilder(const std::string& name, bool is_gradient)
    : paddles_(std::string(name), is_gradient),
      ours_(Operators()[is_gradient ? name + "_grad" : name]) {}

OperatorBuilder& OperatorBuilder::Inputs(Names names) {
  ours_.inputs = names;
  paddles_.Inputs(std::move(names));
  return *this;
}

OperatorBuilder& OperatorBuilder::Outputs(Names names) {
  ours_.outputs = names;
  paddles_.Outputs(std::move(names));
  return *this;
}

OperatorBuilder& OperatorBuilder::Attrs(Names declarations) {
  ours_.attributes = declarations;
  paddles_.Attrs(std::move(declarations));
  return *this;
}

OperatorBuilder& OperatorBuilder::MayLack(Names gradients) {
  ours_.may_lack = std::move(gradients);
  return *this;
}

OperatorBuilder& OperatorBuilder::SetKernelFn(paddle::KernelFunc kernel, DirectKernel direct) {
  ours_.kernel = std::move(direct);
  paddles_.SetKernelFn(kernel);
  return *this;
}

OperatorBuilder& OperatorBuilder::SetInferShapeFn(paddle::InferShapeFunc function) {
  paddles_.SetInferShapeFn(function);
  return *this;
}

OperatorBuilder& OperatorBuilder::SetInferDtypeFn(paddle::InferDtypeFunc function) {
  paddles_.SetInferDtypeFn(function);
  return *this;
}

}  // namespace pmd
