// Random graphs through the passes, and their plans on the CPU.

#include <random>

#include "eval/evaluate.h"
#include "host/memory.h"
#include "ir/graph.h"
#include "ir/public.h"
#include "plan/print.h"
#include "plan/verify.h"
#include "support/text.h"
#include "tests/random/generators.h"
#include "tests/support/expected.h"
#include "tests/support/fusion.h"
#include "tests/support/seeds.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

constexpr int kSeeds = 300;

Case layer_of(int seed) { return random_layer({static_cast<std::uint64_t>(seed)}); }

TEST(RandomGraphs, SimplifyChangesNoValue) {
  for (const int seed : seeds(kSeeds)) {
    const ir::Graph graph = random_graph(seed);
    const std::vector<Tensor> inputs = random_inputs(graph_from(graph));
    std::vector<Expected> exact;
    for (Tensor& result : eval::evaluate(graph, inputs)) exact.push_back({std::move(result)});
    EXPECT_TRUE(matches(eval::evaluate(passes::simplify(graph), inputs), exact)) << "seed " << seed << "\n"
                                                                                 << ir::to_hlo(graph);
  }
}

TEST(RandomGraphs, PlansAgreeWithTheReference) {
  int unchecked = 0;
  for (const int seed : seeds(kSeeds)) {
    const ir::Graph graph = random_graph(seed);
    const ir::Graph given = seed % 4 == 0 ? graph : passes::simplify(graph);
    Setting setting{.target = seed % 5 == 0 ? "cpu" : "sm_90"};
    for (int index = 0; index < std::ssize(graph.parameters()); ++index) {
      if (seed % 3 == 0 && ((seed / 3) >> (index % 6) & 1) != 0) setting.constants.push_back(index);
    }
    plan::Plan plan;
    const std::string error = error_of([&] {
      passes::FuseOptions options =
          compiler::fusion_options(plan::target_named(setting.target), {.constants = setting.constants});
      if (seed % 7 == 0)
        options.refusal = [](const plan::Step&, const plan::Plan&) { return passes::Refusal{"it is asked to"}; };
      plan = passes::fuse(given, options);
      plan::verify(plan);
    });
    if (error == "no error" && overflows_f16(graph)) {
      ++unchecked;
      continue;
    }
    const auto outcome = error == "no error" ? computes(plan, graph, setting) : testing::AssertionFailure() << error;
    EXPECT_TRUE(outcome) << "seed " << seed << "\n" << ir::to_hlo(given) << to_string(plan);
  }
  EXPECT_LE(unchecked, seeds(kSeeds).size() / 20);
}

TEST(RandomLayers, PlansAgreeWithTheReference) {
  for (const int seed : seeds(40)) {
    const Case layer = layer_of(seed);
    const Setting setting{.constants = layer.options.constants, .inputs = layer.inputs};
    const plan::Plan plan = plan_of(ir_of(layer.graph), setting);
    EXPECT_TRUE(computes(plan, ir_of(layer.graph), setting)) << "seed " << seed << "\n" << to_string(layer.graph);
  }
}

TEST(RandomLayers, AnEpilogueComputesTheSameAsAMap) {
  int detached = 0;
  for (const int seed : seeds(80)) {
    const Case layer = layer_of(seed);
    const Setting setting{.constants = layer.options.constants, .target = "sm_100", .inputs = layer.inputs};
    passes::FuseOptions options =
        compiler::fusion_options(plan::target_named(setting.target), {.constants = setting.constants});
    options.estimate_us = [](const plan::Step& step, const plan::Plan&) {
      const auto* matmul = std::get_if<plan::Matmul>(&step.work);
      return matmul != nullptr && matmul->epilogue.values.size() > 1 ? 100.0 : 1.0;
    };
    const plan::Plan plan = passes::fuse(passes::simplify(ir_of(layer.graph)), options);
    plan::verify(plan);
    detached += std::ranges::count(plan.buffers, "sums", &plan::Buffer::name) > 0 ? 1 : 0;
    EXPECT_TRUE(computes(plan, ir_of(layer.graph), setting)) << "seed " << seed << "\n" << to_string(plan);
  }
  EXPECT_GE(detached, std::ssize(seeds(80)) / 10);  // Only operands without scales along K can be.
}

// Gives some dimensions of the parameters a stride of 0, as PyTorch's `expand` does.
void expect_right_with_repeats(const Case& layer, int seed) {
  const ir::Graph& source = ir_of(layer.graph);
  std::mt19937_64 random(seed);
  Setting setting{.constants = layer.options.constants, .inputs = layer.inputs};
  ir::Graph graph;
  for (ir::NodeId id = 0; id < source.size(); ++id) {
    ir::Node node = source[id];
    if (auto* parameter = std::get_if<ir::ParameterAttributes>(&node.attributes)) {
      // The tokens still vary along K: the bounds take the roundings of a sum's terms to be independent.
      const std::span strides(parameter->layout.strides);
      for (int64_t& stride : strides.first(strides.size() - (parameter->index == 0 ? 1 : 0)))
        stride = random() % 3 == 0 ? 0 : stride;
      setting.inputs[parameter->index] = host::as_stored(setting.inputs[parameter->index], parameter->layout);
    }
    graph.add(std::move(node));
  }
  for (const ir::Result& result : source.results()) graph.add_result(result.node, result.layout);
  plan::Plan plan;
  const std::string error = error_of([&] { plan = plan_of(graph, setting); });
  const auto outcome = error == "no error" ? computes(plan, graph, setting) : testing::AssertionFailure() << error;
  EXPECT_TRUE(outcome) << "seed " << seed << "\n" << ir::to_hlo(graph);
}

TEST(RandomLayers, ParametersMayRepeatTheirElements) {
  for (const int seed : seeds(40)) expect_right_with_repeats(layer_of(seed), seed);
}

void expect_right_on_the_cpu(int count, Case (*generate)(const Draw&)) {
  std::vector<Case> cases;
  for (const int seed : seeds(count)) {
    Case& each = cases.emplace_back(generate({static_cast<std::uint64_t>(seed)}));
    each.name = format("seed {}\n{}", seed, to_string(each.graph));
    each.options.device = Device::Cpu;
    each.tries_fewer_tokens = true;
  }
  expect_all_match_reference(cases);
}

TEST(RandomLayers, MatchTheReferenceWithAllTokensAndWithFewer) { expect_right_on_the_cpu(20, random_layer); }

TEST(RandomFlows, MatchTheReferenceWithAllTokensAndWithFewer) { expect_right_on_the_cpu(100, random_flow); }

}  // namespace
}  // namespace fusemm::test
