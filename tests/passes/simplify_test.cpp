#include "support/text.h"
#include "tests/support/fusion.h"

namespace fusemm::test {
namespace {

// The instructions that are left, as "name:operation".
std::string simplified(std::string_view instructions) {
  const ir::Graph graph = passes::simplify(graph_of(instructions));
  std::vector<std::string> left;
  for (ir::NodeId id = 0; id < graph.size(); ++id)
    left.push_back(format("{}:{}", graph[id].name, name_of(graph[id].op)));
  return join(left, " ");
}

TEST(Simplify, DeadAndRepeatedCodeGoes) {
  EXPECT_EQ(simplified(R"(
    x = f32[8] parameter(0)
    unused = f32[] parameter(1)
    dead = tanh(x)
    a = exponential(x)
    b = exponential(x)
    y = add(a, b))"),
            "x:parameter unused:parameter a:exponential y:add");
}

TEST(Simplify, ClipBecomesClamp) {
  EXPECT_EQ(simplified(R"(
    x = f32[8] parameter(0)
    whole = s32[] constant(448)
    high = f32[] convert(whole)
    highs = f32[8] broadcast(high), dimensions={}
    lows = negate(highs)
    above = maximum(lows, x)
    y = minimum(highs, above))"),
            "x:parameter high:constant highs:broadcast lows:constant lows:broadcast y:clamp");
}

TEST(Simplify, CrossedBoundsAreNoClamp) {
  EXPECT_EQ(simplified(R"(
    x = f32[8] parameter(0)
    low = f32[] constant(2)
    lows = f32[8] broadcast(low), dimensions={}
    high = f32[] constant(1)
    highs = f32[8] broadcast(high), dimensions={}
    below = minimum(x, highs)
    y = maximum(below, lows))"),
            "x:parameter low:constant lows:broadcast high:constant highs:broadcast below:minimum y:maximum");
}

TEST(Simplify, ChainsOfBroadcastsCollapse) {
  EXPECT_EQ(simplified(R"(
    x = f32[8] parameter(0)
    a = f32[1,8] reshape(x)
    b = f32[1,8] broadcast(a), dimensions={0,1}
    c = f32[8] reshape(b)
    d = f32[4,8] broadcast(c), dimensions={1}
    y = exponential(d))"),
            "x:parameter y:exponential d:broadcast");
}

TEST(Simplify, ExactIdentitiesApply) {
  EXPECT_EQ(simplified(R"(
    x = f32[8] parameter(0)
    one = f32[] constant(1)
    ones = f32[8] broadcast(one), dimensions={}
    zero = f32[] constant(0)
    zeros = f32[8] broadcast(zero), dimensions={}
    a = multiply(ones, x)
    b = subtract(a, zeros)
    relu = maximum(b, zeros)
    y = abs(relu))"),
            "x:parameter zero:constant zeros:broadcast relu:maximum");
}

// -0 + 0 is 0, and infinity * 0 is NaN.
TEST(Simplify, InexactOnesDoNot) {
  EXPECT_EQ(simplified(R"(
    x = f32[8] parameter(0)
    zero = f32[] constant(0)
    zeros = f32[8] broadcast(zero), dimensions={}
    a = add(x, zeros)
    b = multiply(a, zeros)
    c = bf16[8] convert(b)
    y = f32[8] convert(c))"),
            "x:parameter zero:constant zeros:broadcast a:add b:multiply c:convert y:convert");
}

TEST(Simplify, SaturationIsNotTurnedIntoWrapping) {
  EXPECT_EQ(simplified(R"(
    x = s8[8] parameter(0)
    a = f32[8] convert(x)
    y = u8[8] convert(a))"),
            "x:parameter a:convert y:convert");
}

}  // namespace
}  // namespace fusemm::test
