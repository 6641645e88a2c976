#include "tests/support/fusion.h"

namespace fusemm::test {
namespace {

// `rest` continues from d, the f32[8,24] matmul of two FP8 parameters.
std::string after_matmul(std::string_view rest) {
  return std::string(R"(
    x = f8e4m3fn[8,32] parameter(0)
    w = f8e4m3fn[24,32] parameter(1)
    zero = f32[] constant(0)
    zeros = f32[8,24] broadcast(zero), dimensions={}
    lowest = f32[] constant(-inf)
    d = f32[8,24] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1})") +
         std::string(rest);
}

// The formulas of a plan that must be that one matmul.
std::string epilogue(std::string_view rest) {
  const std::string text = fused(after_matmul(rest));
  const std::string matmul = "\nmatmul m=8 n=24 k=32, e4m3 into f32, fast\n  lhs = e4m3 x[m,k]\n  rhs = e4m3 w[n,k]";
  EXPECT_THAT(text, testing::StartsWith(matmul));
  return text.substr(matmul.size());
}

TEST(Epilogue, ScalesAreCombined) {
  EXPECT_EQ(epilogue(R"(
    c = f32[24] parameter(2)
    cs = f32[8,24] broadcast(c), dimensions={1}
    r = f32[8] parameter(3)
    rs = f32[8,24] broadcast(r), dimensions={0}
    s = f32[] parameter(4)
    ss = f32[8,24] broadcast(s), dimensions={}
    alpha = f32[] constant(0.5)
    alphas = f32[8,24] broadcast(alpha), dimensions={}
    a = multiply(d, cs)
    b = multiply(rs, a)
    e = divide(b, ss)
    f = multiply(e, alphas))"),
            R"(
  out0[m,n] = acc * (0.5 / s * r[m]) * c[n]
)");
}

// The scale may be negative.
TEST(Epilogue, ScaleStaysAfterRelu) {
  EXPECT_EQ(epilogue(R"(
    s = f32[] parameter(2)
    ss = f32[8,24] broadcast(s), dimensions={}
    relu = maximum(d, zeros)
    y = multiply(relu, ss))"),
            R"(
  out0[m,n] = max(acc, 0) * s
)");
}

TEST(Epilogue, ScaleStaysAfterBias) {
  EXPECT_EQ(epilogue(R"(
    b = f32[24] parameter(2)
    bs = f32[8,24] broadcast(b), dimensions={1}
    alpha = f32[] constant(3)
    alphas = f32[8,24] broadcast(alpha), dimensions={}
    sum = add(d, bs)
    y = multiply(sum, alphas))"),
            R"(
  out0[m,n] = (acc + b[n]) * 3
)");
}

TEST(Epilogue, BiasesAndResidualInAnyOrder) {
  EXPECT_EQ(epilogue(R"(
    r = f8e4m3fn[8,24] parameter(2)
    wide = f32[8,24] convert(r)
    b = f32[24] parameter(3)
    bs = f32[8,24] broadcast(b), dimensions={1}
    first = add(d, wide)
    second = add(first, bs)
    relu = maximum(second, zeros)
    y = add(relu, wide))"),
            R"(
  t0 = f32(r[m,n])
  out0[m,n] = max(acc + t0 + b[n], 0) + t0
)");
}

TEST(Epilogue, AnyActivation) {
  EXPECT_EQ(epilogue(R"(
    gate = logistic(d)
    silu = multiply(d, gate)
    y = erf(silu))"),
            R"(
  out0[m,n] = erf(acc * logistic(acc))
)");
}

TEST(Epilogue, SeveralOutputsAndAmax) {
  EXPECT_EQ(epilogue(R"(
    s = f32[] parameter(2)
    ss = f32[8,24] broadcast(s), dimensions={}
    low = f32[] constant(-240)
    lows = f32[8,24] broadcast(low), dimensions={}
    high = f32[] constant(240)
    highs = f32[8,24] broadcast(high), dimensions={}
    wide = bf16[8,24] convert(d)
    scaled = divide(d, ss)
    above = maximum(lows, scaled)
    clipped = minimum(highs, above)
    narrow = f8e4m3fn[8,24] convert(clipped)
    size = abs(d)
    amax = f32[] reduce(size, lowest), dimensions={0,1}, to_apply=max_f32
    y = tuple(wide, narrow, amax))"),
            R"(
  out0[m,n] = bf16(acc)
  out1[m,n] = e4m3(clamp(-240, acc / s, 240))
  out2 = max_mn(abs(acc))
)");
}

TEST(Epilogue, ReductionsKeepTheirAxesAndTails) {
  EXPECT_EQ(epilogue(R"(
    size = abs(d)
    rows = f32[8] reduce(size, lowest), dimensions={1}, to_apply=max_f32
    range = f32[] constant(448)
    ranges = f32[8] broadcast(range), dimensions={}
    scales = divide(rows, ranges)
    start = f32[] parameter(2)
    columns = f32[24] reduce(d, start), dimensions={0}, to_apply=min_f32
    y = tuple(scales, columns))"),
            R"(
  out0[m] = max_n(abs(acc)) / 448
  out1[n] = min(-max_m(-acc), start)
)");
}

TEST(Epilogue, ExplicitRoundingsStay) {
  EXPECT_EQ(epilogue(R"(
    half = bf16[8,24] convert(d)
    narrow = f8e5m2[8,24] convert(half)
    wide = f32[8,24] convert(narrow)
    y = s8[8,24] convert(wide))"),
            R"(
  out0[m,n] = s8(e5m2(bf16(acc)))
)");
}

TEST(Epilogue, HalfArithmeticIsNotRounded) {
  EXPECT_EQ(epilogue(R"(
    half = f16[8,24] convert(d)
    s = f16[] parameter(2)
    ss = f16[8,24] broadcast(s), dimensions={}
    scaled = divide(half, ss)
    y = add(scaled, half))"),
            R"(
  t0 = f32(f16(acc))
  out0[m,n] = f16(t0 / f32(s) + t0)
)");
}

// Or else `same` could disagree with the `square` that is returned.
TEST(Epilogue, ComparedValuesAreRounded) {
  EXPECT_EQ(epilogue(R"(
    half = bf16[8,24] convert(d)
    square = multiply(half, half)
    r = bf16[8,24] parameter(2)
    same = compare(square, r), direction=EQ
    y = tuple(square, same))"),
            R"(
  t0 = bf16(acc)
  t1 = bf16(t0 * t0)
  out0[m,n] = t1
  out1[m,n] = t1 == r[m,n]
)");
}

TEST(Epilogue, ThroughReshapeAndTranspose) {
  EXPECT_EQ(epilogue(R"(
    heads = f32[8,4,6] reshape(d)
    moved = f32[4,8,6] transpose(heads), dimensions={1,0,2}
    b = f32[4] parameter(2)
    bs = f32[4,8,6] broadcast(b), dimensions={0}
    y = add(moved, bs))"),
            R"(
  out0[n/6,m,n%6] = acc + b[n/6]
)");
}

TEST(Epilogue, QuantizingByTheWholeAmaxTakesASecondStep) {
  EXPECT_EQ(steps(after_matmul(R"(
    size = abs(d)
    amax = f32[] reduce(size, lowest), dimensions={0,1}, to_apply=max_f32
    all = f32[8,24] broadcast(amax), dimensions={}
    y = divide(d, all))")),
            "matmul map");
}

TEST(Epilogue, QuantizingByRowsHandsOverOneTensor) {
  EXPECT_EQ(fused(after_matmul(R"(
    size = abs(d)
    amax = f32[8] reduce(size, lowest), dimensions={1}, to_apply=max_f32
    all = f32[8,24] broadcast(amax), dimensions={0}
    y = divide(d, all))")),
            R"(
matmul m=8 n=24 k=32, e4m3 into f32, fast
  lhs = e4m3 x[m,k]
  rhs = e4m3 w[n,k]
  d[m,n] = acc
map m=8 n=24
  out0[m,n] = d[m,n] / max_n(abs(d[m,n]))
)");
}

TEST(Epilogue, SumsStayOutside) {
  EXPECT_EQ(steps(after_matmul(R"(
    y = f32[8] reduce(d, zero), dimensions={1}, to_apply=add_f32)")),
            "matmul map");
}

TEST(Epilogue, MaximaOfBlocksStayOutside) {
  EXPECT_EQ(steps(after_matmul(R"(
    blocks = f32[8,3,8] reshape(d)
    y = f32[8,3] reduce(blocks, lowest), dimensions={2}, to_apply=max_f32)")),
            "matmul map");
}

TEST(Epilogue, UnrelatedMatmulsMeetInTheLater) {
  EXPECT_EQ(steps(after_matmul(R"(
    v = f8e4m3fn[24,32] parameter(2)
    z = f8e4m3fn[8,32] parameter(3)
    up = f32[8,24] dot(z, v), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    gate = tanh(d)
    y = multiply(gate, up))")),
            "matmul matmul");
}

TEST(Epilogue, OverlappingSlicesOfOneMatmulMeetInAMap) {
  EXPECT_EQ(steps(after_matmul(R"(
    gate = slice(d), slice={[0:8], [0:12]}
    up = slice(d), slice={[0:8], [6:18]}
    y = multiply(gate, up))")),
            "matmul map");
}

TEST(Epilogue, OffsetSliceThenBiasAndAmax) {
  EXPECT_EQ(steps(after_matmul(R"(
    part = slice(d), slice={[1:6], [3:20]}
    b = f32[17] parameter(2)
    bs = f32[5,17] broadcast(b), dimensions={1}
    sum = add(part, bs)
    amax = f32[] reduce(sum, lowest), dimensions={0,1}, to_apply=max_f32
    y = tuple(sum, amax))")),
            "matmul");
}

TEST(Epilogue, ReductionThatComesLaterInTheTextRunsFirst) {
  EXPECT_EQ(steps(after_matmul(R"(
    wide = f32[8,32] convert(x)
    sum = f32[8] reduce(wide, zero), dimensions={1}, to_apply=add_f32
    sums = f32[8,24] broadcast(sum), dimensions={0}
    y = multiply(d, sums))")),
            "map matmul");
}

TEST(Epilogue, BiasKeepsItsAxisInASquare) {
  EXPECT_EQ(fused(R"(
    x = s8[16,32] parameter(0)
    d = s32[16,16] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    b = s32[16] parameter(1)
    bs = s32[16,16] broadcast(b), dimensions={0}
    y = add(d, bs))"),
            R"(
matmul m=16 n=16 k=32, s8 into s32, fast
  lhs = s8 x[m,k]
  rhs = s8 x[n,k]
  out0[m,n] = acc + b[m]
)");
}

TEST(Epilogue, ExplainsWhatStayedOutside) {
  const plan::Plan plan = plan_of(graph_of(after_matmul(R"(
    relu = maximum(d, zeros)
    total = f32[8] reduce(relu, zero), dimensions={1}, to_apply=add_f32)")));
  ASSERT_EQ(plan.steps.size(), 2);
  EXPECT_THAT(plan.steps[0].fused, testing::ElementsAre("zeros", "d", "relu"));
  EXPECT_THAT(plan.steps[1].fused, testing::ElementsAre("total"));
  EXPECT_THAT(plan.steps[1].notes, testing::ElementsAre(testing::StartsWith("total stays outside d: ")));
}

}  // namespace
}  // namespace fusemm::test
