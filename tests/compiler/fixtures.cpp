#include "tests/compiler/fixtures.h"

#include <cstdlib>
#include <filesystem>

#include "backends/cpu/backend.h"
#include "fusemm/evaluate.h"
#include "support/environment.h"

namespace fusemm::compiler {

Value project(const Value& x, const Value& w, Precision precision) {
  return dot_general(
      x, w, {.lhs_contracting = {1}, .rhs_contracting = {1}, .result_type = DType::F32, .precision = precision});
}

Graph dense_layer(int64_t m, int64_t n, int64_t k, const Layout& x_layout, const Layout& out_layout) {
  Graph graph;
  const Value x = graph.parameter({DType::BF16, {m, k}}, x_layout).named("x");
  const Value w = graph.parameter({DType::BF16, {n, k}}).named("w");
  const Value bias = graph.parameter({DType::F32, {n}}).named("bias");
  graph.output(convert(maximum(project(x, w).named("matmul") + bias, 0), DType::BF16), out_layout);
  return graph;
}

Graph fp8_layer(int64_t m, int64_t n, int64_t k) {
  Graph graph;
  const Value x = convert(graph.parameter({DType::E4M3, {m, k}}).named("x"), DType::F32);
  const Value w = convert(graph.parameter({DType::E4M3, {k, n}}).named("w"), DType::F32);
  const Value scale = graph.parameter({DType::F32, {}}).named("scale");
  const Value out_scale = graph.parameter({DType::F32, {}}).named("out_scale");
  const Value y = maximum(project(x * scale, transpose(w)), 0);
  graph.output(convert(clamp(y * out_scale, -448, 448), DType::E4M3));
  graph.output(reduce_max(abs(y), {0, 1}));
  return graph;
}

Graph chain(int64_t m, int layers) {
  Graph graph;
  Value x = graph.parameter({DType::BF16, {m, 64}});
  for (int layer = 0; layer < layers; ++layer) {
    x = convert(tanh(project(x, graph.parameter({DType::BF16, {64, 64}})) * 0.125), DType::BF16);
  }
  graph.output(x);
  return graph;
}

Graph softmax_layer(int64_t m, int64_t n, int64_t k) {
  Graph graph;
  const Value x = graph.parameter({DType::BF16, {m, k}});
  const Value logits = project(x, graph.parameter({DType::BF16, {n, k}}));
  const Value powers = exp(logits - reduce_max(logits, {1}, true));
  graph.output((powers / reduce_sum(powers, {1}, true)).named("softmax"));
  return graph;
}

std::vector<Tensor> random_inputs(const Graph& graph) {
  std::vector<Tensor> inputs;
  for (const TensorType& type : graph.parameter_types()) inputs.push_back(Tensor::random(type, inputs.size() + 1));
  return inputs;
}

void expect_right(const Graph& graph, std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const std::vector<Tensor> expected = evaluate(graph, inputs);
  ASSERT_EQ(outputs.size(), expected.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Comparison comparison = compare(outputs[i], expected[i]);
    EXPECT_TRUE(comparison.within(default_tolerance(expected[i].type().dtype)))
        << "out" << i << " " << to_string(expected[i].type()) << ": " << to_string(comparison);
  }
}

Platform cpu_with(std::vector<Backend> backends) { return {{}, std::move(backends)}; }

plan::Candidate renamed(const plan::Request& request, std::string kernel, double estimated_us) {
  plan::Candidate candidate = cpu::offer(request).candidates.at(0);
  candidate.kernel = std::move(kernel);
  candidate.estimated_us = estimated_us;
  return candidate;
}

PrivateTuningFile::PrivateTuningFile()
    : folder_(testing::TempDir() + "fusemm-tuning-XXXXXX"), earlier_(environment("FUSEMM_TUNING_FILE")) {
  if (mkdtemp(folder_.data()) == nullptr) throw Error("cannot make " + folder_);
  setenv("FUSEMM_TUNING_FILE", path().c_str(), 1);
}

PrivateTuningFile::~PrivateTuningFile() {
  setenv("FUSEMM_TUNING_FILE", earlier_.value_or("").c_str(), 1);
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

}  // namespace fusemm::compiler
