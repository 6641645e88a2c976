#include <gmock/gmock.h>

#include <cmath>

#include "tests/readers/text.h"

namespace fusemm::test {
namespace {

using testing::ElementsAre;
using testing::StartsWith;

const std::string kModule = R"mlir(#loc1 = loc("x")
module @m attributes {mhlo.num_partitions = 1 : i32} {
  sdy.mesh @mesh = <["x"=1]> loc(#loc)
  func.func public @main() -> (tensor<2xf32> {jax.result_info = "result[0]"}, tensor<2xi32>, tensor<2xf32>,
                               tensor<2x2xf32>, tensor<2x2xf32>, tensor<1x2xi1>) {
    %cst = stablehlo.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.000000e+00]]> : tensor<2x3xf32> loc(#loc1)
    %low = stablehlo.constant dense<0xFF800000> : tensor<f32> loc(callsite(#loc1 at #loc2))
    %c = "stablehlo.constant"() <{value = dense<1> : tensor<i32>}> : () -> tensor<i32>
    %0 = stablehlo.iota dim = 1 : tensor<2x3xi32>
    %1:2 = stablehlo.reduce(%cst init: %low), (%0 init: %c) across dimensions = [1]
        : (tensor<2x3xf32>, tensor<2x3xi32>, tensor<f32>, tensor<i32>) -> (tensor<2xf32>, tensor<2xi32>)
     reducer(%a: tensor<f32> loc("a"), %b: tensor<f32>) (%i: tensor<i32>, %j: tensor<i32>) {
      %0 = stablehlo.maximum %a, %b : tensor<f32>
      %1 = stablehlo.add %j, %i : tensor<i32>
      stablehlo.return %0, %1 : tensor<f32>, tensor<i32>
    }
    %2 = "stablehlo.reduce"(%cst, %low) ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %0 = stablehlo.maximum %a, %b : tensor<f32>
      "stablehlo.return"(%0) : (tensor<f32>) -> ()
    }) {dimensions = array<i64: 1>} : (tensor<2x3xf32>, tensor<f32>) -> tensor<2xf32>
    %3 = "stablehlo.dot_general"(%cst, %cst) {dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1],
        rhs_contracting_dimensions = [1]>} : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x2xf32>
    %4 = stablehlo.composite "my.square" %3 {composite_attributes = {dim = "x"}, decomposition = @"<lambda>"}
        : (tensor<2x2xf32>) -> tensor<2x2xf32>
    %5, %6 = stablehlo.optimization_barrier %3, %4 : tensor<2x2xf32>, tensor<2x2xf32>
    %7 = stablehlo.slice %0 [0:1, 0:3:2] : (tensor<2x3xi32>) -> tensor<1x2xi32>
    %8 = stablehlo.constant dense<1> : tensor<1x2xi32>
    %9 = stablehlo.compare  GT, %7, %8,  SIGNED : (tensor<1x2xi32>, tensor<1x2xi32>) -> tensor<1x2xi1>
    return %1#0, %1#1, %2, %5, %6, %9
        : tensor<2xf32>, tensor<2xi32>, tensor<2xf32>, tensor<2x2xf32>, tensor<2x2xf32>, tensor<1x2xi1>
  } loc(#loc)
  func.func private @"<lambda>"(%arg0: tensor<2x2xf32> loc(unknown)) -> tensor<2x2xf32> {
    %0 = chlo.square %arg0 : tensor<2x2xf32> -> tensor<2x2xf32>
    func.return %0 : tensor<2x2xf32>
  }
})mlir";

std::string returning(const std::string& operation, const std::string& type) {
  return "func.func @f(%x: tensor<f32>) -> " + type + " {\n%0 = " + operation + " " + type + "\nreturn %0 : " + type +
         "}";
}

TEST(StableHlo, ReadsPrettyAndGenericOperations) {
  EXPECT_EQ(results_of(kModule + " loc(#loc)\n#loc2 = loc(\"f.py\":3:4 to :9)"),
            (Results{{3, 6}, {4, 4}, {3, 6}, {14, 32, 32, 77}, {196, 1024, 1024, 5929}, {0, 1}}));
}

TEST(StableHlo, EveryTruncationIsReportedWithItsPlace) {
  for (std::size_t size = 0; size < kModule.size(); ++size) {
    EXPECT_THAT(parse_error(kModule.substr(0, size)), testing::ContainsRegex("^p:[0-9]+:[0-9]+: ")) << size;
  }
}

TEST(StableHlo, Literals) {
  const auto literal = [](const std::string& text, const std::string& type) {
    const Graph graph = Graph::parse(returning("stablehlo.constant dense<" + text + "> :", "tensor<" + type + ">"));
    return values_of(evaluate(graph, random_inputs(graph))[0]);
  };
  EXPECT_THAT(literal("[0xFF80, -1.5]", "2xbf16"), ElementsAre(-HUGE_VAL, -1.5));
  EXPECT_THAT(literal("\"0x803F00C0\"", "2xbf16"), ElementsAre(1, -2));
  EXPECT_THAT(literal("\"0x803F\"", "2xbf16"), ElementsAre(1, 1));
  EXPECT_THAT(literal("\"0x0F07\"", "2xi4"), ElementsAre(-1, 7));
  EXPECT_THAT(literal("\"0x05\"", "3xi1"), ElementsAre(1, 0, 1));
  EXPECT_THAT(literal("true", "2xi1"), ElementsAre(1, 1));
  EXPECT_THAT(literal("", "2x0xf32"), ElementsAre());
  // One value is never repeated in memory.
  EXPECT_EQ(ir_of(Graph::parse(returning("stablehlo.constant dense<1.0> :", "tensor<1000000x1000000xf32>"))).size(), 3);
}

TEST(StableHlo, PrecisionAndLayout) {
  const auto precision = [](const std::string& attribute) {
    return precision_of_result(returning(
        "stablehlo.dot_general %x, %x, contracting_dims = [] x [], " + attribute + " : (tensor<f32>, tensor<f32>) ->",
        "tensor<f32>"));
  };
  EXPECT_EQ(precision("precision = [DEFAULT, DEFAULT]"), Precision::Fast);
  EXPECT_EQ(precision("precision = [HIGH, HIGH]"), Precision::Precise);
  EXPECT_EQ(precision("precision = [HIGHEST, HIGHEST]"), Precision::Highest);
  EXPECT_EQ(precision("algorithm = <lhs_precision_type = f8E4M3FN, allow_imprecise_accumulation = false>"),
            Precision::Precise);
  EXPECT_EQ(precision("algorithm = <lhs_precision_type = f8E4M3FN, allow_imprecise_accumulation = true>"),
            Precision::Fast);
  EXPECT_EQ(precision("algorithm = <lhs_precision_type = tf32, num_primitive_operations = 3>"), Precision::Highest);
  const Graph graph = Graph::parse(R"(func.func @main(%x: tensor<2x3xf32> {mhlo.layout_mode = "{0,1}"}) { return })");
  EXPECT_THAT(graph.parameter_layouts(), ElementsAre(Layout{{1, 2}}));
}

TEST(StableHlo, ErrorsGiveThePlaceAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> refused = {
      {"stablehlo.sort %x :", "p:2:6: unknown or unsupported operation 'stablehlo.sort'"},
      {"stablehlo.abs %y :", "p:2:20: '%y' is not defined"},
      {"stablehlo.abs %x : (tensor<ui64>) ->", "p:2:33: unknown or unsupported element type 'ui64'"},
      {"stablehlo.abs %x : (tensor<?xf32>) ->", "p:2:33: dynamic sizes"},
      {"stablehlo.not %x :", "p:2:1: in 'not.0': not(f32[]): takes only integers or pred"},
      {"stablehlo.constant dense_resource<__elided__> :", "p:2:25: this constant was elided"},
      {"stablehlo.constant dense<\"0x00\"> :", "p:2:31: f32[] takes 4 bytes, but this has 1"},
      {"stablehlo.custom_call @lapack(%x) : (tensor<f32>) ->", "p:2:1: in 'custom_call.0': the custom call 'lapack'"},
      {"call @f(%x) : (tensor<f32>) ->", "p:2:1: in 'call.0': this call is recursive"},
  };
  for (const auto& [operation, message] : refused) {
    EXPECT_THAT(parse_error(returning(operation, "tensor<f32>")), StartsWith(message));
  }
}

TEST(StableHlo, AgreesWithTheHloOfTheSameProgram) {
  for (const std::string name :
       {"programs/decode_fp8_cache", "programs/dense_gelu_exact", "programs/fp8_block_partial_transposed_scales",
        "programs/fp8_relu_amax", "programs/int4_packed_in_bytes", "programs/s8_requantize", "readers/pairs/gather",
        "readers/pairs/int4_activation_order"}) {
    SCOPED_TRACE(name);
    const Graph stable = Graph::read("tests/" + name + ".mlir");
    const Graph hlo = Graph::read("tests/" + name + ".hlo");
    ASSERT_EQ(stable.parameter_types(), hlo.parameter_types());
    ASSERT_EQ(stable.result_types(), hlo.result_types());
    const std::vector<Tensor> inputs = random_inputs(hlo);
    const std::vector<Tensor> got = evaluate(stable, inputs);
    const std::vector<Tensor> want = evaluate(hlo, inputs);
    // Not equal bits: in HLO, erfc is a polynomial.
    for (std::size_t i = 0; i < got.size(); ++i) EXPECT_TRUE(compare(got[i], want[i]).within(1e-6));
  }
}

}  // namespace
}  // namespace fusemm::test
