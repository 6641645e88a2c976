#include <gmock/gmock.h>

#include "plan/print.h"
#include "plan/target.h"
#include "plan/verify.h"
#include "tests/support/plans.h"
#include "tests/support/tensors.h"

namespace fusemm::plan {
namespace {

using enum DType;
using ir::Op;
using test::HandPlan;
using testing::HasSubstr;

// Values: 0 acc, 1 bias, 2 sum, 3 zero, 4 relu, 5 low, 6 so, 7 quotient, 8 high, 9 clamp, 10 amax.
Plan layer() {
  HandPlan hand;
  const Matmul work{.m = 16,
                    .n = 256,
                    .k = 512,
                    .a = {hand.input("x", Tensor({E4M3, {16, 576}}), {{Row, 576}, {Column, 1}})},
                    .b = {.data = hand.input("w", Tensor({S4, {512, 256}}), {{Row, 1}, {Column, 256}}),
                          .scale = hand.input("s", Tensor({F32, {2, 4}}), {{Row, 4, 128}, {Column, 1, 128}}),
                          .constant_zero = 1},
                    .compute = E4M3};
  const Access bias = hand.input("bias", Tensor({BF16, {256}}), {{Column, 1}});
  const Access scale = hand.input("so", Tensor({F32, {}}), {});
  const ValueId sum = hand.apply(Op::Add, {hand.accumulator(), hand.load(bias)}, F32);
  const ValueId relu = hand.apply(Op::Maximum, {sum, hand.constant(0)});
  const ValueId clamped = hand.apply(
      Op::Clamp, {hand.constant(-448), hand.apply(Op::Divide, {relu, hand.load(scale)}), hand.constant(448)});
  hand.store(clamped, hand.output({E4M3, {16, 256}}, {{Row, 256}, {Column, 1}}));
  hand.store(hand.reduce(Op::Maximum, relu, kAllAxes), hand.output({F32, {}}, {}), 0);
  return hand.plan_of(work);
}

std::string complaint_about(const Plan& plan) {
  return test::error_of([&] { verify(plan); });
}

TEST(PrintPlan, ShowsOperandsAndOneFormulaForEachStore) {
  EXPECT_EQ(to_string(layer()),
            "matmul m=16 n=256 k=512, e4m3 into f32, precise\n"
            "  lhs = e4m3 x[m*576,k]\n"
            "  rhs = (s4 w[k,n] - 1) * f32 s[n/128,k/128]\n"
            "  t0 = max(acc + bias[n], 0)\n"
            "  out0[m,n] = e4m3(clamp(-448, t0 / so, 448))\n"
            "  out1 = max_mn(t0)\n");
}

TEST(PrintPlan, ShowsGroupingRoundingsAndOffsets) {
  HandPlan hand;
  Access access = hand.input("x", Tensor({F32, {9}}), {{Column, -1, 1, 4}});
  access.base = 3;
  const ValueId x = hand.load(access, {hand.coordinate(Row)});
  const ValueId product = hand.apply(Op::Multiply, {hand.apply(Op::Add, {x, hand.constant(0.1)}), hand.constant(2)});
  const ValueId difference = hand.apply(Op::Subtract, {product, hand.apply(Op::Subtract, {hand.constant(1), x})}, BF16);
  hand.store(difference, hand.output({BF16, {2, 8}}, {{Row, 8}, {Column, 1}}));
  EXPECT_EQ(to_string(hand.plan_of(Map{2, 8})),
            "map m=2 n=8\n"
            "  t0 = x[n%4*-1,+3,+m]\n"
            "  out0[m,n] = bf16((t0 + 0.1) * 2 - (1 - t0))\n");
}

TEST(PrintPlan, KeepsTheLinesOfALongChainShort) {
  HandPlan hand;
  ValueId value = hand.constant(1);
  for (int i = 0; i < 50'000; ++i) value = hand.apply(Op::Tanh, {value});
  hand.store(value, hand.output({F32, {}}, {}));
  const Plan plan = hand.plan_of(Map{});
  verify(plan);
  for (const std::string& line : formulas_of(plan.steps[0], plan.buffers)) ASSERT_LT(line.size(), 120);
}

TEST(VerifyPlan, NamesEachBrokenRule) {
  ASSERT_EQ(complaint_about(layer()), "no error");
  using Values = std::vector<Value>;
  using Stores = std::vector<Store>;
  const auto expect = []<class Part>(const char* complaint, void (*damage)(Part&)) {
    Plan plan = layer();
    auto& work = std::get<Matmul>(plan.steps[0].work);
    damage(std::get<Part&>(std::tie(plan, work, work.epilogue.values, work.epilogue.stores)));
    EXPECT_THAT(complaint_about(plan), HasSubstr(complaint));
  };
  expect("step 0: a size is out of range", +[](Matmul& w) { w.m = 0; });
  expect("cannot be multiplied in s8", +[](Matmul& w) { w.compute = S8; });
  expect("cannot be summed in s32", +[](Matmul& w) { w.accumulator = S32; });
  expect("operand 0: it reaches f8e4m3fn elements 65 to 9216", +[](Matmul& w) { w.a.data.base = 65; });
  expect("elements -1 to", +[](Matmul& w) { w.a.data.base = -1; });
  expect("its buffer does not exist", +[](Matmul& w) { w.a.data.buffer = 99; });
  expect("out of order", +[](Matmul& w) { std::swap(w.a.data.terms[0], w.a.data.terms[1]); });
  expect("could be merged", +[](Matmul& w) { w.a.data.terms = {{Column, 1, 1, 4}, {Column, 4, 4}}; });
  expect("an axis of size 1 has a term", +[](Matmul& w) { w.a.data.terms = {{Batch, 1}}; });
  expect("belongs in the epilogue", +[](Matmul& w) { w.b.scale->terms.pop_back(); });
  expect("value 2: an operand does not come first", +[](Values& v) { v[2].operands[0] = 2; });
  expect("no accumulator of its type", +[](Values& v) { v[0].dtype = F64; });
  expect("value 2: its operands' types do not fit", +[](Values& v) { v[1].dtype = S32; });
  expect("its type does not fit its operation", +[](Values& v) { v[2].op = Op::Less; });
  expect("xor is not defined on bf16", +[](Values& v) { v[2].op = Op::Xor; });
  expect("wrong number of operands", +[](Values& v) { v[2].op = Op::Exp; });
  expect("its constant is not of its type", +[](Values& v) { v[3].constant = 0.1; });
  expect("moved by one s64", +[](Values& v) { v[1].operands = {0}; });
  expect("other than an f32 maximum", +[](Values& v) { v[10].op = Op::Add; });
  expect("value 11: it reaches no store", +[](Values& v) { v.push_back(v[3]); });
  expect(
      "value 11: it spans other axes",
      +[](Values& v) { v.push_back({.kind = Value::Kind::Pointwise, .operands = {10, 1}}); });
  expect("store 1: it spans other axes", +[](Stores& s) { s[1].axes = bit(Row); });
  expect("varies along an axis that it does not span", +[](Stores& s) { s[0].axes = bit(Row); });
  expect("two points write the same element", +[](Stores& s) { s[0].access.terms[0].stride = 8; });
  expect("two points write the same element", +[](Stores& s) { s[0].access.terms[1].divisor = 2; });
  expect("which it also writes", +[](Stores& s) { s[0].access.buffer = 0; });
  expect("no step writes result 1", +[](Stores& s) { s[1].access.buffer = s[0].access.buffer; });
  expect("may not write buffer 5", +[](Plan& p) { p.buffers[5].role = Buffer::Role::Packed; });
  expect("prepare step 0: it may not write", +[](Plan& p) { p.prepare = p.steps; });
  expect("which no earlier step writes", +[](Plan& p) { p.buffers[0].role = Buffer::Role::Temporary; });
  expect("a literal without a tensor", +[](Plan& p) { p.buffers[0].role = Buffer::Role::Literal; });
}

TEST(VerifyPlan, KeepsGridMaximaAndRowReductionsApart) {
  HandPlan hand;
  const ValueId x = hand.load(hand.input("x", Tensor({F32, {2, 3}}), {{Row, 3}, {Column, 1}}));
  const ValueId grid = hand.reduce(Op::Maximum, x, bit(Batch) | bit(Column));
  hand.store(hand.apply(Op::Add, {grid, hand.reduce(Op::Add, x, bit(Column))}), hand.output({F32, {2}}, {{Row, 1}}),
             bit(Row));
  EXPECT_THAT(complaint_about(hand.plan_of(Map{2, 3})), HasSubstr("with an accumulator or a row reduction"));
}

TEST(VerifyPlan, BoundsAPartialLastBlockExactly) {
  HandPlan hand;
  hand.store(hand.constant(0), hand.output({F32, {18}}, {{Column, 1, 1, 4}, {Column, 8, 4}}));
  EXPECT_EQ(complaint_about(hand.plan_of(Map{1, 10})), "no error");
  EXPECT_THAT(complaint_about(hand.plan_of(Map{1, 11})), HasSubstr("elements 0 to 18"));
}

TEST(Target, IsFoundByName) {
  for (const char* name : {"cpu", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121"}) {
    EXPECT_EQ(target_named(name).name(), name);
  }
  EXPECT_EQ(target_named("sm_90a").sm_count, 132);
  EXPECT_THAT(test::error_of([] { target_named("sm_70"); }), HasSubstr("'sm_70'; the targets are cpu, sm_80"));
}

TEST(Roofline, CountsEachDistinctElementOnce) {
  const Roofline roofline = roofline_of(layer().steps[0], target_named("sm_90"));
  EXPECT_EQ(roofline.bytes, 16 * 512 + 256 * 512 / 2 + 8 * 4 + 256 * 2 + 4 + 16 * 256 + 4);
  EXPECT_EQ(roofline.flops, 2 * 16 * 256 * 512);
  EXPECT_DOUBLE_EQ(roofline.compute_us, roofline.flops / 1978e6);
  EXPECT_DOUBLE_EQ(roofline.us(), roofline.bytes / 3.12e6);
  EXPECT_EQ(roofline_of(layer().steps[0], target_named("cpu")).us(), 0);
}

TEST(Roofline, TakesEachTypesRateFromTheGpu) {
  const auto teraflops = [](DType compute, const char* gpu) {
    Step step = layer().steps[0];
    std::get<Matmul>(step.work).compute = compute;
    const Roofline roofline = roofline_of(step, target_named(gpu));
    return roofline.flops / roofline.compute_us / 1e6;
  };
  EXPECT_DOUBLE_EQ(teraflops(S8, "h100"), 1978);
  EXPECT_DOUBLE_EQ(teraflops(S8, "rtx-4090"), 660.6);
  EXPECT_DOUBLE_EQ(teraflops(E4M3, "rtx-4090"), 330.3);
  EXPECT_DOUBLE_EQ(teraflops(E4M3, "a100"), 312);
}

TEST(Bucket, IsTheNextLimitOrTheLast) {
  for (const auto& [m, bucket] : {std::pair{1, 8}, {8, 8}, {9, 16}, {4096, 4096}, {4097, 16384}, {99999, 16384}}) {
    EXPECT_EQ(bucket_of(m), bucket);
  }
}

}  // namespace
}  // namespace fusemm::plan
