#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "eval/evaluate.h"
#include "ir/printer.h"
#include "ir/public.h"
#include "plan/print.h"
#include "plan/verify.h"
#include "tests/passes/random_graph.h"
#include "tests/support/expected.h"
#include "tests/support/fusion.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

// FUSEMM_TEST_SEEDS asks for a longer search.
int seed_count() {
  const char* count = std::getenv("FUSEMM_TEST_SEEDS");
  return count != nullptr ? std::stoi(count) : 300;
}

// Fusion may skip such an overflow, and then the oracle's infinities and NaNs say nothing about the right result.
bool overflows_f16(ir::Graph graph) {
  const auto given = std::ssize(graph.results());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const bool is_arithmetic = graph[id].op >= ir::Op::Add && graph[id].op <= ir::Op::Divide;
    if (is_arithmetic && graph[id].type.dtype == DType::F16) graph.add_result(id);
  }
  const std::vector<Tensor> results = eval::evaluate(graph, random_inputs(graph_from(graph)));
  return std::any_of(results.begin() + given, results.end(), [](const Tensor& result) {
    return std::ranges::any_of(values_of(result), [](double value) { return std::isinf(value); });
  });
}

TEST(RandomGraphs, SimplifyChangesNoValue) {
  for (int seed = 0; seed < seed_count(); ++seed) {
    const ir::Graph graph = random_graph(seed);
    const std::vector<Tensor> inputs = random_inputs(graph_from(graph));
    std::vector<Expected> exact;
    for (Tensor& result : eval::evaluate(graph, inputs)) exact.push_back({std::move(result)});
    EXPECT_TRUE(matches(eval::evaluate(passes::simplify(graph), inputs), exact)) << "seed " << seed << "\n"
                                                                                 << ir::to_hlo(graph);
  }
}

TEST(RandomGraphs, PlansAgreeWithTheOracle) {
  int unchecked = 0;
  for (int seed = 0; seed < seed_count(); ++seed) {
    const ir::Graph graph = random_graph(seed);
    const ir::Graph given = seed % 4 == 0 ? graph : passes::simplify(graph);
    Setting setting{.target = seed % 5 == 0 ? "cpu" : "sm_90"};
    for (int index = 0; index < std::ssize(graph.parameters()); ++index) {
      if (seed % 3 == 0 && ((seed / 3) >> (index % 6) & 1) != 0) setting.constants.push_back(index);
    }
    plan::Plan plan;
    const std::string error = error_of([&] {
      passes::FuseOptions options{plan::target_named(setting.target), setting.constants};
      if (seed % 7 == 0) options.refusal = [](const plan::Step&, const plan::Plan&) { return "it is asked to"; };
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
  EXPECT_LE(unchecked, seed_count() / 20);
}

}  // namespace
}  // namespace fusemm::test
