// Runs the released model with Paddle Inference: server PROGRAM PARAMETERS RESULT < inputs
// Each input is its two dimensions and then its values, as text. The result is raw float32.
#include <fstream>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

// Paddle's wheels have the inference library but not its header, so the few calls are declared
// here.
namespace paddle {
struct AnalysisConfig {
  AnalysisConfig(const std::string& program, const std::string& parameters);
  void EnableNewIR(bool enable);
  void EnableNewExecutor(bool enable);
  alignas(64) char fields[1 << 16];  // more than the real class takes
};
}  // namespace paddle

namespace paddle_infer {
struct Tensor {
  void Reshape(const std::vector<int>& shape);
  std::vector<int> shape() const;
  template <typename T>
  void CopyFromCpu(const T* data);
  template <typename T>
  void CopyToCpu(T* data) const;
};
struct Predictor {
  std::unique_ptr<Tensor> GetInputHandle(const std::string& name);
  std::unique_ptr<Tensor> GetOutputHandle(const std::string& name);
  std::vector<std::string> GetOutputNames();
  bool Run();
};
std::shared_ptr<Predictor> CreatePredictor(const paddle::AnalysisConfig& config);
}  // namespace paddle_infer

// Tensors are released and never deleted, since their real size is not known here.
template <typename T>
void Feed(paddle_infer::Predictor& predictor, const std::string& name) {
  int rows, columns;
  std::cin >> rows >> columns;
  std::vector<T> values(rows * columns);
  for (T& value : values) std::cin >> value;
  paddle_infer::Tensor* input = predictor.GetInputHandle(name).release();
  input->Reshape({rows, columns});
  input->CopyFromCpu(values.data());
}

int main(int, char** arguments) {
  paddle::AnalysisConfig config(arguments[1], arguments[2]);
#if PADDLE_MAJOR >= 3
  config.EnableNewIR(true);
  config.EnableNewExecutor(true);
#endif
  const auto predictor = paddle_infer::CreatePredictor(config);
  Feed<int64_t>(*predictor, "input_0");
  Feed<float>(*predictor, "input_1");
  Feed<float>(*predictor, "input_2");
  if (!predictor->Run()) return 1;
  const auto* output = predictor->GetOutputHandle(predictor->GetOutputNames()[0]).release();
  std::vector<float> result(output->shape()[0]);
  output->CopyToCpu(result.data());
  std::ofstream(arguments[3], std::ios::binary)
      .write(reinterpret_cast<char*>(result.data()), sizeof(float) * result.size());
}
