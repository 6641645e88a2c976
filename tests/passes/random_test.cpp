#include <cstdlib>

#include "eval/evaluate.h"
#include "ir/printer.h"
#include "ir/public.h"
#include "plan/print.h"
#include "plan/verify.h"
#include "tests/passes/harness.h"
#include "tests/passes/random_graph.h"
#include "tests/support/expected.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

// FUSEMM_TEST_SEEDS asks for a longer search.
int seed_count() {
  const char* count = std::getenv("FUSEMM_TEST_SEEDS");
  return count != nullptr ? std::stoi(count) : 300;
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
  for (int seed = 0; seed < seed_count(); ++seed) {
    const ir::Graph graph = random_graph(seed);
    const ir::Graph given = seed % 4 == 0 ? graph : passes::simplify(graph);
    Setting setting{.target = seed % 5 == 0 ? "cpu" : "sm_90"};
    for (int index = 0; index < std::ssize(graph.parameters()); ++index) {
      if (seed % 3 == 0 && ((seed / 3) >> (index % 6) & 1) != 0) setting.constants.push_back(index);
    }
    plan::Plan plan;
    const std::string error = error_of([&] {
      plan = passes::fuse(given, {plan::target_named(setting.target), setting.constants});
      plan::verify(plan);
    });
    const auto outcome = error == "no error" ? computes(plan, graph, setting) : testing::AssertionFailure() << error;
    EXPECT_TRUE(outcome) << "seed " << seed << "\n" << ir::to_hlo(given) << to_string(plan);
  }
}

}  // namespace
}  // namespace fusemm::test
