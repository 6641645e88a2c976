// A mixture of eight FP8 experts, of which each token takes two. Nothing in a run waits for the host.

#include <fusemm/fusemm.h>

#include <iostream>

using namespace fusemm;

namespace {

constexpr std::int64_t kTokens = 16, kChoices = 2, kExperts = 8, kModel = 512, kInner = 256, kBlock = 128;

// The codes and the scales of one weight for each expert, as a checkpoint has them.
void add_random_weights(std::vector<Tensor>& inputs, std::int64_t rows, std::int64_t columns) {
  const Tensor weights = Tensor::random({DType::BF16, {kExperts, rows, columns}}, inputs.size(), 0.05);
  Graph graph;
  const QuantizedValue quantized =
      quantize_dynamic(graph.parameter(weights.type()), DType::E4M3, {.block = {kBlock, kBlock}});
  graph.output(quantized.codes);
  graph.output(quantized.scale);
  for (Tensor& part : compile(graph).run({&weights, 1})) inputs.push_back(std::move(part));
}

Graph layer(const std::vector<Tensor>& inputs) {
  Graph graph;
  std::vector<Value> in;
  for (const Tensor& input : inputs) in.push_back(graph.parameter(input.type()));
  const ExpertWeights experts{
      .gate = dequantize(in[0], in[1]), .up = dequantize(in[2], in[3]), .down = dequantize(in[4], in[5])};
  const auto [indices, weights] = choose_experts(in[7], kChoices);
  graph.output(expert_layer(in[6], indices, weights, experts, {.quantize_to = DType::E4M3}));
  return graph;
}

}  // namespace

int main() try {
  std::vector<Tensor> inputs;
  add_random_weights(inputs, kInner, kModel);
  add_random_weights(inputs, kInner, kModel);
  add_random_weights(inputs, kModel, kInner);
  inputs.push_back(Tensor::random({DType::BF16, {kTokens, kModel}}, 7));
  inputs.push_back(Tensor::random({DType::F32, {kTokens, kExperts}}, 8));  // The router's logits.

  const Graph graph = layer(inputs);
  const Program program = compile(graph, {.constants = {0, 1, 2, 3, 4, 5}});
  std::cout << program.explanation().text() << '\n';

  const Comparison comparison = compare(program.run(inputs)[0], evaluate(graph, inputs)[0]);
  std::cout << "Against the reference: " << to_string(comparison) << '\n';
  return comparison.within(default_tolerance(DType::BF16)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
