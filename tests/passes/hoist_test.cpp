#include "passes/packing/hoist.h"

#include "plan/print.h"
#include "plan/verify.h"
#include "tests/support/fusion.h"

namespace fusemm::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr std::string_view kDividedScales = R"(
    x = f8e4m3fn[8,32] parameter(0)
    w = f8e4m3fn[16,32] parameter(1)
    s = bf16[] parameter(2)
    t = f32[] parameter(3)
    b = f32[8,16] parameter(4)
    matmul = f32[8,16] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    wide = f32[] convert(s)
    ratio = f32[] divide(wide, t)
    ratios = f32[8,16] broadcast(ratio), dimensions={}
    scaled = f32[8,16] multiply(ratios, matmul)
    biased = f32[8,16] add(scaled, b)
    ROOT result = f32[8,16] divide(biased, ratios))";

plan::Plan hoisted(const ir::Graph& graph, bool is_taken) {
  plan::Plan plan = plan_of(graph);
  passes::hoist_scalars(plan, [&](const plan::Step&, const plan::Plan&) { return is_taken; });
  plan::verify(plan);
  return plan;
}

TEST(Hoist, LeavesOnlyMultiplicationsByLoadedScales) {
  const ir::Graph graph = graph_of(kDividedScales);
  plan::Plan plan = hoisted(graph, false);
  EXPECT_TRUE(computes(plan, graph)) << to_string(plan);
  ASSERT_EQ(plan.steps.size(), 2);
  EXPECT_EQ(std::get<plan::Map>(plan.steps[0].work).body.stores.size(), 2);
  plan.steps.erase(plan.steps.begin());
  EXPECT_THAT(to_string(plan), Not(HasSubstr(" / ")));
}

TEST(Hoist, LeavesAnAcceptedMatmulAlone) {
  const ir::Graph graph = graph_of(kDividedScales);
  EXPECT_EQ(to_string(hoisted(graph, true)), to_string(plan_of(graph)));
}

}  // namespace
}  // namespace fusemm::test
