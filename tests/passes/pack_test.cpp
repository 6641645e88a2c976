#include "support/text.h"
#include "tests/support/fusion.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

TEST(Pack, ConstantOperandIsKMajorAndPadded) {
  EXPECT_EQ(fused(R"(
    x = bf16[8,20] parameter(0)
    w = bf16[20,24] parameter(1)
    d = f32[8,24] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0})",
                  {.constants = {1}}),
            R"(
prepare map m=24 n=20
  w[m*24,n] = w[n,m]
matmul m=8 n=24 k=20, bf16 into f32, fast
  lhs = bf16 x[m,k]
  rhs = bf16 w[n*24,k]
  out0[m,n] = acc
)");
}

TEST(Pack, WeightUsedTwiceIsPackedOnce) {
  EXPECT_EQ(steps(R"(
    x = bf16[8,32] parameter(0)
    w = bf16[32,32] parameter(1)
    d = bf16[8,32] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    e = dot(d, w), lhs_contracting_dims={1}, rhs_contracting_dims={0})",
                  {.constants = {1}}),
            "prepare matmul matmul");
}

TEST(Pack, QuantizingAConstantIsPrepared) {
  EXPECT_EQ(fused(R"(
    x = f8e4m3fn[8,32] parameter(0)
    w = f32[32,24] parameter(1)
    size = abs(w)
    lowest = f32[] constant(-inf)
    s = f32[24] reduce(size, lowest), dimensions={0}, to_apply=max_f32
    ss = f32[32,24] broadcast(s), dimensions={1}
    unit = divide(w, ss)
    q = f8e4m3fn[32,24] convert(unit)
    wide = f32[32,24] convert(q)
    back = multiply(wide, ss)
    d = f32[8,24] dot(x, back), lhs_contracting_dims={1}, rhs_contracting_dims={0})",
                  {.constants = {1}}),
            R"(
prepare map m=24 n=32
  t0 = max_n(abs(w[n,m]))
  s[m] = t0
  q[m,n] = e4m3(w[n,m] / t0)
matmul m=8 n=24 k=32, e4m3 into f32, fast
  lhs = e4m3 x[m,k]
  rhs = e4m3 q[n,k]
  out0[m,n] = acc * s[n]
)");
}

TEST(Pack, ConstantResultIsCopiedOnEachRun) {
  EXPECT_EQ(steps(R"(
    w = f32[8] parameter(0)
    y = exponential(w))",
                  {.constants = {0}}),
            "prepare map");
}

TEST(Pack, OnlyEightBitOperandsOnHopperAreTransposed) {
  const auto count = [](std::string_view type, int size, int k, const std::string& target) {
    const ir::Graph graph = graph_of(format(R"(
      x = {0}[{1},{2}] parameter(0)
      w = {0}[{2},{1}] parameter(1)
      d = f32[{1},{1}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}})",
                                            type, size, k));
    return plan_of(graph, {.target = target}).steps.size();
  };
  EXPECT_EQ(count("f8e4m3fn", 64, 32, "sm_90"), 2);
  EXPECT_EQ(count("f8e4m3fn", 64, 17, "sm_90"), 1);
  EXPECT_EQ(count("f8e4m3fn", 64, 32, "cpu"), 1);
  EXPECT_EQ(count("s8", 64, 32, "sm_90"), 1);
  EXPECT_EQ(count("s8", 1024, 1024, "sm_90"), 2);
  EXPECT_EQ(count("bf16", 1024, 1024, "sm_90"), 1);
}

TEST(Pack, ComputedOperandIsWrittenKMajor) {
  EXPECT_EQ(fused(R"(
    x = f8e4m3fn[8,32] parameter(0)
    w = f32[32,24] parameter(1)
    q = f8e4m3fn[32,24] convert(w)
    d = f32[8,24] dot(x, q), lhs_contracting_dims={1}, rhs_contracting_dims={0})"),
            R"(
map m=24 n=32
  q[m,n] = e4m3(w[n,m])
matmul m=8 n=24 k=32, e4m3 into f32, fast
  lhs = e4m3 x[m,k]
  rhs = e4m3 q[n,k]
  out0[m,n] = acc
)");
}

TEST(Pack, PreparingDoesNotDependOnTheTokenCount) {
  const auto prepared = [](int m) {
    const plan::Plan plan = plan_of(graph_of(format(R"(
      x = f32[{0},32] parameter(0)
      w = f8e4m3fn[32,24] parameter(1)
      s = f32[24] parameter(2)
      b = bf16[24] parameter(3)
      q = f8e4m3fn[{0},32] convert(x)
      d = f32[{0},24] dot(q, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
      ss = f32[{0},24] broadcast(s), dimensions={{1}}
      es = exponential(ss)
      bs = bf16[{0},24] broadcast(b), dimensions={{1}}
      wide = f32[{0},24] convert(bs)
      scaled = multiply(d, es)
      y = add(scaled, wide))",
                                                    m)),
                                    {.constants = {1, 2, 3}});
    std::vector<std::pair<plan::Map, int64_t>> steps;
    for (const plan::Step& step : plan.prepare) {
      const auto& map = std::get<plan::Map>(step.work);
      steps.emplace_back(map, plan.buffers[map.body.stores[0].access.buffer].bytes);
    }
    return steps;
  };
  EXPECT_EQ(prepared(1).size(), 3);
  for (const int m : {2, 24, 32, 1000}) EXPECT_TRUE(prepared(m) == prepared(1)) << m;
}

TEST(Pack, RefusesAConstantThatIsNoParameter) {
  EXPECT_THAT(error_of([] { plan_of(graph_of("x = f32[8] parameter(0)"), {.constants = {1}}); }),
              testing::HasSubstr("no parameter 1"));
}

}  // namespace
}  // namespace fusemm::test
