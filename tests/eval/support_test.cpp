#include <gmock/gmock.h>

#include <cmath>

#include "fusemm/evaluate.h"
#include "fusemm/ops.h"
#include "tests/support/expected.h"
#include "tests/support/guarded.h"
#include "tests/support/tensors.h"

// Every other test trusts these checks to pass what the contract allows, and nothing more.
namespace fusemm::test {
namespace {

using enum DType;
using testing::HasSubstr;

// Whether the results of `actual` would pass for those of `wanted`.
template <class Wanted, class Actual>
bool passes_for(const std::vector<Tensor>& inputs, Wanted wanted, Actual actual, Device device = Device::Cuda) {
  const auto graph_of = [&](auto formula) {
    Graph graph;
    const Value x = graph.parameter(inputs[0].type());
    graph.output(formula(x, graph.parameter(inputs[1].type())));
    return graph;
  };
  return matches(evaluate(graph_of(actual), inputs), expected_results(graph_of(wanted), inputs, device));
}

std::vector<Tensor> operands(DType dtype, int64_t k) {
  return {Tensor::random({dtype, {64, k}}, 1), Tensor::random({dtype, {96, k}}, 2)};
}

Value project(const Value& x, const Value& w) { return dense(x, w, {.result_type = F32}); }

TEST(Bounds, AllowSkippingA16BitRoundingButNotAn8BitOne) {
  const auto through = [](DType dtype) {
    return [dtype](const Value& x, const Value& w) { return softmax(convert(convert(project(x, w), dtype), F32)); };
  };
  EXPECT_TRUE(passes_for(operands(BF16, 64), through(BF16), through(F32)));
  EXPECT_FALSE(passes_for(operands(BF16, 64), through(E4M3), through(F32)));
  EXPECT_FALSE(passes_for(operands(BF16, 64), through(F32), through(BF16)));
}

TEST(Bounds, AllowMovingARoundedScaleAcrossTheSum) {
  const auto before = [](const Value& x, const Value& w) {
    return project(convert(x, BF16) * 0.3, convert(w, BF16) * 1.7);
  };
  const auto after = [](const Value& x, const Value& w) { return project(x, w) * (0.30078125 * 1.703125); };
  for (const int64_t k : {1, 7, 512}) EXPECT_TRUE(passes_for(operands(E4M3, k), before, after, Device::Cpu)) << k;
}

TEST(Bounds, AllowTf32OnAGpuBelowHighestPrecision) {
  const auto at = [](Precision precision) {
    return [precision](const Value& x, const Value& w) { return dense(x, w, {.precision = precision}); };
  };
  const auto truncated = [](const Value& x, const Value& w) {
    return project(bitcast(bitcast(x, S32) & -8192, F32), bitcast(bitcast(w, S32) & -8192, F32));
  };
  for (const int64_t k : {1, 300}) {
    EXPECT_TRUE(passes_for(operands(F32, k), at(Precision::Precise), truncated));
    EXPECT_FALSE(passes_for(operands(F32, k), at(Precision::Precise), truncated, Device::Cpu));
    EXPECT_FALSE(passes_for(operands(F32, k), at(Precision::Highest), truncated));
  }
}

TEST(Bounds, FindOneLostTermOfThousands) {
  const auto shortened = [](const Value& x, const Value& w) {
    return project(slice(x, {0, 1}, x.shape()), slice(w, {0, 1}, w.shape()));
  };
  for (const DType dtype : {E4M3, BF16, F32, S8}) EXPECT_FALSE(passes_for(operands(dtype, 4096), project, shortened));
}

TEST(Bounds, AllowTheNextFp8CodeOnlyNearABoundary) {
  Graph graph;
  graph.output(convert(graph.parameter({F32, {2}}) * 2, E4M3));
  const Expected expected = expected_results(graph, std::vector{tensor_of({F32, {2}}, {8.5, 8.49})})[0];
  EXPECT_TRUE(matches(tensor_of({E4M3, {2}}, {16, 16}), expected));
  EXPECT_TRUE(matches(tensor_of({E4M3, {2}}, {18, 16}), expected));
  EXPECT_FALSE(matches(tensor_of({E4M3, {2}}, {20, 16}), expected));
  EXPECT_FALSE(matches(tensor_of({E4M3, {2}}, {16, NAN}), expected));
  EXPECT_THAT(matches(tensor_of({E4M3, {2}}, {16, 18}), expected).message(),
              HasSubstr("[1] is 18; expected 16, from 16 to 16"));
}

TEST(GuardedBuffer, IsJustAsAlignedAsAskedAndSeesAStrayWrite) {
  for (const int stray : {-1, 10}) {
    const GuardedBuffer buffer(Device::Cpu, 10, 2);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 4, 2);
    EXPECT_EQ(buffer.read("x").size(), 10);
    static_cast<char*>(buffer.data())[stray] = 0;
    EXPECT_EQ(error_of([&] { buffer.read("x"); }),
              "x has 10 bytes, but byte " + std::to_string(stray) + " was written");
  }
}

TEST(Bounds, AnUncertainIntegerThatWrapsMayBeAnyAndACertainOneOnlyItself) {
  Graph graph;
  const Value x = graph.parameter({F32, {2}});
  const Value whole = convert(x * 3, S32);  // Give or take 140, and exactly 0.
  graph.output(convert(whole + 300, S8));
  const std::vector<Expected> expected = expected_results(graph, std::array{tensor_of(x.type(), {1e8, 0})});
  for (int code = -128; code < 128; ++code) {
    EXPECT_TRUE(matches(tensor_of({S8, {2}}, {1.0 * code, 44}), expected[0])) << code;
  }
  EXPECT_FALSE(matches(tensor_of({S8, {2}}, {0, 45}), expected[0]));
}

}  // namespace
}  // namespace fusemm::test
