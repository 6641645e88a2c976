#include <gmock/gmock.h>

#include "fusemm/evaluate.h"
#include "fusemm/explain.h"
#include "fusemm/ops.h"
#include "fusemm/program.h"
#include "ir/public.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace fusemm {
namespace {

using enum DType;
using test::tensor_of;
using testing::ElementsAre;
using testing::HasSubstr;

/// Parameters: the rows, their new values, and the indices.
Graph scattering(const TensorType& type, int64_t count,
                 const std::function<void(Graph&, const Value&, const Value&)>& use, const Layout& layout = {}) {
  Graph graph;
  const Value x = graph.parameter(type, layout);
  Shape shape = type.shape;
  shape[0] = count;
  const Value updates = graph.parameter({type.dtype, shape});
  use(graph, x, scatter(x, graph.parameter({S32, {count}}), updates));
  return graph;
}

void as_result(Graph& graph, const Value& /*old*/, const Value& scattered) { graph.output(scattered); }

std::vector<test::Case> cases_on(Device device) {
  const auto both = [](Graph& graph, const Value& old, const Value& scattered) {
    graph.output(scattered);
    graph.output(old + scattered);
  };
  const auto twice = [](Graph& graph, const Value& /*old*/, const Value& scattered) {
    graph.output(scattered, {{1, 9}});
    graph.output(scattered);
  };
  const auto summed = [](Graph& graph, const Value& /*old*/, const Value& scattered) {
    graph.output(dense(scattered, scattered) + reduce_sum(scattered, {1}));
  };
  std::vector<test::Case> cases;
  for (const Graph& graph :
       {scattering({BF16, {9, 2, 64}}, 6, as_result), scattering({S4, {9, 5}}, 6, as_result),
        scattering({F32, {9}}, 6, as_result), scattering({F32, {1, 8}}, 6, as_result),
        scattering({F32, {9, 8}}, 6, both), scattering({F16, {9, 24}}, 6, twice), scattering({F32, {9, 16}}, 6, summed),
        scattering({E4M3, {9, 32}}, 6, as_result, {{1, 9}})}) {
    std::vector<Tensor> inputs = test::random_inputs(graph);
    inputs[2] = tensor_of({S32, {6}}, {8, -1, 0, 9, 3, INT32_MIN});
    cases.push_back({to_string(graph), graph, {.device = device}, inputs});
  }
  const Graph nibbles = scattering({S4, {9, 5}}, 6, as_result);
  std::vector<Tensor> repeated = test::random_inputs(nibbles);
  repeated[2] = tensor_of({S32, {6}}, {4, 2, 4, 9, 2, 4});
  cases.push_back({"nibbles with repeated indices", nibbles, {.device = device}, repeated});
  cases.push_back({"no rows of nibbles", scattering({S4, {9, 5}}, 0, as_result), {.device = device}});
  cases.push_back({"no rows", scattering({F32, {9, 8}}, 0, as_result), {.device = device}});
  return cases;
}

TEST(Scatter, ReplacesTheRowsThatExist) {
  const std::vector inputs{tensor_of({F32, {3, 2}}, {1, 2, 3, 4, 5, 6}),
                           tensor_of({F32, {3, 2}}, {7, 8, 9, 10, 11, 12}), tensor_of({S32, {3}}, {-1, 2, 3})};
  const Graph graph = scattering({F32, {3, 2}}, 3, as_result);
  EXPECT_THAT(test::values_of(evaluate(graph, inputs)[0]), ElementsAre(1, 2, 3, 4, 9, 10));
  EXPECT_THAT(test::values_of(evaluate(Graph::parse(to_string(graph)), inputs)[0]), ElementsAre(1, 2, 3, 4, 9, 10));
}

TEST(Scatter, MatchesTheReference) { test::expect_all_match_reference(cases_on(Device::Cpu)); }

TEST(GpuScatter, MatchesTheReference) {
  SKIP_WITHOUT_GPU();
  test::expect_all_match_reference(cases_on(Device::Cuda));
}

/// Scatters around a matmul whose order matters, each with the launches that keep it on Hopper.
std::vector<std::pair<test::Case, int>> ordered_cases(Device device) {
  struct Operands {
    Value x, w, cache, slots;
  };
  const auto half = [](const Value& y, int64_t which) { return slice(y, {0, which * 128}, {4, which * 128 + 128}); };
  const auto square = [](const Value& w) { return slice(w, {0, 0}, {128, 128}); };
  std::vector<std::pair<test::Case, int>> cases;
  const auto add = [&](const char* name, int steps, const std::function<Value(const Operands&)>& build) {
    test::Case each{.name = name, .options = {.device = device}};
    Graph& graph = each.graph;
    graph.output(build({graph.parameter({BF16, {4, 128}}), graph.parameter({BF16, {256, 128}}),
                        graph.parameter({BF16, {6, 128}}), graph.parameter({S32, {4}})}));
    each.inputs = test::random_inputs(graph);
    each.inputs[3] = tensor_of({S32, {4}}, {3, 2, 1, 0});
    cases.emplace_back(std::move(each), steps);
  };
  add("read afterwards", 3, [&](const Operands& in) {
    const Value y = dense(in.x, in.w);
    return scatter(half(y, 0), in.slots, half(y, 1)) * 2;
  });
  add("into its own result", 2, [&](const Operands& in) {
    const Value y = dense(in.x, in.w);
    return scatter(y, in.slots, y * 2);
  });
  add("twice", 2, [&](const Operands& in) {
    const Value y = dense(in.x, in.w);
    return scatter(scatter(in.cache, in.slots, half(y, 1)), in.slots + 1, half(y, 0));
  });
  add("into the tokens", 2, [&](const Operands& in) {
    const Value h = rms_norm(in.x);
    return scatter(h, in.slots, dense(h, square(in.w)));
  });
  add("into what a prologue writes", 2, [&](const Operands& in) {
    const Value h = rms_norm(in.x);
    return scatter(h, in.slots, dense(exp(h), square(in.w)));
  });
  add("into what a prologue reads", 3, [&](const Operands& in) {
    const Value h = dense(in.x, square(in.w));
    return scatter(h, in.slots, dense(rms_norm(take(h, in.slots, 0)), square(in.w)));
  });
  return cases;
}

TEST(Scatter, KeepsItsPlaceAmongTheStepsThatShareItsBuffer) {
  for (const auto& [each, steps] : ordered_cases(Device::Cpu)) {
    test::expect_all_match_reference({each});
    const Explanation explanation = explain(each.graph, {.target = "sm_90"});
    EXPECT_EQ(explanation.steps.size(), steps) << each.name << "\n" << explanation.text();
  }
}

TEST(GpuScatter, KeepsItsPlaceAmongTheStepsThatShareItsBuffer) {
  SKIP_WITHOUT_GPU();
  for (const auto& [each, steps] : ordered_cases(Device::Cuda)) test::expect_all_match_reference({each});
}

TEST(Scatter, UpdatesAParameterInPlaceAndSparesItsGaps) {
  const Layout padded{{4, 1}, 4};
  const auto in_place = [&](Graph& graph, const Value& /*old*/, const Value& scattered) {
    graph.output(scattered, padded);
  };
  const Program program = compile(scattering({F32, {3, 2}}, 2, in_place, padded), {.device = Device::Cpu});
  ASSERT_EQ(program.results()[0].updates, 0);
  EXPECT_EQ(program.explanation().steps.size(), 1);
  std::vector<float> memory(12, -1);
  alignas(16) const std::array<float, 4> updates{1, 2, 3, 4};
  alignas(16) const std::array indices{2, -1};
  program.run(std::array<const void*, 3>{memory.data(), updates.data(), indices.data()},
              std::array<void*, 1>{memory.data()}, {});
  EXPECT_THAT(memory, ElementsAre(-1, -1, -1, -1, -1, -1, -1, -1, 1, 2, -1, -1));
}

TEST(Scatter, GivesEachRowOfNibblesOneWriter) {
  const Graph graph = scattering({S4, {9, 5}}, 4, as_result);
  const ir::Graph& nodes = ir_of(graph);
  ir::Graph indices;
  for (ir::NodeId id = 0; id < nodes.size(); ++id) indices.add(nodes[id]);
  indices.add_result(nodes[nodes.results()[0].node].operands[2], {});
  std::vector<Tensor> inputs = test::random_inputs(graph);
  inputs[2] = tensor_of({S32, {4}}, {4, 2, 4, 4});
  EXPECT_THAT(test::values_of(evaluate(graph_from(indices), inputs)[0]), ElementsAre(-1, 2, -1, 4));
}

TEST(Scatter, CopiesAParameterThatIsStillNeeded) {
  const auto both = [](Graph& graph, const Value& old, const Value& scattered) {
    graph.output(scattered);
    graph.output(-old);
  };
  const Program program = compile(scattering({F32, {3, 2}}, 2, both), {.device = Device::Cpu});
  EXPECT_EQ(program.results()[0].updates, std::nullopt);
  EXPECT_THAT(program.explanation().text(), HasSubstr("is copied for"));
}

TEST(Scatter, NamesWhatDoesNotFit) {
  Graph graph;
  const Value x = graph.parameter({F32, {3, 2}}), indices = graph.parameter({S32, {2}});
  EXPECT_THAT(test::error_of([&] { scatter(x, indices, x); }), HasSubstr("the updates must be f32[2,2]"));
  EXPECT_THAT(test::error_of([&] { scatter(x, x, x); }), HasSubstr("the indices must be integers"));
}

std::string by_request_and_position(const std::string& result) {
  return "region { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] " + result + R"( }
    ENTRY main {
      x = f32[2,3,1] parameter(0)
      i = s32[4,2] parameter(1)
      u = f32[4,1] parameter(2)
      ROOT y = f32[2,3,1] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={0,1},
          scatter_dims_to_operand_dims={0,1}, index_vector_dim=1, to_apply=region
    })";
}

TEST(Scatter, IsReadWithIndicesOfSeveralParts) {
  // But for the first, each would be in range once the two dimensions are one.
  const std::vector inputs{Tensor({F32, {2, 3, 1}}), tensor_of({S32, {4, 2}}, {1, 2, 0, 3, 1, -1, -1, 2}),
                           tensor_of({F32, {4, 1}}, {1, 2, 3, 4})};
  const Program program = compile(Graph::parse(by_request_and_position("copy(b)")), {.device = Device::Cpu});
  EXPECT_EQ(program.results()[0].updates, 0);
  EXPECT_THAT(test::values_of(program.run(inputs)[0]), ElementsAre(0, 0, 0, 0, 0, 1));
  EXPECT_THAT(test::error_of([] { Graph::parse(by_request_and_position("add(a, b)")); }),
              HasSubstr("only to replace elements"));
}

}  // namespace
}  // namespace fusemm
