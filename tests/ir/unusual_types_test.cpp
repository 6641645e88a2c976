// Types that lack what the others have: a sign, a zero, or NaN.
#include <gmock/gmock.h>

#include "compiler/tuning/output_check.h"
#include "fusemm/fusemm.h"
#include "host/memory.h"
#include "ops/operands.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<double> evaluated(Graph& graph, const Value& value) {
  graph.output(value);
  return values_of(evaluate(graph, {}).back());
}

TEST(UnusualTypes, NarrowFloatsAreNoDefaultResult) {
  for (const DType dtype : {E2M1, E8M0}) {
    Graph graph;
    const Value x = graph.parameter({dtype, {4, 4}});
    EXPECT_EQ(matmul(x, x).dtype(), BF16);
    EXPECT_EQ(linear(x, {.codes = graph.parameter({S4, {4, 4}}), .scale = graph.scalar(F32, 1)}).dtype(), BF16);
    const Value experts = graph.parameter({BF16, {2, 4, 4}}), indices = graph.parameter({S32, {4, 4}});
    EXPECT_THAT(error_of([&] { expert_layer(x, indices, x, ExpertWeights{experts, experts, experts}); }),
                HasSubstr("16 bits or more"));
  }
}

TEST(UnusualTypes, LargeUnsignedCountsAreClamped) {
  Graph graph;
  const Value counts = graph.constant(tensor_of({U32, {3}}, {1, 0x1p31, 1}));
  EXPECT_THAT(evaluated(graph, expert_of_rows(counts, 3)), ElementsAre(0, 1, 1));
}

TEST(UnusualTypes, AMissingZeroNeverBecomesNan) {
  Graph graph;
  const Value x = graph.constant(tensor_of({E8M0, {2}}, {0.5, 4}));
  EXPECT_THAT(evaluated(graph, amax(x)), ElementsAre(4));
  EXPECT_THAT(error_of([&] { relu(x); }), HasSubstr("0 is not a value of type f8e8m0fnu"));
  EXPECT_THAT(error_of([&] { reduce_sum(x, {0}); }), HasSubstr("no 0 to start from"));
}

TEST(UnusualTypes, EveryE8m0ValueSurvivesPrinting) {
  Tensor codes({E8M0, {255}});
  for (int code = 0; std::byte & byte : codes.bytes()) byte = static_cast<std::byte>(code++);
  Graph graph;
  graph.output(graph.constant(codes));
  EXPECT_EQ(values_of(evaluate(Graph::parse(to_string(graph)), {})[0]), values_of(codes));
}

TEST(UnusualTypes, Fp4LiteralsDoNotSaturate) {
  const auto error_for = [](const std::string& number) {
    return error_of([&] { Graph::parse("ENTRY main { ROOT c = f4e2m1fn[] constant(" + number + ") }"); });
  };
  EXPECT_EQ(error_for("-6"), "no error");
  for (const char* number : {"100", "inf", "nan"}) EXPECT_THAT(error_for(number), HasSubstr("is not a value of type"));
}

TEST(UnusualTypes, TuningSeesAWrongUnsignedResult) {
  for (const DType dtype : {U8, U16, U32}) {
    const std::vector<std::byte> right = host::to_memory(tensor_of({dtype, {8}}, std::vector(8, 20.0)));
    const plan::Expression body{.values = {{.dtype = dtype}}, .stores = {{.access = {.dtype = dtype}}}};
    const compiler::Task task{{plan::Map{1, 8, body}}, {{.bytes = std::ssize(right)}}};
    const compiler::OutputCheck check(task, 0, Device::Cpu);
    check.expected().write(right);
    check.actual().fill(check.poison());
    check.actual().write(right);
    EXPECT_EQ(check.compare().failure, "") << name_of(dtype);
    check.actual().write(host::to_memory(tensor_of({dtype, {1}}, {21})));
    EXPECT_THAT(check.compare().failure, HasSubstr("relative error")) << name_of(dtype);
  }
}

TEST(Projection, RefusesAScalar) {
  Graph graph;
  const Value x = graph.parameter({BF16, {}}), weight = graph.parameter({BF16, {4, 4}});
  EXPECT_THAT(error_of([&] { ops::project(x, weight, {}); }), HasSubstr("needs at least one dimension"));
}

}  // namespace
}  // namespace fusemm::test
