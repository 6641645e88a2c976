// The ways in which programs spell FP4, tables and bytes.

#include <functional>
#include <numbers>

#include "fusemm/quantized.h"
#include "ir/public.h"
#include "tests/support/fusion.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;
using testing::HasSubstr;

constexpr int64_t kN = 64, kK = 256, kGroups = kK / 32;
const std::vector<double> kE2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
const std::vector<double> kUneven{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

/// From a parameter to [kN, kK] codes, or to [kN, kGroups] scales.
using Spelling = std::function<Value(Graph&, const Value&)>;

Value look_up(Graph& graph, const std::vector<double>& table, const Value& places, DType dtype = F32) {
  return take(graph.constant(Tensor({dtype, {std::ssize(table)}}, table)), places, 0);
}

Value joined(const Value& low, const Value& high) {
  return reshape(concatenate({reshape(low, {kN, -1, 1}), reshape(high, {kN, -1, 1})}, -1), {kN, kK});
}

Value fields_of(Graph& graph, const Value& words, int bits) {
  const Value shifts = graph.iota({words.dtype(), {32 / bits}}, 0) * bits;
  return reshape(shift_right_logical(reshape(words, {kN, -1, 1}), shifts) & ((1 << bits) - 1), {kN, kK});
}

Value cast_to_e8m0(Graph&, const Value& bytes) { return bitcast(bytes, E8M0); }

struct Layer {
  TensorType stored;
  Spelling codes, scale = cast_to_e8m0;
  Precision precision = Precision::Precise;

  /// The weights as the matmul has them. Constant or not, it must be the only step of a run.
  plan::Operand fused(int steps = 1) const {
    Graph graph;
    const Value x = graph.parameter({BF16, {3, kK}}), stored_codes = graph.parameter(stored);
    const Value scales = convert(scale(graph, graph.parameter({U8, {kN, kGroups}})), F32);
    const Value weights = dequantize(convert(codes(graph, stored_codes), F32), scales, {.block = {1, 32}});
    graph.output(dense(x, convert(weights, BF16), {.precision = precision}));
    Setting setting{.inputs = {Tensor::random(x.type(), 0), uniform(stored, 1, 0, ir::largest(stored.dtype)),
                               uniform({U8, {kN, kGroups}}, 2, 120, 130)}};
    const plan::Plan in_place = plan_of(ir_of(graph), setting);
    EXPECT_TRUE(computes(in_place, ir_of(graph), setting));
    EXPECT_EQ(in_place.steps.size(), steps);
    if (steps == 1) {
      setting.constants = {1, 2};
      const plan::Plan packed = plan_of(ir_of(graph), setting);
      EXPECT_TRUE(computes(packed, ir_of(graph), setting));
      EXPECT_TRUE(unpacks(packed, ir_of(graph), setting));
    }
    return std::get<plan::Matmul>(in_place.steps.back().work).b;
  }
};

const TensorType kPairs{U8, {kN, kK / 2}};

Value cast_to_e2m1(Graph&, const Value& words) { return reshape(bitcast(words, E2M1), {kN, kK}); }

TEST(Formats, WhateverGivesTheValuesOfE2m1IsE2m1) {
  const std::vector<Layer> layers{
      {kPairs, cast_to_e2m1},
      {{U32, {kN, kK / 8}}, cast_to_e2m1},
      {{U4, {kN, kK}}, [](Graph& g, const Value& codes) { return look_up(g, kE2m1, codes); }},
      {{U4, {kN, kK}},
       [](Graph& g, const Value& codes) {
         return take(convert(g.constant(Tensor({F32, {16}}, kE2m1)), BF16), codes, 0);
       }},
      {{S32, {kN, kK / 8}}, [](Graph& g, const Value& words) { return look_up(g, kE2m1, fields_of(g, words, 4)); }},
      {kPairs,
       [](Graph& g, const Value& pairs) {
         return joined(look_up(g, kE2m1, pairs % 16, BF16), look_up(g, kE2m1, pairs / 16, BF16));
       }},
      {kPairs, [](Graph& g, const Value& pairs) {
         const Value codes = joined(pairs & 15, shift_right_logical(pairs, 4));
         return look_up(g, {kE2m1.begin(), kE2m1.begin() + 8}, codes & 7) * (1 - convert(codes / 8, F32) * 2);
       }}};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    SCOPED_TRACE(i);
    const plan::Operand weights = layers[i].fused();
    EXPECT_EQ(weights.data.dtype, E2M1);
    EXPECT_FALSE(weights.table);
    EXPECT_EQ(weights.scale.value().dtype, E8M0);
  }
}

TEST(Formats, AnotherTableStaysBesideItsPlaces) {
  const auto of_nibbles = [](Graph& g, const Value& pairs) {
    return look_up(g, kUneven, convert(joined(pairs & 15, shift_right_logical(pairs, 4)), S32), S8);
  };
  const plan::Operand nibbles = Layer{kPairs, of_nibbles}.fused();
  EXPECT_EQ(nibbles.data.dtype, U4);
  EXPECT_TRUE(nibbles.table);

  // Most of these bytes are past its end, and take its last value.
  const auto of_bytes = [](Graph& g, const Value& bytes) { return look_up(g, kUneven, bytes); };
  const plan::Operand bytes = Layer{{U8, {kN, kK}}, of_bytes}.fused();
  EXPECT_EQ(bytes.data.dtype, U8);
  EXPECT_TRUE(bytes.table);
}

TEST(Formats, ATableMayBeAParameterUnlessItsNumbersAreChanged) {
  const auto plan_for = [](const Layout& layout, const Spelling& decode, const std::vector<int>& constants) {
    Graph graph;
    const Value x = graph.parameter({BF16, {3, kK}}), codes = graph.parameter({U4, {kN, kK}});
    const Value weights = decode(graph, take(convert(graph.parameter({F32, {16}}, layout), BF16), codes, 0));
    graph.output(dense(x, weights));
    const Setting setting{.constants = constants};
    const plan::Plan plan = plan_of(ir_of(graph), setting);
    EXPECT_TRUE(computes(plan, ir_of(graph), setting));
    return std::pair(plan.steps.size(), std::get<plan::Matmul>(plan.steps.back().work).b.table.has_value());
  };
  const Spelling as_it_is = [](Graph&, const Value& numbers) { return numbers; };
  for (const std::vector<int>& constants : {std::vector<int>(), {1}, {1, 2}})
    EXPECT_EQ(plan_for({}, as_it_is, constants), std::pair(1UL, true));
  EXPECT_EQ(plan_for({{2}}, as_it_is, {}), std::pair(2UL, true));
  EXPECT_FALSE(plan_for({}, [](Graph&, const Value& numbers) { return maximum(numbers, 0); }, {}).second);
}

TEST(Formats, BytesAreReadOutOfWordsAndAsOtherTypes) {
  const TensorType words{S32, {kN, kK / 4}};
  const auto less_128 = [](Graph& g, const Value& all) { return fields_of(g, all, 8) - 128; };
  const plan::Operand gptq = Layer{words, less_128}.fused();
  EXPECT_EQ(gptq.data.dtype, U8);
  EXPECT_EQ(gptq.constant_zero, 128);
  for (const DType dtype : {S8, E4M3, E5M2}) {
    const auto cast = [&](Graph&, const Value& all) { return reshape(bitcast(all, dtype), {kN, kK}); };
    EXPECT_EQ((Layer{words, cast}.fused().data.dtype), dtype);
    EXPECT_EQ((Layer{{U8, {kN, kK}}, cast}.fused().data.dtype), dtype);
  }
}

TEST(Formats, BytesKeepTheirSignsAndTheirWrapping) {
  const auto unshifted = [](Graph&, const Value& bytes) { return shift_right_logical(bitcast(bytes, S8), 0); };
  EXPECT_EQ((Layer{{U8, {kN, kK}}, unshifted}.fused().data.dtype), S8);

  // GPTQ's zero points are one too small, and adding that back may leave a byte's range.
  for (const DType dtype : {S8, U8, S32}) {
    Graph graph;
    const Value x = graph.parameter({BF16, {3, kK}}), codes = graph.parameter({U8, {kN, kK}});
    const Value zero = convert((graph.parameter({S32, {kN, kGroups}}) & 255) + 1, dtype);
    graph.output(dense(x, dequantize(codes, graph.parameter({BF16, {kN, kGroups}}), zero)));
    const plan::Plan plan = plan_of(ir_of(graph));
    EXPECT_TRUE(computes(plan, ir_of(graph))) << name_of(dtype);
    EXPECT_EQ(std::get<plan::Matmul>(plan.steps.back().work).b.constant_zero, dtype == S32 ? 1 : 0);
  }
}

TEST(Formats, PowersOfTwoAreE8m0UnlessEveryBitCounts) {
  const std::vector<Spelling> spellings{
      [](Graph&, const Value& bytes) { return exp((convert(bytes, F32) - 127) * std::numbers::ln2); },
      [](Graph&, const Value& bytes) { return power(2, convert(convert(bytes, S32) - 127, F32)); },
      [](Graph&, const Value& bytes) { return bitcast(shift_left(convert(bytes, S32), 23), F32); }};
  for (const Spelling& scale : spellings) {
    EXPECT_EQ((Layer{kPairs, cast_to_e2m1, scale}.fused().scale.value().dtype), E8M0);
    EXPECT_EQ((Layer{kPairs, cast_to_e2m1, scale, Precision::Highest}.fused(2).scale.value().dtype), F32);
  }
  const auto capped = [&](Graph& g, const Value& bytes) { return minimum(spellings[1](g, bytes), ir::largest(F32)); };
  EXPECT_EQ((Layer{kPairs, cast_to_e2m1, capped}.fused(2).scale.value().dtype), F32);
  const auto other_bias = [](Graph&, const Value& bytes) { return power(2, convert(bytes, F32) - 126); };
  EXPECT_EQ((Layer{kPairs, cast_to_e2m1, other_bias}.fused(2).scale.value().dtype), F32);
}

TEST(Formats, PackingAddsAtMostThreePercent) {
  constexpr int64_t kSize = 2880;
  struct Format {
    DType codes, scale;
    int64_t rows, group;
  };
  for (const auto& [codes, scale, rows, group] :
       {Format{E2M1, E8M0, 1, 32}, {E2M1, E4M3, 1, 16}, {E4M3, F32, 128, 128}, {S8, BF16, 1, 64}}) {
    Graph graph;
    const TensorType scales{scale, {ceil_div(kSize, rows), ceil_div(kSize, group)}};
    const QuantizedWeights weights{.codes = graph.parameter({codes, {kSize, kSize}}),
                                   .scale = graph.parameter(scales),
                                   .group_size = group,
                                   .group_rows = rows};
    graph.output(linear(graph.parameter({BF16, {16, kSize}}), weights));
    int64_t packed = 0;
    for (const plan::Buffer& buffer : plan_of(ir_of(graph), {.constants = {0, 1}}).buffers)
      packed += buffer.role == plan::Buffer::Role::Packed ? buffer.bytes : 0;
    const int64_t stored = ir::bytes_of(codes, kSize * kSize) + ir::bytes_of(scale, scales.elements());
    EXPECT_GE(packed, stored);
    EXPECT_LE(packed, stored * 103 / 100) << name_of(codes);
  }
}

TEST(Formats, AGlobalScaleMovesToTheEpilogueAndBadPartsAreNamed) {
  Graph graph;
  const Value x = graph.parameter({BF16, {3, kK}});
  QuantizedWeights weights{.codes = graph.parameter({E2M1, {kN, kK}}),
                           .scale = graph.parameter({E4M3, {kN, kK / 16}}),
                           .global_scale = graph.parameter({F32, {2}}),
                           .global_scale_divides = true};
  graph.output(linear(x, weights));
  const plan::Plan plan = plan_of(ir_of(graph));
  EXPECT_TRUE(computes(plan, ir_of(graph)));
  ASSERT_EQ(plan.steps.size(), 1);
  EXPECT_EQ(std::get<plan::Matmul>(plan.steps[0].work).b.scale.value().dtype, E4M3);

  const auto error = [&] { return error_of([&] { linear(x, weights); }); };
  weights.global_scale = graph.parameter({F32, {kN, 2}});
  EXPECT_THAT(error(), HasSubstr("the global scale is f32[64,2], but must be a float, and the same along K"));
  weights.global_scale.reset();
  weights.table = CodeTable{};
  EXPECT_THAT(error(), HasSubstr("a table needs u4 or u8 codes"));
}

}  // namespace
}  // namespace fusemm::test
