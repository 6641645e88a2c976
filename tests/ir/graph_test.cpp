#include "ir/graph.h"

#include <gmock/gmock.h>

#include "ir/layout.h"
#include "ir/public.h"
#include "tests/support/tensors.h"

namespace fusemm::ir {
namespace {

using test::error_of;
using testing::ElementsAre;
using testing::HasSubstr;

Node parameter(int index, TensorType type = {DType::F32, {2, 3}}, Layout layout = {}) {
  return {.op = Op::Parameter, .type = std::move(type), .attributes = ParameterAttributes{index, std::move(layout)}};
}

TEST(IrGraph, NamesOfOperationsReadBack) {
  for (int i = 0; i <= static_cast<int>(Op::Reduce); ++i) {
    const auto op = static_cast<Op>(i);
    EXPECT_EQ(is_comparison(op) ? comparison_named(direction_of(op)) : op_named(name_of(op)), op);
  }
}

TEST(IrGraph, ParametersComeInAnyOrderWithoutGapsOrRepeats) {
  Graph graph;
  graph.add(parameter(2));
  graph.add(parameter(0));
  EXPECT_EQ(error_of([&] { graph_from(graph); }), "there is a parameter 2 but no parameter 1");
  EXPECT_EQ(error_of([&] { graph.add(parameter(2)); }), "parameter 2 is declared twice");
  graph.add(parameter(1));
  EXPECT_THAT(ir_of(graph_from(graph)).parameters(), ElementsAre(1, 2, 0));
  EXPECT_THAT(graph[0].get<ParameterAttributes>().layout.strides, ElementsAre(3, 1));
}

TEST(IrGraph, RefusesNodesThatDoNotFit) {
  Graph graph;
  const NodeId matrix = graph.add(parameter(0));
  const NodeId integers = graph.add(parameter(1, {DType::S32, {2, 3}}));
  const NodeId scalar = graph.add(parameter(2, {DType::F32, {}}));
  const std::vector<std::pair<Node, std::string>> refused = {
      {{Op::Add, {}, {matrix}}, "takes 2 operands, not 1"},
      {{Op::Add, {}, {matrix, 9}}, "operand 9 is not in the graph"},
      {{Op::Add, {}, {matrix, scalar}}, "add(f32[2,3], f32[]): the operands differ in shape"},
      {{Op::Add, {}, {matrix, integers}}, "differ in element type"},
      {{Op::Tanh, {}, {integers}}, "takes only floats"},
      {{Op::Xor, {}, {matrix, matrix}}, "takes only integers or pred"},
      {{Op::Select, {}, {matrix, matrix, matrix}}, "the condition must be pred"},
      {{Op::Bitcast, {DType::F16}, {matrix}}, "same width"},
      {{Op::Reshape, {DType::F32, {7}}, {matrix}}, "6 elements do not make [7]"},
      {{Op::Transpose, {}, {matrix}}, "wrong kind of attributes"},
      {{Op::Transpose, {}, {matrix}, DimensionAttributes{{1, 1}}}, "dimension 1 is named twice"},
      {{Op::Reverse, {}, {matrix}, DimensionAttributes{{2}}}, "dimension 2 is out of range"},
      {{Op::Broadcast, {DType::F32, {2, 4}}, {matrix}, DimensionAttributes{{0, 1}}}, "operand's sizes"},
      {{Op::Slice, {}, {matrix}, SliceAttributes{{0, 0}, {2, 4}, {1, 1}}}, "[0:4:1] does not fit dimension 1"},
      {{Op::Pad, {}, {matrix, scalar}, PadAttributes{{0, -4}, {0, 0}, {0, 0}}}, "does not fit dimension 1"},
      {{Op::Concatenate, {}, {matrix, scalar}, DimensionAttributes{{0}}}, "may differ only in dimension 0"},
      {{Op::DynamicSlice, {DType::F32, {1, 1}}, {matrix, scalar, scalar}}, "scalar integer"},
      {{Op::Dot, {}, {matrix, matrix}, DotAttributes{{}, {1}, {}, {0}}},
       "contracting dimensions have sizes [3] and [2]"},
      {{Op::Dot, {DType::S32}, {matrix, matrix}, DotAttributes{{}, {1}, {}, {1}}}, "cannot give s32"},
      {{Op::Reduce, {}, {matrix, matrix}, ReduceAttributes{{0}}}, "the initial value must be f32[]"},
      {{Op::Reduce, {}, {matrix, scalar}, ReduceAttributes{{0}, Op::Subtract}}, "cannot combine by subtract"},
      {{Op::Abs, {DType::F16, {2, 3}}, {matrix}}, "abs gives f32[2,3], not f16[2,3]"},
      {parameter(3, {DType::F32, {1LL << 40, 1LL << 40}}), "too large"},
      {parameter(3, {DType::F32, {0, 1LL << 40, 1LL << 40}}), "too large"},
      {parameter(3, {DType::F32, {-1}}), "negative size"},
      {parameter(3, {DType::F32, Shape(65, 1)}), "the limit is 64"},
      {parameter(3, {DType::F32, {2, 3}}, {{1}}), "needs 2 strides"},
      {parameter(3, {DType::F32, {3}}, {{1LL << 62}}), "reach past"},
      {parameter(3, {DType::F32, {3}}, {.alignment = 2}), "at least 4"},
  };
  for (const auto& bad : refused) EXPECT_THAT(error_of([&] { graph.add(bad.first); }), HasSubstr(bad.second));
  EXPECT_EQ(graph.size(), 3);
}

TEST(IrGraph, DotPutsBatchThenLeftThenRight) {
  Graph graph;
  const NodeId lhs = graph.add(parameter(0, {DType::S4, {5, 2, 7, 3}}));
  const NodeId rhs = graph.add(parameter(1, {DType::BF16, {7, 11, 2}}));
  const NodeId dot = add_inferred(graph, {Op::Dot, {DType::F32}, {lhs, rhs}, DotAttributes{{1}, {2}, {2}, {0}}});
  EXPECT_EQ(to_string(graph[dot].type), "f32[2,5,3,11]");
}

TEST(IrLayout, OnlyParametersMayOverlap) {
  Graph graph;
  const NodeId x = graph.add(parameter(0, {DType::F32, {2, 1, 3}}, {{0, 0, 1}}));
  graph.add_result(x, {{1, 0, 2}});
  graph.add_result(x, {{129, 5, 2}});
  EXPECT_THAT(error_of([&] { graph.add_result(x, {{2, 9, 1}}); }), HasSubstr("overlap itself"));
  EXPECT_THAT(error_of([&] { graph.add_result(x, {{0, 9, 1}}); }), HasSubstr("overlap itself"));
}

TEST(IrLayout, SpanEndsAtTheLastElement) {
  EXPECT_EQ(span_bytes({DType::BF16, {4, 8}}, {}), 64);
  EXPECT_EQ(span_bytes({DType::E4M3, {4, 128}}, {{129, 1}}), 3 * 129 + 128);
  EXPECT_EQ(span_bytes({DType::S4, {3, 3}}, {{3, 1}}), 5);
  EXPECT_EQ(span_bytes({DType::F32, {0, 3}}, {{100, 1}}), 0);
  EXPECT_TRUE(is_row_major({1, 4}, {99, 1}));
  EXPECT_FALSE(is_row_major({2, 4}, {1, 2}));
}

}  // namespace
}  // namespace fusemm::ir
