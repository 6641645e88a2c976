#include "support/text.h"
#include "tests/support/fusion.h"

namespace fusemm::test {
namespace {

// `rest` continues from n, the f32[4,64] RMS norm of h = x + r.
std::string after_norm(std::string_view rest) {
  return std::string(R"(
    x = f32[4,64] parameter(0)
    r = f32[4,64] parameter(1)
    h = add(x, r)
    square = multiply(h, h)
    zero = f32[] constant(0)
    sum = f32[4] reduce(square, zero), dimensions={1}, to_apply=add_f32
    scale = rsqrt(sum)
    scales = f32[4,64] broadcast(scale), dimensions={0}
    n = multiply(h, scales))") +
         std::string(rest);
}

// `link` makes v{1} from v{0}.
ir::Graph chain(int length, fmt::format_string<const int&, const int&> link) {
  std::string text = "v0 = f32[6,6] parameter(0)\nzero = f32[] constant(0)\n";
  for (int i = 0; i < length; ++i) text += format(link, i, i + 1) + "\n";
  return graph_of(text);
}

std::size_t count_values(const plan::Plan& plan) {
  std::size_t count = 0;
  for (const plan::Step& step : plan.steps) count += std::get<plan::Map>(step.work).body.values.size();
  return count;
}

TEST(Map, NormResidualAndRowQuantizationAreOneStep) {
  EXPECT_EQ(fused(after_norm(R"(
    size = abs(n)
    s = f32[4] reduce(size, zero), dimensions={1}, to_apply=max_f32
    ss = f32[4,64] broadcast(s), dimensions={0}
    unit = divide(n, ss)
    q = f8e4m3fn[4,64] convert(unit)
    y = tuple(q, s, h))")),
            R"(
map m=4 n=64
  t0 = x[m,n] + r[m,n]
  t1 = t0 * rsqrt(sum_n(t0 * t0))
  t2 = max_n(abs(t1))
  out1[m] = t2
  out0[m,n] = e4m3(t1 / t2)
  out2[m,n] = t0
)");
}

TEST(Map, NormAndBlockQuantizationAreOneStep) {
  EXPECT_EQ(fused(after_norm(R"(
    blocks = f32[4,2,32] reshape(n)
    size = abs(blocks)
    s = f32[4,2] reduce(size, zero), dimensions={2}, to_apply=max_f32
    ss = f32[4,2,32] broadcast(s), dimensions={0,1}
    unit = divide(blocks, ss)
    q = f8e4m3fn[4,2,32] convert(unit)
    y = tuple(q, s))")),
            R"(
map m=4 n=64
  t0 = x[m,n] + r[m,n]
  t1 = t0 * rsqrt(sum_n(t0 * t0))
  t2 = max_n32(abs(t1))
  out1[m,n/32] = t2
  out0[m,n] = e4m3(t1 / t2)
)");
}

TEST(Map, WholeAmaxBesideAStore) {
  EXPECT_EQ(fused(R"(
    x = f32[4,64] parameter(0)
    q = f8e5m2[4,64] convert(x)
    size = abs(x)
    lowest = f32[] constant(-inf)
    amax = f32[] reduce(size, lowest), dimensions={0,1}, to_apply=max_f32
    y = tuple(q, amax))"),
            R"(
map m=4 n=64
  out1 = max_mn(abs(x[m,n]))
  out0[m,n] = e5m2(x[m,n])
)");
}

TEST(Map, AnyDimensionsAreReduced) {
  EXPECT_EQ(fused(R"(
    x = s32[3,4,5] parameter(0)
    start = s32[] parameter(1)
    y = s32[4] reduce(x, start), dimensions={2,0}, to_apply=add_s32)"),
            R"(
map m=4 n=15
  out0[m] = sum_n(x[n/5,m,n%5]) + start
)");
}

TEST(Map, SiblingReductionsShareAStep) {
  EXPECT_EQ(steps(R"(
    x = f32[4,64] parameter(0)
    zero = f32[] constant(0)
    square = multiply(x, x)
    a = f32[4] reduce(x, zero), dimensions={1}, to_apply=add_f32
    b = f32[4] reduce(square, zero), dimensions={1}, to_apply=add_f32
    y = subtract(b, a))"),
            "map");
}

TEST(Map, LongSumIsSplit) {
  EXPECT_EQ(steps(R"(
    x = bf16[2,40001] parameter(0)
    one = bf16[] constant(1)
    y = bf16[2] reduce(x, one), dimensions={1}, to_apply=add_bf16)"),
            "map map");
}

TEST(Map, LongAmaxIsNot) {
  EXPECT_EQ(steps(R"(
    x = f32[2,40001] parameter(0)
    lowest = f32[] constant(-inf)
    y = f32[] reduce(x, lowest), dimensions={0,1}, to_apply=max_f32)"),
            "map");
}

TEST(Map, TransposeStoresAlongColumns) {
  EXPECT_EQ(fused(R"(
    x = f32[40,48] parameter(0)
    y = transpose(x), dimensions={1,0})"),
            R"(
map m=48 n=40
  out0[m,n] = x[n,m]
)");
}

TEST(Map, ParametersConstantsAndDuplicatesAreCopied) {
  EXPECT_EQ(fused(R"(
    x = f32[3] parameter(0)
    c = f32[3] constant({1, 2, 4})
    y = tuple(x, x, c))"),
            R"(
map m=1 n=3
  out2[n] = c[n]
  out0[n] = x[n]
  out1[n] = x[n]
)");
}

TEST(Map, ResultIsReadBack) {
  EXPECT_EQ(fused(R"(
    x = f32[8,8] parameter(0)
    t = tanh(x)
    d = dot(t, t), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    y = tuple(t, d))"),
            R"(
map m=1 n=64
  out0[n] = tanh(x[n])
matmul m=8 n=8 k=8, f32 into f32, fast
  lhs = f32 out0[m,k]
  rhs = f32 out0[n,k]
  out1[m,n] = acc
)");
}

TEST(Map, PaddingClampsAndSelects) {
  EXPECT_EQ(fused(R"(
    x = f32[40] parameter(0)
    one = f32[] constant(1)
    y = pad(x, one), padding=2_0)"),
            R"(
map m=1 n=42
  t0 = n + -2
  out0[n] = select(t0 >= 0, x[+clamp(0, t0, 39)], 1)
)");
}

TEST(Map, LongChainsAreCutIntoShortKernels) {
  const ir::Graph graph = chain(10000, "v{1} = sine(v{0})");
  const plan::Plan plan = plan_of(graph);
  EXPECT_EQ(plan.steps.size(), 50);
  EXPECT_TRUE(computes(plan, graph));
}

TEST(Map, LongChainsOfLiteralsCanBePrepared) {
  std::string text = "w = f32[8] parameter(0)\nv0 = f32[8] iota(), iota_dimension=0\n";
  for (int i = 0; i < 300; ++i) text += format("v{} = sine(v{})\n", i + 1, i);
  EXPECT_EQ(steps(text + "y = add(w, v300)", {.constants = {0}}), "prepare prepare map");
}

TEST(Map, StencilsGrowLinearly) {
  const ir::Graph graph = chain(200, R"(
    p{0} = pad(v{0}, zero), padding=1_-1x0_0
    t{0} = transpose(v{0}), dimensions={{1,0}}
    v{1} = maximum(p{0}, t{0}))");
  const plan::Plan plan = plan_of(graph);
  EXPECT_LT(count_values(plan), 200 * 100);
  EXPECT_LT(plan.steps.size(), 100);
  EXPECT_TRUE(computes(plan, graph));
}

}  // namespace
}  // namespace fusemm::test
