// An FP8 linear layer with a scale per token and per channel, a bias and a ReLU, as one kernel.

#include <fusemm/fusemm.h>

#include <iostream>

using namespace fusemm;

namespace {

Graph linear_layer(std::int64_t tokens, std::int64_t outputs, std::int64_t inputs) {
  Graph graph;
  const Value x = graph.parameter({DType::E4M3, {tokens, inputs}}).named("x");
  const Value w = graph.parameter({DType::E4M3, {outputs, inputs}}).named("w");
  const Value x_scale = graph.parameter({DType::F32, {tokens, 1}}).named("x_scale");
  const Value w_scale = graph.parameter({DType::F32, {outputs, 1}}).named("w_scale");
  const Value bias = graph.parameter({DType::F32, {outputs}}).named("bias");

  const Value y = dot_general(convert(x, DType::F32) * x_scale, convert(w, DType::F32) * w_scale,
                              {.lhs_contracting = {1}, .rhs_contracting = {1}});
  graph.output(convert(maximum(y + bias, 0), DType::BF16));
  return graph;
}

}  // namespace

int main() try {
  const Graph graph = linear_layer(16, 512, 1024);
  Options options;
  options.constants = {1};  // The weights are packed once.
  options.strict = true;    // Anything left unfused is an error.
  const Program program = compile(graph, options);
  std::cout << program.explanation().text() << '\n';

  // A server would pass its own device buffers and stream to the other `run`.
  std::vector<Tensor> inputs;
  for (const TensorType& type : graph.parameter_types()) inputs.push_back(Tensor::random(type, inputs.size()));
  const Comparison comparison = compare(program.run(inputs)[0], evaluate(graph, inputs)[0]);
  std::cout << "Against the reference: " << to_string(comparison) << '\n';
  return comparison.within(default_tolerance(DType::BF16)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
