#include "support/text.h"
#include "tests/support/fusion.h"

namespace fusemm::test {
namespace {

// `weight` makes w, of shape [24,32], from parameters 1 and up.
std::string times(std::string_view weight, const Setting& setting = {}) {
  return fused(format("x = bf16[8,32] parameter(0) {}\n d = f32[8,24] dot(x, w), {}", weight,
                      "lhs_contracting_dims={1}, rhs_contracting_dims={1}"),
               setting);
}

TEST(Operand, SeveralFactorsMoveToTheEpilogue) {
  EXPECT_EQ(times(R"(
    q = f8e4m3fn[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    c = bf16[24] parameter(2)
    cs = bf16[24,32] broadcast(c), dimensions={0}
    s = bf16[] parameter(3)
    ss = bf16[24,32] broadcast(s), dimensions={}
    a = multiply(cs, wide)
    b = negate(a)
    w = divide(b, ss))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = e4m3 q[n,k]
  out0[m,n] = acc * (-1 / f32(s)) * f32(c[n])
)");
}

TEST(Operand, ReshapeBetweenConvertAndScale) {
  EXPECT_EQ(times(R"(
    q = f8e4m3fn[768] parameter(1)
    wide = bf16[768] convert(q)
    rows = bf16[24,32] reshape(wide)
    s = bf16[] parameter(2)
    ss = bf16[24,32] broadcast(s), dimensions={}
    w = multiply(rows, ss))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = e4m3 q[n,k]
  out0[m,n] = acc * f32(s)
)");
}

TEST(Operand, RoundingOfDequantizedWeightsIsSkipped) {
  EXPECT_EQ(times(R"(
    q = s4[24,32] parameter(1)
    wide = f32[24,32] convert(q)
    s = f32[24,4] parameter(2)
    s3 = f32[24,4,8] broadcast(s), dimensions={0,1}
    ss = f32[24,32] reshape(s3)
    scaled = multiply(wide, ss)
    w = bf16[24,32] convert(scaled))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = s4 q[n,k] * f32 s[n,k/8]
  out0[m,n] = acc
)");
}

TEST(Operand, RoundingTo8BitsIsNot) {
  EXPECT_EQ(times(R"(
    q = s4[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    s = bf16[24,4] parameter(2)
    s3 = bf16[24,4,8] broadcast(s), dimensions={0,1}
    ss = bf16[24,32] reshape(s3)
    scaled = multiply(wide, ss)
    w = f8e5m2[24,32] convert(scaled))"),
            R"(
map m=24 n=32
  w[m,n] = e5m2(f32(q[m,n]) * f32(s[m,n/8]))
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = e5m2 w[n,k]
  out0[m,n] = acc
)");
}

TEST(Operand, ZeroPoint) {
  EXPECT_EQ(times(R"(
    q = u4[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    z = bf16[24,4] parameter(2)
    z3 = bf16[24,4,8] broadcast(z), dimensions={0,1}
    zs = bf16[24,32] reshape(z3)
    s = bf16[24,4] parameter(3)
    s3 = bf16[24,4,8] broadcast(s), dimensions={0,1}
    ss = bf16[24,32] reshape(s3)
    centred = subtract(wide, zs)
    w = multiply(centred, ss))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = (u4 q[n,k] - bf16 z[n,k/8]) * bf16 s[n,k/8]
  out0[m,n] = acc
)");
}

TEST(Operand, IntegerZeroPoint) {
  EXPECT_EQ(times(R"(
    q = u4[24,32] parameter(1)
    wide = s8[24,32] convert(q)
    z = u4[24,4] parameter(2)
    z3 = u4[24,4,8] broadcast(z), dimensions={0,1}
    zs = u4[24,32] reshape(z3)
    z8 = s8[24,32] convert(zs)
    centred = subtract(wide, z8)
    w = bf16[24,32] convert(centred))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = u4 q[n,k] - u4 z[n,k/8]
  out0[m,n] = acc
)");
}

TEST(Operand, ZeroPointThatCanWrapIsComputedFirst) {
  EXPECT_EQ(times(R"(
    q = s8[24,32] parameter(1)
    z = s8[24,4] parameter(2)
    z3 = s8[24,4,8] broadcast(z), dimensions={0,1}
    zs = s8[24,32] reshape(z3)
    centred = subtract(q, zs)
    w = bf16[24,32] convert(centred))"),
            R"(
map m=24 n=32
  centred[m,n] = q[m,n] - z[m,n/8]
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = s8 centred[n,k]
  out0[m,n] = acc
)");
}

TEST(Operand, NarrowingThatCanWrapMakesTheCodes) {
  EXPECT_EQ(times(R"(
    q = s32[24,32] parameter(1)
    codes = s8[24,32] convert(q)
    wide = bf16[24,32] convert(codes)
    s = bf16[24,4] parameter(2)
    s3 = bf16[24,4,8] broadcast(s), dimensions={0,1}
    ss = bf16[24,32] reshape(s3)
    w = multiply(wide, ss))"),
            R"(
map m=24 n=32
  codes[m,n] = s8(q[m,n])
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = s8 codes[n,k] * bf16 s[n,k/8]
  out0[m,n] = acc
)");
}

TEST(Operand, OffsetKeepsTheScaleInTheOperand) {
  EXPECT_EQ(times(R"(
    q = u4[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    s = bf16[24] parameter(2)
    ss = bf16[24,32] broadcast(s), dimensions={0}
    o = bf16[24,4] parameter(3)
    o3 = bf16[24,4,8] broadcast(o), dimensions={0,1}
    os = bf16[24,32] reshape(o3)
    scaled = multiply(wide, ss)
    w = add(scaled, os))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = u4 q[n,k] * bf16 s[n] + bf16 o[n,k/8]
  out0[m,n] = acc
)");
}

TEST(Operand, PartialLastGroup) {
  EXPECT_EQ(times(R"(
    q = s4[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    s = bf16[24,3] parameter(2)
    s3 = bf16[24,3,12] broadcast(s), dimensions={0,1}
    s2 = bf16[24,36] reshape(s3)
    ss = slice(s2), slice={[0:24], [0:32]}
    w = multiply(wide, ss))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = s4 q[n,k] * bf16 s[n,k/12]
  out0[m,n] = acc
)");
}

TEST(Operand, DivisorIsComputedAtItsOwnSize) {
  EXPECT_EQ(times(R"(
    q = s4[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    s = bf16[24,4] parameter(2)
    s3 = bf16[24,4,8] broadcast(s), dimensions={0,1}
    ss = bf16[24,32] reshape(s3)
    w = divide(wide, ss))"),
            R"(
map m=24 n=4
  d.scales[m,n] = 1 / f32(s[m,n])
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = s4 q[n,k] * f32 d.scales[n,k/8]
  out0[m,n] = acc
)");
}

TEST(Operand, MatmulOfConstantScalesIsPrepared) {
  EXPECT_EQ(times(R"(
    q = s4[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    s = bf16[24,4] parameter(2)
    s3 = bf16[24,4,8] broadcast(s), dimensions={0,1}
    ss = bf16[24,32] reshape(s3)
    t = bf16[24,4] parameter(3)
    t3 = bf16[24,4,8] broadcast(t), dimensions={0,1}
    ts = bf16[24,32] reshape(t3)
    once = multiply(wide, ss)
    w = multiply(once, ts))",
                  {.constants = {1, 2, 3}}),
            R"(
prepare map m=24 n=4
  d.scales[m,n] = f32(t[m,n]) * f32(s[m,n])
prepare map m=24 n=32
  q[m,n] = q[m,n]
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = s4 q[n,k] * f32 d.scales[n,k/8]
  out0[m,n] = acc
)");
}

TEST(Operand, SignedNibblesOfBytes) {
  EXPECT_EQ(times(R"(
    p = s8[24,16,1] parameter(1)
    four = s8[] constant(4)
    fours = s8[24,16,1] broadcast(four), dimensions={}
    up = shift-left(p, fours)
    low = shift-right-arithmetic(up, fours)
    high = shift-right-arithmetic(p, fours)
    both = concatenate(low, high), dimensions={2}
    w = s8[24,32] reshape(both))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = s4 p[n,k]
  out0[m,n] = acc
)");
}

TEST(Operand, EightNibblesOfAWord) {
  EXPECT_EQ(times(R"(
    p = s32[24,4] parameter(1)
    ps = s32[24,4,8] broadcast(p), dimensions={0,1}
    shift = s32[8] constant({0, 4, 8, 12, 16, 20, 24, 28})
    shifts = s32[24,4,8] broadcast(shift), dimensions={2}
    mask = s32[] constant(15)
    masks = s32[24,4,8] broadcast(mask), dimensions={}
    down = shift-right-logical(ps, shifts)
    codes = and(down, masks)
    rows = s32[24,32] reshape(codes)
    w = bf16[24,32] convert(rows))"),
            R"(
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = u4 p[n,k]
  out0[m,n] = acc
)");
}

TEST(Operand, PaddingIsNotScaled) {
  EXPECT_EQ(times(R"(
    q = f8e4m3fn[24,30] parameter(1)
    wide = bf16[24,30] convert(q)
    s = bf16[] parameter(2)
    ss = bf16[24,30] broadcast(s), dimensions={}
    scaled = multiply(wide, ss)
    one = bf16[] constant(1)
    w = pad(scaled, one), padding=0_0x0_2)"),
            R"(
map m=24 n=32
  w[m,n] = bf16(select(n < 30, f32(q[m*30,+clamp(0, n, 29)]) * f32(s), 1))
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = bf16 w[n,k]
  out0[m,n] = acc
)");
}

TEST(Operand, JoinedDataStaysNarrow) {
  EXPECT_EQ(times(R"(
    q = f8e4m3fn[12,32] parameter(1)
    wide = bf16[12,32] convert(q)
    both = concatenate(wide, wide), dimensions={0}
    s = bf16[] parameter(2)
    ss = bf16[24,32] broadcast(s), dimensions={}
    w = multiply(both, ss))"),
            R"(
map m=24 n=32
  both[m,n] = e4m3(select(m < 12, q[m%12,n], q[m%12,n]))
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = e4m3 both[n,k]
  out0[m,n] = acc * f32(s)
)");
}

TEST(Operand, DynamicSliceOfDequantizedData) {
  EXPECT_EQ(times(R"(
    q = f8e4m3fn[48,32] parameter(1)
    wide = bf16[48,32] convert(q)
    s = bf16[48] parameter(2)
    ss = bf16[48,32] broadcast(s), dimensions={0}
    all = multiply(wide, ss)
    i = u4[] parameter(3)
    w = dynamic-slice(all, i, i), dynamic_slice_sizes={24,32})"),
            R"(
map m=24 n=32
  w[m,n] = q[m,n,+clamp(0, s64(i), 24) * 32]
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = e4m3 w[n,k]
  out0[m,n] = acc * f32(s[n,+clamp(0, s64(i), 24)])
)");
}

TEST(Operand, SelectIsComputedFirst) {
  EXPECT_EQ(times(R"(
    q = f8e4m3fn[24,32] parameter(1)
    wide = bf16[24,32] convert(q)
    p = pred[24,32] parameter(2)
    one = bf16[] constant(1)
    ones = bf16[24,32] broadcast(one), dimensions={}
    w = select(p, wide, ones))"),
            R"(
map m=24 n=32
  w[m,n] = bf16(select(p[m,n], f32(q[m,n]), 1))
matmul m=8 n=24 k=32, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = bf16 w[n,k]
  out0[m,n] = acc
)");
}

TEST(Operand, WeightOnTheLeftBecomesB) {
  EXPECT_EQ(fused(R"(
    w = s4[24,32] parameter(0)
    x = f16[8,32] parameter(1)
    d = f16[24,8] dot(w, x), lhs_contracting_dims={1}, rhs_contracting_dims={1})"),
            R"(
matmul m=8 n=24 k=32, f16 into f32, fast
  lhs = f16 x[m,k]
  rhs = s4 w[n,k]
  out0[n,m] = f16(acc)
)");
}

TEST(Operand, TransposedResultExchangesTheOperands) {
  EXPECT_EQ(fused(R"(
    x = bf16[8,32] parameter(0)
    w = bf16[24,32] parameter(1)
    d = f32[8,24]{0,1} dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1})"),
            R"(
matmul m=24 n=8 k=32, bf16 into f32, fast
  lhs = bf16 w[m,k]
  rhs = bf16 x[n,k]
  out0[m,n] = acc
)");
}

TEST(Operand, RunsOfRowsBecomeTheBatch) {
  EXPECT_EQ(fused(R"(
    x = f16[8,32] parameter(0)
    w = f16[3,32,24] parameter(1)
    d = f32[8,3,24] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1})"),
            R"(
matmul b=3 m=8 n=24 k=32, f16 into f32, fast
  lhs = f16 x[m,k]
  rhs = f16 w[b,k,n]
  out0[m,b,n] = acc
)");
}

TEST(Operand, DimensionsAreFlattened) {
  EXPECT_EQ(fused(R"(
    x = f32[2,3,4,5,6,7] parameter(0)
    w = f32[2,3,8,6,7] parameter(1)
    d = dot(x, w), lhs_batch_dims={0,1}, rhs_batch_dims={0,1}, lhs_contracting_dims={5,4}, rhs_contracting_dims={4,3})"),
            R"(
matmul b=6 m=20 n=8 k=42, f32 into f32, fast
  lhs = f32 x[b,m,k]
  rhs = f32 w[b,n,k]
  out0[b,m,n] = acc
)");
}

TEST(Operand, NoDepthGivesTheEpilogueOfZero) {
  EXPECT_EQ(fused(R"(
    x = f32[8,0] parameter(0)
    d = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    y = exponential(d))"),
            R"(
matmul m=8 n=8 k=0, f32 into f32, fast
  lhs = f32 x
  rhs = f32 x
  out0[m,n] = exp(acc)
)");
}

TEST(Operand, EmptyResultNeedsNoStep) {
  EXPECT_EQ(steps(R"(
    x = f32[0,8] parameter(0)
    d = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1})"),
            "");
}

TEST(Operand, ComputeTypeIsTheNarrowestThatHoldsBoth) {
  using enum DType;
  const std::vector<std::array<DType, 3>> cases{
      {E4M3, E5M2, E4M3}, {E5M2, E5M2, E4M3}, {E4M3, S4, E4M3}, {S8, S8, S8},     {BF16, BF16, BF16}, {F16, E4M3, F16},
      {S8, E4M3, BF16},   {U4, F16, F16},     {U8, S8, BF16},   {F16, BF16, F32}, {F32, S4, F32}};
  for (const auto& [a, b, compute] : cases) {
    const std::string text = format(R"(
      x = {}[8,32] parameter(0)
      w = {}[24,32] parameter(1)
      a = f32[8,32] convert(x)
      b = f32[24,32] convert(w)
      d = dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}})",
                                    name_of(a), name_of(b));
    const plan::Plan plan = plan_of(graph_of(text), {.precision = Precision::Precise});
    ASSERT_EQ(plan.steps.size(), 1) << text;
    const auto& matmul = std::get<plan::Matmul>(plan.steps[0].work);
    EXPECT_EQ(matmul.compute, compute) << text;
    EXPECT_EQ(matmul.precision, compute == E4M3 ? Precision::Precise : Precision::Fast) << text;
    EXPECT_TRUE(computes(plan, graph_of(text))) << text;
  }
}

}  // namespace
}  // namespace fusemm::test
