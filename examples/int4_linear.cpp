// Quantizes bf16 weights to int4, then runs a linear layer on them as one kernel.

#include <fusemm/fusemm.h>

#include <iostream>

using namespace fusemm;

namespace {

constexpr std::int64_t kGroup = 128;

// Gives the codes, the scales and the zero points.
std::vector<Tensor> quantized(const Tensor& weight) {
  Graph graph;
  const QuantizedWeights weights =
      quantize_weights(graph.parameter(weight.type()), {.group_size = kGroup, .symmetric = false});
  for (const Value& part : {weights.codes, weights.scale, *weights.zero}) graph.output(part);
  return compile(graph).run({&weight, 1});
}

Graph layer(const std::vector<Tensor>& inputs) {
  Graph graph;
  const QuantizedWeights weights{.codes = graph.parameter(inputs[0].type()).named("codes"),
                                 .scale = graph.parameter(inputs[1].type()).named("scale"),
                                 .zero = graph.parameter(inputs[2].type()).named("zero"),
                                 .group_size = kGroup};
  const Value x = graph.parameter(inputs[3].type()).named("x");
  graph.output(linear(x, weights, {.activation = Activation::Silu}));
  return graph;
}

}  // namespace

int main() try {
  std::vector<Tensor> inputs = quantized(Tensor::random({DType::BF16, {512, 1024}}, 1, 0.02));
  inputs.push_back(Tensor::random({DType::BF16, {16, 1024}}, 2));

  const Graph graph = layer(inputs);
  const Program program = compile(graph, {.constants = {0, 1, 2}, .strict = true});
  std::cout << program.explanation().text() << '\n';

  const Comparison comparison = compare(program.run(inputs)[0], evaluate(graph, inputs)[0]);
  std::cout << "Against the reference: " << to_string(comparison) << '\n';
  return comparison.within(default_tolerance(DType::BF16)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
