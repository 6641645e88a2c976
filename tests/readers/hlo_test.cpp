#include <gmock/gmock.h>

#include <cmath>

#include "fusemm/ops.h"
#include "support/text.h"
#include "tests/readers/text.h"

namespace fusemm::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

std::string entry(const std::string& body) { return "ENTRY e {\n" + body + "\n}"; }

const std::string kDump = R"(HloModule m, is_scheduled=true, input_output_alias={ {0}: (0, {}, may-alias) }

FileNames
1 "a \"b\".py"

FileLocations
1 {file_name_id=1 line=3}

%sum (a: bf16[], b: bf16[]) -> bf16[] {  // größer
  %a = bf16[] parameter(0)
  %b = bf16[] parameter(1)
  wide_a = f32[] convert(%a)
  wide_b = f32[] convert(%b)
  add = add(wide_b, wide_a)
  ROOT _ = bf16[] convert(add)
}

fusion {
  pair = (bf16[2,3], bf16[]) parameter(0)
  x = get-tuple-element(pair), index=0
  zero = get-tuple-element(pair), index=1
  reduce = reduce(x, zero), dimensions={1}, to_apply=%sum
  ROOT tuple = tuple(reduce, x)
  unused = negate(x)
}

ENTRY %main () -> ((bf16[2], bf16[2,3]), bf16[1,6]) {
  x = bf16[2,/*index=1*/3]{1,0:T(8,128)S(1)} constant({ /*i0=0*/ {1., 2, 3.e+00}, {4, 5, 6} })
  zero = bf16[] constant(0), metadata={op_name="jit(f)/{" source_line=3}, sharding={devices=[2,1]<=[2]}
  pair = opt-barrier(zero)
  both = tuple(bf16[2,3]{1,0} %x, pair)
  fusion = fusion(both), kind=kLoop, calls=fusion, backend_config={"a": {kind: "//"}}
  bounded = clamp(zero, x, x)
  x1 = pad(bounded, zero), padding=-1_0x1_0_1
  x2 = copy(x1)
  ROOT r = tuple(fusion, x2)
})";

TEST(Hlo, ReadsADump) { EXPECT_EQ(results_of(kDump), (Results{{6, 15}, {1, 2, 3, 4, 5, 6}, {0, 4, 0, 5, 0, 6}})); }

TEST(Hlo, EditorsMakeNoDifference) {
  std::string edited = "\xef\xbb\xbf";
  for (const char c : kDump) edited += c == '\n' ? "\r\n" : c == ' ' ? "\t" : std::string(1, c);
  EXPECT_EQ(to_string(Graph::parse(edited)), to_string(Graph::parse(kDump + "\n")));
}

TEST(Hlo, EveryTruncationOfTheEntryIsReportedWithItsPlace) {
  for (std::size_t size = kDump.find("ENTRY") + 1; size < kDump.size(); ++size) {
    EXPECT_THAT(parse_error(kDump.substr(0, size)), testing::ContainsRegex("^p:[0-9]+:[0-9]+: ")) << size;
  }
}

TEST(Hlo, LayoutsBecomeStrides) {
  const std::string body = entry(R"(
    b = s4[4,2]{0,1:E(4)} parameter(1)
    a = (f32[2,3,4]{1,0,2}, (f32[])) parameter(0)
    ROOT t = s4[2,4]{0,1} transpose(b), dimensions={1,0})");
  const Graph own = Graph::parse(body);
  EXPECT_THAT(own.parameter_layouts(), ElementsAre(Layout{{3, 1, 6}}, Layout{}, Layout{{1, 4}}));
  EXPECT_THAT(own.result_layouts(), ElementsAre(Layout{{1, 2}}));
  const Graph overruled = Graph::parse(
      "HloModule m, entry_computation_layout={((f32[2,3,4], (f32[])), s4[4,2]{1,0})->s4[2,4]{1,0}}\n" + body);
  EXPECT_THAT(overruled.parameter_layouts(), ElementsAre(Layout{{12, 4, 1}}, Layout{}, Layout{{2, 1}}));
  EXPECT_THAT(overruled.result_layouts(), ElementsAre(Layout{{4, 1}}));
}

TEST(Hlo, BitcastReadsMemory) {
  const Results results = results_of(entry(R"(
    x = u8[2,3]{0,1} constant({{0, 1, 2}, {3, 4, 33}})
    flat = u8[6] bitcast(x)
    back = u8[3,1,2]{0,2,1} bitcast(flat)
    nibbles = u4[12] bitcast(flat)
    bytes = u8[6] bitcast(nibbles)
    ROOT t = tuple(flat, back, nibbles, bytes))"));
  EXPECT_EQ(
      results,
      (Results{{0, 3, 1, 4, 2, 33}, {0, 4, 3, 2, 1, 33}, {0, 0, 3, 0, 1, 0, 4, 0, 2, 0, 1, 2}, {0, 3, 1, 4, 2, 33}}));
}

TEST(Hlo, HyperbolicFunctionsOverflowOnlyWhereTheirValuesDo) {
  for (const double x : {-89.25, -1.0, 1e-20, 0.875, 20.0, 89.0}) {
    const Results y = results_of(entry(format("x = f32[] constant({}) s = sinh(x) c = cosh(x) y = tuple(s, c)", x)));
    EXPECT_NEAR(y[0][0] / std::sinh(x), 1, 4e-7) << x;
    EXPECT_NEAR(y[1][0] / std::cosh(x), 1, 4e-7) << x;
  }
  EXPECT_EQ(results_of(entry("x = f32[] constant(-89.5) y = sinh(x)"))[0][0], -INFINITY);
}

TEST(Hlo, ExpandsWhatTheGraphLacks) {
  const std::vector<std::pair<std::string, double>> wanted = {{"asin", std::asin(0.5)},   {"acos", std::acos(0.5)},
                                                              {"sinh", std::sinh(0.5)},   {"cosh", std::cosh(0.5)},
                                                              {"asinh", std::asinh(0.5)}, {"atanh", std::atanh(0.5)}};
  for (const auto& [opcode, value] : wanted) {
    EXPECT_NEAR(results_of(entry(format("x = f64[] constant(0.5) y = {}(x)", opcode)))[0][0], value, 1e-14) << opcode;
  }
  const Results results =
      results_of("max { a = f32[] parameter(0) b = f32[] parameter(1) c = maximum(a, b) }" + entry(R"(
    i = s8[3] constant({0, 5, -1})
    ones = popcnt(i)
    zeros = count-leading-zeros(i)
    x = f32[5] constant({1.125, 1.375, -15, 0.2, -0})
    coarse = reduce-precision(x), exponent_bits=3, mantissa_bits=2
    size = abs(x)
    below = compare(x, size), direction=LT, type=TOTALORDER
    low = f32[] constant(-inf)
    pooled = reduce-window(x, low), window={size=2 stride=2 pad=0_1}, to_apply=max
    t = tuple(ones, zeros, coarse, below, pooled))"));
  EXPECT_EQ(results, (Results{{0, 2, 8}, {8, 5, 0}, {1, 1.5, -HUGE_VAL, 0, 0}, {0, 0, 1, 0, 1}, {1.375, 0.2F, 0}}));
}

TEST(Hlo, Precision) {
  const auto precision = [](const std::string& attribute) {
    return precision_of_result(entry("x = f32[2] parameter(0) d = dot(x, x)" + attribute));
  };
  EXPECT_EQ(precision(""), Precision::Fast);
  EXPECT_EQ(precision(", operand_precision={default,default}"), Precision::Fast);
  EXPECT_EQ(precision(", operand_precision={default,high}"), Precision::Precise);
  EXPECT_EQ(precision(", operand_precision={HIGHEST,HIGHEST}"), Precision::Highest);
  EXPECT_EQ(precision(", algorithm=dot_any_f8_any_f8_f32_fast_accum"), Precision::Fast);
  EXPECT_EQ(precision(", algorithm=dot_any_f8_any_f8_f32"), Precision::Precise);
  EXPECT_EQ(precision(", algorithm=dot_bf16_bf16_f32_x6"), Precision::Highest);
}

TEST(Hlo, ErrorsGiveThePlaceAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> refused = {
      {"/*é*/ y = frobnicate(x)", "p:3:11: unknown or unsupported operation 'frobnicate'"},
      {"y = c64[2] convert(x)", "p:3:5: unknown or unsupported element type 'c64'"},
      {"y = f32[<=2] abs(x)", "p:3:9: dynamic sizes"},
      {"y = f32[2]{1} abs(x)", "p:3:5: the layout of f32[2] must name"},
      {"y = abs(z)", "p:3:9: 'z' is not defined"},
      {"x = abs(x)", "p:3:1: 'x' is defined twice"},
      {"y = abs(x x)", "p:3:11: expected ',' or ')', found 'x'"},
      {"y = f32[3] abs(x)", "p:3:1: in 'y': the value is f32[2], but is declared as f32[3]"},
      {"y = abs(f16[2] x)", "p:3:1: in 'y': operand 0 is f32[2], but is declared as f16[2]"},
      {"y = transpose(x)", "p:3:1: in 'y': transpose needs the attribute 'dimensions'"},
      {"y = f32[9999] constant({...})", "p:3:24: this constant was elided"},
      {"y = f32[9999999999] constant({1})", "p:3:30: the text ends before the 9999999999 elements"},
      {"y = f32[2] constant({1, 2, 3})", "p:3:21: dimension 0 of f32[2] has 2 entries"},
      {"y = s4[] constant(8)", "p:3:19: '8' is not a value of type s4"},
      {"y = f32[2] parameter(2)", "p:3:1: there is a parameter 2 but no parameter 1"},
      {"y = f32[2] parameter(0)", "p:3:1: in 'y': parameter 0 is declared twice"},
      {"y = call(x), to_apply=e", "p:3:1: in 'y': this call is recursive"},
      {"y = call(x), to_apply=f", "p:3:1: in 'y': there is no computation 'f'"},
      {"y = get-tuple-element(x), index=0", "p:3:1: in 'y': expected a tuple"},
      {"y = custom-call(x), custom_call_target=\"__cublas$gemm\"", "p:3:1: in 'y': the custom call '__cublas$gemm'"},
      {"z = f32[] constant(0) y = reduce(x, z), dimensions={0}, to_apply={a = f32[] parameter(0) "
       "b = f32[] parameter(1) c = add(a, a)}",
       "p:3:23: in 'y': a reduction must combine"},
      {"\x01", "p:3:1: expected an instruction or '}', found '\\x01'"},
  };
  for (const auto& [line, message] : refused) {
    EXPECT_THAT(parse_error(entry("x = f32[2] parameter(0)\n" + line)), StartsWith(message));
  }
  EXPECT_THAT(parse_error(" // nothing\n"), HasSubstr("the text is empty"));
}

// f0 negates; each later function calls the one before it `calls` times.
std::string tower(int height, int calls) {
  std::string text = "f0 { v0 = f32[] parameter(0) v1 = negate(v0) }\n";
  for (int level = 1; level <= height; ++level) {
    text += format("f{} {{ v0 = f32[] parameter(0)", level);
    for (int i = 0; i < calls; ++i) text += format(" v{} = call(v{}), to_apply=f{}", i + 1, i, level - 1);
    text += " }\n";
  }
  return text;
}

TEST(Hlo, LimitsAreGenerousAndFirm) {
  EXPECT_EQ(ir_of(Graph::parse(tower(256, 1))).size(), 2);
  EXPECT_EQ(ir_of(Graph::parse(tower(1, 50000))).size(), 50001);
  EXPECT_THAT(parse_error(tower(257, 1)), HasSubstr("nested more than 256 deep"));
  EXPECT_THAT(parse_error(tower(100, 2)), HasSubstr("with its calls inlined"));
  EXPECT_THAT(parse_error(entry("x = " + std::string(100000, '('))), HasSubstr("nested more than 256 deep"));
  std::string doubling = "t0 = tuple()";
  for (int i = 0; i < 100; ++i) doubling += format(" t{0} = tuple(t{1}, t{1})", i + 1, i);
  EXPECT_THAT(parse_error(entry(doubling)), HasSubstr("more than 100000 elements"));
}

TEST(Hlo, PrintedGraphsReadBack) {
  using enum DType;
  Graph graph;
  const Value x = graph.parameter({E4M3, {4, 128}}, {{129, 1}, 1}).named("ROOT");
  const Value start = graph.parameter({S32, {}}).named("a b\n}");
  const Value y = dense(x, x, {.activation = Activation::Gelu, .result_type = F32, .precision = Precision::Highest});
  const Value part = dynamic_slice(softmax(y).named("ROOT"), {start, start}, {2, 2});
  graph.output(pad(reverse(dynamic_update_slice(y, part, {start, start}), {0}), -HUGE_VAL, {-1, 0}, {0, 1}, {1, 0}),
               {{1, 8}});
  graph.output(slice(bitcast(x, U4), {0, 0, 0}, {4, 128, 1}, {2, 1, 1}) < graph.iota({U4, {2, 1, 1}}, 0));
  graph.output(graph.constant(Tensor({F32, {2, 0}})));
  for (const ir::TypeInfo& type : ir::kTypes) graph.output(graph.constant(Tensor::random({type.dtype, {3, 5}}, 1)));

  const Graph again = Graph::parse(to_string(graph));
  ASSERT_EQ(ir_of(again).size(), ir_of(graph).size());
  for (ir::NodeId id = 0; id < ir_of(graph).size(); ++id) {
    const ir::Node& got = ir_of(again)[id];
    const ir::Node& want = ir_of(graph)[id];
    EXPECT_TRUE(got.op == want.op && got.type == want.type && got.operands == want.operands &&
                got.attributes == want.attributes)
        << want.name;
  }
  EXPECT_EQ(again.result_layouts(), graph.result_layouts());
  EXPECT_EQ(to_string(again), to_string(graph));
}

}  // namespace
}  // namespace fusemm::test
