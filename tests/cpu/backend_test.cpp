#include "backends/cpu/backend.h"

#include <gtest/gtest.h>

#include <cmath>

#include "fusemm/evaluate.h"
#include "fusemm/ops.h"
#include "tests/support/expected.h"
#include "tests/support/plans.h"
#include "tests/support/tensors.h"

namespace fusemm {
namespace {

using enum DType;
using enum plan::Axis;
using ir::Op;
using plan::bit;
using plan::kAllAxes;
using test::HandPlan;
using test::tensor_of;
using test::values_of;
using Values = std::vector<double>;

std::vector<plan::Term> matrix(int64_t columns) { return {{Row, columns}, {Column, 1}}; }

TEST(CpuMatmul, DequantizesBothOperandsAcrossRaggedTiles) {
  const int64_t m = 131, n = 134, k = 300;
  const std::vector inputs{Tensor::random({E4M3, {2, m, k}}, 1), Tensor::random({F32, {m, 3}}, 2),
                           Tensor::random({U4, {k, n}}, 3),      Tensor::random({U4, {10, n}}, 4),
                           Tensor::random({BF16, {10, n}}, 5),   Tensor::random({F32, {n}}, 6)};
  HandPlan hand;
  const std::vector<plan::Term> groups{{Row, 1}, {Column, n, 30}};
  const plan::Matmul work{.batch = 2,
                          .m = m,
                          .n = n,
                          .k = k,
                          .a = {.data = hand.input("x", inputs[0], {{Batch, m * k}, {Row, k}, {Column, 1}}),
                                .scale = hand.input("sx", inputs[1], {{Row, 3}, {Column, 1, 100}})},
                          .b = {.data = hand.input("w", inputs[2], {{Row, 1}, {Column, n}}),
                                .scale = hand.input("sw", inputs[4], groups),
                                .zero = hand.input("zw", inputs[3], groups),
                                .offset = hand.input("ow", inputs[5], {{Row, 1}}),
                                .constant_zero = 2}};
  hand.store(hand.accumulator(), hand.output({F32, {2, m, n}}, {{Batch, m * n}, {Row, n}, {Column, 1}}));

  Graph graph;
  std::vector<Value> in;
  for (const Tensor& input : inputs) in.push_back(convert(graph.parameter(input.type()), F32));
  const Value x = reshape(reshape(in[0], {2, m, 3, 100}) * reshape(in[1], {m, 3, 1}), {2, m, k});
  const Value w = (reshape(in[2], {10, 30, n}) - reshape(in[3], {10, 1, n}) - 2) * reshape(in[4], {10, 1, n}) + in[5];
  graph.output(dot_general(x, reshape(w, {k, n}), {.lhs_contracting = {2}, .rhs_contracting = {0}}));
  EXPECT_TRUE(test::matches(hand.run(hand.plan_of(work)), test::expected_results(graph, inputs, Device::Cpu)));
}

TEST(CpuMatmul, WrapsAnIntegerSum) {
  HandPlan hand;
  const plan::Access x = hand.input("x", tensor_of({S32, {2}}, {1 << 30, 3}), {{Column, 1}});
  const plan::Access w = hand.input("w", tensor_of({S32, {2}}, {6, 1}), {{Column, 1}});
  hand.store(hand.accumulator(S32), hand.output({S32, {}}, {}));
  const plan::Matmul work{.k = 2, .a = {x}, .b = {w}, .compute = S32, .accumulator = S32};
  EXPECT_EQ(hand.run(hand.plan_of(work))[0].at(0), INT32_MIN + 3.0);
}

TEST(CpuMatmul, GivesTheEpilogueOfZeroWithoutDepth) {
  HandPlan hand;
  const plan::Access nothing = hand.input("x", Tensor({F32, {2, 0}}), {});
  const plan::ValueId bias = hand.load(hand.input("bias", tensor_of({F32, {2}}, {5, 7}), {{Column, 1}}));
  hand.store(hand.apply(Op::Add, {hand.accumulator(), bias}), hand.output({F32, {2, 2}}, matrix(2)));
  const plan::Matmul work{.m = 2, .n = 2, .k = 0, .a = {nothing}, .b = {nothing}};
  EXPECT_EQ(values_of(hand.run(hand.plan_of(work))[0]), (Values{5, 7, 5, 7}));
}

TEST(CpuMatmul, TakesGridMaximaOverEachSetOfAxes) {
  const Shape shape{2, 130, 140};
  const std::vector inputs{test::uniform({S8, {2, 130, 8}}, 1, -9, 9), test::uniform({S8, {2, 140, 8}}, 2, -9, 9)};
  for (plan::Axes reduced = 1; reduced <= kAllAxes; ++reduced) {
    Axes axes;
    TensorType kept{F32, {}};
    std::vector<plan::Term> terms;
    for (const plan::Axis axis : {Column, Row, Batch}) {
      if ((reduced & bit(axis)) != 0) {
        axes.push_back(axis);
      } else {
        terms.insert(terms.begin(), {axis, kept.elements()});
        kept.shape.insert(kept.shape.begin(), shape[axis]);
      }
    }
    HandPlan hand;
    const plan::Matmul work{.batch = 2,
                            .m = 130,
                            .n = 140,
                            .k = 8,
                            .a = {hand.input("x", inputs[0], {{Batch, 130 * 8}, {Row, 8}, {Column, 1}})},
                            .b = {hand.input("w", inputs[1], {{Batch, 140 * 8}, {Row, 8}, {Column, 1}})},
                            .compute = S8};
    const plan::ValueId largest = hand.reduce(Op::Maximum, hand.accumulator(), reduced);
    hand.store(hand.apply(Op::Divide, {largest, hand.constant(4)}), hand.output(kept, terms), kAllAxes & ~reduced);

    Graph graph;
    const Value x = graph.parameter(inputs[0].type());
    const Value w = graph.parameter(inputs[1].type());
    graph.output(reduce_max(batch_matmul(x, w, {.transpose_b = true, .result_type = F32}), axes) / 4);
    EXPECT_TRUE(hand.run(hand.plan_of(work)) == evaluate(graph, inputs)) << "axes " << reduced;
  }
}

TEST(CpuMap, ChainsRowReductions) {
  const std::vector inputs{Tensor::random({F32, {3, 20000}}, 1)};
  HandPlan hand;
  const plan::ValueId x = hand.load(hand.input("x", inputs[0], matrix(20000)));
  const plan::ValueId top = hand.reduce(Op::Maximum, x, bit(Column));
  const plan::ValueId power = hand.apply(Op::Exp, {hand.apply(Op::Subtract, {x, top})});
  const plan::ValueId total = hand.reduce(Op::Add, power, bit(Column));
  hand.store(hand.apply(Op::Divide, {power, total}), hand.output({F32, {3, 20000}}, matrix(20000)));
  hand.store(top, hand.output({F32, {3}}, {{Row, 1}}), bit(Row));
  hand.store(hand.reduce(Op::Maximum, total, kAllAxes), hand.output({F32, {}}, {}), 0);

  Graph graph;
  const Value in = graph.parameter(inputs[0].type());
  const Value powers = exp(in - reduce_max(in, {1}, true));
  graph.output(powers / reduce_sum(powers, {1}, true));
  graph.output(reduce_max(in, {1}));
  graph.output(reduce_max(reduce_sum(powers, {1}), {0}));
  EXPECT_TRUE(hand.run(hand.plan_of(plan::Map{3, 20000})) == evaluate(graph, inputs));
}

TEST(CpuMap, ReducesNoColumnsToTheIdentity) {
  HandPlan hand;
  const plan::ValueId x = hand.load(hand.input("x", Tensor({F32, {2, 0}}), {}));
  hand.store(hand.reduce(Op::Multiply, x, bit(Column)), hand.output({F32, {2}}, {{Row, 1}}), bit(Row));
  hand.store(hand.reduce(Op::Maximum, x, kAllAxes), hand.output({F32, {}}, {}), 0);
  const std::vector<Tensor> out = hand.run(hand.plan_of(plan::Map{2, 0}));
  EXPECT_EQ(values_of(out[0]), (Values{1, 1}));
  EXPECT_EQ(out[1].at(0), -INFINITY);
}

TEST(CpuMap, KeepsNanInAGridMaximum) {
  HandPlan hand;
  const plan::ValueId x = hand.load(hand.input("x", tensor_of({F32, {2, 2}}, {NAN, 1, 2, 3}), matrix(2)));
  hand.store(hand.reduce(Op::Maximum, x, bit(Row)), hand.output({F32, {2}}, {{Column, 1}}), bit(Column));
  const Tensor out = hand.run(hand.plan_of(plan::Map{2, 2}))[0];
  EXPECT_TRUE(std::isnan(out.at(0)));
  EXPECT_EQ(out.at(1), 3);
}

TEST(CpuMap, MovesLoadsByOffsetsOfRowsAndOfColumns) {
  HandPlan hand;
  const Tensor table = tensor_of({S8, {6}}, {10, 11, 12, 13, 14, 15});
  const plan::ValueId start = hand.load(hand.input("starts", tensor_of({S64, {2}}, {3, 1}), {{Row, 1}}));
  hand.store(hand.load(hand.input("a", table, {{Column, 1}}), {start}), hand.output({S8, {2, 3}}, matrix(3)));
  const plan::ValueId position = hand.apply(Op::Multiply, {hand.coordinate(Column), hand.coordinate(Row)});
  hand.store(hand.load(hand.input("b", table, {{Column, 1}}), {position}), hand.output({S8, {2, 3}}, matrix(3)));
  const std::vector<Tensor> out = hand.run(hand.plan_of(plan::Map{2, 3}));
  EXPECT_EQ(values_of(out[0]), (Values{13, 14, 15, 11, 12, 13}));
  EXPECT_EQ(values_of(out[1]), (Values{10, 11, 12, 10, 12, 14}));
}

TEST(CpuMap, FollowsDivisorsModuliAndNegativeStrides) {
  HandPlan hand;
  plan::Access x = hand.input("x", tensor_of({S4, {6}}, {0, 1, 2, -3, -4, -5}), {{Column, -1, 1, 3}, {Column, 3, 3}});
  x.base = 2;
  hand.store(hand.load(x), hand.output({F16, {6}}, {{Column, 1}}));
  EXPECT_EQ(values_of(hand.run(hand.plan_of(plan::Map{1, 6}))[0]), (Values{2, 1, 0, -5, -4, -3}));
}

TEST(CpuMap, SharesBytesOfNibblesAmongThreads) {
  // Each row is a task of its own, and is interleaved with all the others.
  const int64_t rows = 7, columns = 40001;
  const std::vector inputs{Tensor::random({S4, {rows, columns}}, 1)};
  HandPlan hand;
  hand.store(hand.load(hand.input("x", inputs[0], matrix(columns))),
             hand.output({S4, {columns, rows}}, {{Row, 1}, {Column, rows}}));
  Graph graph;
  graph.output(transpose(graph.parameter(inputs[0].type())));
  EXPECT_TRUE(hand.run(hand.plan_of(plan::Map{rows, columns})) == evaluate(graph, inputs));
}

TEST(CpuMap, RoundsEachValueToItsType) {
  HandPlan hand;
  const plan::ValueId sum = hand.apply(Op::Add, {hand.constant(256), hand.constant(1)}, BF16);
  hand.store(sum, hand.output({F32, {}}, {}));
  hand.store(sum, hand.output({S8, {}}, {}));
  const std::vector<Tensor> out = hand.run(hand.plan_of(plan::Map{}));
  EXPECT_EQ(out[0].at(0), 256);
  EXPECT_EQ(out[1].at(0), 127);
}

TEST(CpuBackend, RefusesAGpuTarget) {
  const plan::Offer offer = cpu::offer({plan::Step{}, {}, plan::target_named("sm_90")});
  EXPECT_TRUE(offer.candidates.empty());
  EXPECT_FALSE(offer.refusal.empty());
}

}  // namespace
}  // namespace fusemm
