#include <gmock/gmock.h>

#include "fusemm/fusemm.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;
using testing::ElementsAre;
using testing::HasSubstr;

// Evaluates a gather of {{0, 1, 2}, {3, 4, 5}} at {{2}, {1}}.
std::vector<double> gathered(std::string_view attributes) {
  return values_of(evaluate(Graph::parse(format(R"(ENTRY main {{
    x = f32[2,3] constant({{{{0, 1, 2}}, {{3, 4, 5}}}})
    i = s32[2,1] constant({{{{2}}, {{1}}}})
    y = gather(x, i), index_vector_dim=1, {}
  }})",
                                                attributes)),
                            {})[0]);
}

std::vector<Case> cases_for(Device device) {
  std::vector<Case> cases;
  const auto add = [&](const TensorType& type, const TensorType& indices, int64_t axis) {
    Case& each = cases.emplace_back(Case{.name = to_string(type) + to_string(indices), .most_steps = 1});
    const Value x = each.graph.parameter(type);
    each.graph.output(take(x, each.graph.parameter(indices), axis));
  };
  add({BF16, {3, 100}}, {S32, {100}}, -1);
  add({F32, {90, 33}}, {S64, {2, 5}}, 0);
  add({S4, {3, 70, 5}}, {U8, {7}}, 1);
  add({E4M3, {80, 4}}, {S32, {}}, 0);
  add({F32, {4, 0}}, {S32, {3}}, 0);

  Case& lookup = cases.emplace_back(Case{.name = "lookup", .options = {.constants = {0}}, .most_steps = 1});
  const Value table = convert(lookup.graph.parameter({BF16, {100, 64}}), F32);
  lookup.graph.output(rms_norm(take(table, lookup.graph.parameter({S32, {9}}), 0)));

  Case& rows = cases.emplace_back(Case{.name = "rows of a matmul", .most_steps = 2});
  const Value x = rows.graph.parameter({BF16, {100, 32}});
  rows.graph.output(take(dense(x, x), rows.graph.parameter({S32, {9}}), 0));

  cases.push_back({.name = "JAX's takes", .graph = Graph::read("tests/readers/pairs/gather.hlo")});
  cases.push_back({.name = "JAX's activation order",
                   .graph = Graph::read("tests/readers/pairs/int4_activation_order.mlir"),
                   .options = {.constants = {1, 2, 3}},
                   .most_steps = 2});
  for (Case& each : cases) each.options.device = device;
  return cases;
}

TEST(Gather, ClampsItsIndices) {
  Graph graph;
  const Value x = reshape(graph.iota({F32, {6}}, 0), {2, 3});
  const Value indices = graph.constant(tensor_of({S32, {3}}, {1, 9, -1}));
  graph.output(take(x, indices, 1));
  graph.output(take(x, indices, 0));
  const std::vector<Tensor> results = evaluate(graph, {});
  EXPECT_THAT(values_of(results[0]), ElementsAre(1, 2, 0, 4, 5, 3));
  EXPECT_THAT(values_of(results[1]), ElementsAre(3, 4, 5, 3, 4, 5, 0, 1, 2));
  EXPECT_THAT(error_of([&] { take(x, x, 0); }), HasSubstr("indices must be integers"));
  EXPECT_THAT(error_of([&] { take(x, indices, 2); }), HasSubstr("dimension 2 is out of range"));
}

TEST(Gather, MatchesTheReferenceOnTheCpu) { expect_all_match_reference(cases_for(Device::Cpu)); }

TEST(GpuGather, MatchesTheReference) {
  SKIP_WITHOUT_GPU();
  expect_all_match_reference(cases_for(Device::Cuda));
}

TEST(Gather, IsReadBackAsPrinted) {
  for (const Case& each : cases_for(Device::Cpu)) {
    const std::vector<Tensor> inputs = random_inputs(each.graph);
    EXPECT_TRUE(evaluate(Graph::parse(to_string(each.graph)), inputs) == evaluate(each.graph, inputs)) << each.name;
  }
}

TEST(Gather, ReadsAnyPlacementOfTheSlices) {
  EXPECT_THAT(gathered("offset_dims={0}, collapsed_slice_dims={1}, start_index_map={1}, slice_sizes={2,1}"),
              ElementsAre(2, 1, 5, 4));
  EXPECT_THAT(gathered("offset_dims={1,2}, start_index_map={1}, slice_sizes={2,1}"), ElementsAre(2, 5, 1, 4));
  EXPECT_THAT(gathered("collapsed_slice_dims={0,1}, start_index_map={1}, slice_sizes={1,1}"), ElementsAre(2, 1));
}

TEST(Gather, RefusesMoreGeneralForms) {
  for (const std::string_view form : {"offset_dims={1,2}, start_index_map={1}, slice_sizes={2,2}",
                                      "collapsed_slice_dims={0,1}, start_index_map={0,1}, slice_sizes={1,1}",
                                      "operand_batching_dims={0}, start_index_map={1}, slice_sizes={1,1}"}) {
    EXPECT_THAT(error_of([&] { gathered(form); }), HasSubstr("supported only along one dimension"));
  }
  EXPECT_THAT(error_of([] { gathered("offset_dims={7,7}, start_index_map={1}, slice_sizes={2,1}"); }),
              HasSubstr("offset_dims must name 2 different dimensions"));
}

TEST(Gather, JaxsActivationOrderReachesTheTunedKernels) {
  const Graph graph = Graph::read("tests/readers/pairs/int4_activation_order.hlo");
  EXPECT_THAT(explain(graph, {.target = "sm_90", .constants = {1, 2, 3}}).steps.back().kernel,
              testing::StartsWith("streamed"));
}

}  // namespace
}  // namespace fusemm::test
