// Quantizes bf16 weights to FP8 in blocks of 128x128, then runs a SwiGLU MLP on them in three launches.

#include <fusemm/fusemm.h>

#include <iostream>

using namespace fusemm;

namespace {

constexpr std::int64_t kBlock = 128, kHidden = 512, kIntermediate = 1024;

// Gives the codes and the scales.
std::vector<Tensor> quantized(const Tensor& weight) {
  Graph graph;
  const QuantizedValue blocks =
      quantize_dynamic(graph.parameter(weight.type()), DType::E4M3, {.block = {kBlock, kBlock}});
  graph.output(blocks.codes);
  graph.output(blocks.scale);
  return compile(graph).run({&weight, 1});
}

Graph mlp(const std::vector<Tensor>& inputs) {
  Graph graph;
  const auto weights = [&](int first, const std::string& name) {
    return QuantizedWeights{.codes = graph.parameter(inputs[first].type()).named(name),
                            .scale = graph.parameter(inputs[first + 1].type()).named(name + "_scale"),
                            .group_size = kBlock,
                            .group_rows = kBlock};
  };
  const QuantizedWeights gate_up = weights(0, "gate_up");
  const QuantizedWeights down = weights(2, "down");
  const Value x = graph.parameter(inputs[4].type()).named("x");

  const auto fp8 = [](const Value& tokens) { return quantize_dynamic(tokens, DType::E4M3, {.block = {1, kBlock}}); };
  const Value hidden = glu(linear(fp8(x), gate_up, {.result_type = DType::F32}), Activation::Silu);
  graph.output(linear(fp8(hidden), down));
  return graph;
}

}  // namespace

int main() try {
  std::vector<Tensor> inputs = quantized(Tensor::random({DType::BF16, {2 * kIntermediate, kHidden}}, 1, 0.05));
  for (const Tensor& part : quantized(Tensor::random({DType::BF16, {kHidden, kIntermediate}}, 2, 0.05))) {
    inputs.push_back(part);
  }
  inputs.push_back(Tensor::random({DType::BF16, {16, kHidden}}, 3));

  const Graph graph = mlp(inputs);
  const Program program = compile(graph, {.constants = {0, 1, 2, 3}});
  std::cout << program.explanation().text() << '\n';

  const Comparison comparison = compare(program.run(inputs)[0], evaluate(graph, inputs)[0]);
  std::cout << "Against the reference: " << to_string(comparison) << '\n';
  // The hidden values are rounded to FP8 on the way.
  return comparison.within(default_tolerance(DType::E4M3)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
