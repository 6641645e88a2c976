// Roundabout spellings of a quantized layer run the very steps of the plain one.

#include <cmath>
#include <numeric>

#include "fusemm/ops.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "passes/packing/unpack.h"
#include "plan/print.h"
#include "tests/support/fusion.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;
using testing::HasSubstr;

constexpr int64_t kM = 3, kN = 64, kK = 256, kGroup = 64, kGroups = kK / kGroup;

// The run steps of a plan whose values are right, without the names of its buffers.
std::string run_steps(const Graph& graph, const std::vector<int>& constants) {
  const Setting setting{.constants = constants};
  plan::Plan plan = plan_of(ir_of(graph), setting);
  EXPECT_TRUE(computes(plan, ir_of(graph), setting)) << to_string(plan);
  plan.prepare.clear();
  for (plan::Buffer& buffer : plan.buffers) buffer.name = "_";
  return to_string(plan);
}

Value table(Graph& graph, const std::vector<double>& values) {
  return graph.constant(tensor_of({S32, {std::ssize(values)}}, values));
}

Value repeated(const Value& values) {
  return reshape(broadcast_in_dim(values, {kN, kGroups, kGroup}, {0, 1}), {kN, kK});
}

struct Spelling {
  std::function<Value(Graph&)> codes = [](Graph& graph) { return convert(graph.parameter({U4, {kN, kK}}), S32); };
  std::function<Value(Graph&, const Value&)> spread = [](Graph&, const Value& values) { return repeated(values); };

  Graph layer() const {
    Graph graph;
    const Value weight = convert(codes(graph), BF16);
    const Value scaled = weight * spread(graph, graph.parameter({BF16, {kN, kGroups}}));
    graph.output(matmul(graph.parameter({BF16, {kM, kK}}), scaled, {.transpose_b = true, .result_type = F32}));
    return graph;
  }

  std::string steps() const {
    const Graph graph = layer();
    std::vector<int> constants(graph.parameter_types().size() - 1);
    std::iota(constants.begin(), constants.end(), 0);
    return run_steps(graph, constants);
  }
};

Value nibbles(Graph& graph, int64_t columns, const std::vector<double>& shifts) {
  const Value words = graph.parameter({S32, {kN, columns / 8, 1}});
  return reshape(shift_right_arithmetic(words, table(graph, shifts)) & 15, {kN, columns});
}

const std::vector<double> kInOrder{0, 4, 8, 12, 16, 20, 24, 28}, kAwqOrder{0, 16, 4, 20, 8, 24, 12, 28};

TEST(Spelling, ScalesLookedUpByGroup) {
  const auto group_of = [](Graph& graph) { return graph.iota({S32, {kK}}, 0) / kGroup; };
  const auto wrapping = [&](Graph& graph, const Value& values) {
    const Value group = group_of(graph);
    return take(values, select(group < 0, group + kGroups, group), 1);
  };
  const auto filling = [&](Graph& graph, const Value& values) {
    const Value group = reshape(group_of(graph), {kK, 1});
    return select(reduce_and(group < kGroups, {1}), take(values, reshape(group, {kK}), 1), NAN);
  };
  const std::string plain = Spelling{}.steps();
  EXPECT_THAT(plain, HasSubstr("rhs = u4"));
  EXPECT_EQ(Spelling{.spread = wrapping}.steps(), plain);
  EXPECT_EQ(Spelling{.spread = filling}.steps(), plain);
}

TEST(Spelling, OnlyRunsInRangeBecomeViews) {
  const auto gathers = [](const std::vector<double>& indices) {
    Graph graph;
    graph.output(take(graph.parameter({F32, {2, 4, 3}}), table(graph, indices), 1));
    EXPECT_TRUE(computes(plan_of(ir_of(graph)), ir_of(graph)));
    const ir::Graph simple = passes::simplify(ir_of(graph));
    return simple[simple.results()[0].node].op == ir::Op::Gather;
  };
  EXPECT_FALSE(gathers({0, 0, 1, 1, 2, 2, 3, 3}));
  EXPECT_FALSE(gathers({1, 1, 1, 2, 2, 2, 3}));
  EXPECT_TRUE(gathers({3, 3, 4, 4}));
  EXPECT_TRUE(gathers({-1, -1, 0, 0}));
  EXPECT_TRUE(gathers({0, 0, 1, 1, 2, 3}));
  EXPECT_TRUE(gathers({0, 0, 1, 1, 0, 0, 1, 1}));
}

TEST(Spelling, GptqZeroPointsAreOneTooSmall) {
  const Spelling gptq{[](Graph& graph) {
    const Value codes = nibbles(graph, kK, kInOrder);
    const Value words = graph.parameter({S32, {kGroups, kN / 8, 1}});
    const Value zero = reshape(shift_right_arithmetic(words, table(graph, kInOrder)) & 15, {kGroups, kN});
    return codes - repeated(transpose(zero + 1));
  }};
  const Spelling plain{[](Graph& graph) {
    const Value codes = Spelling{}.codes(graph);
    return codes - repeated(convert(graph.parameter({U4, {kN, kGroups}}), S32)) - 1;
  }};
  EXPECT_THAT(plain.steps(), HasSubstr("rhs = (u4"));
  EXPECT_EQ(gptq.steps(), plain.steps());
}

TEST(Spelling, AwqOrderIsReadInPlaceAndUnpacks) {
  const Spelling awq{[](Graph& graph) { return nibbles(graph, kK, kAwqOrder); }};
  EXPECT_EQ(awq.steps(), Spelling{}.steps());
  const ir::Graph graph = ir_of(awq.layer());
  EXPECT_EQ(plan_of(graph).steps.size(), 1);
  const Setting setting{.constants = {0, 1}};
  EXPECT_TRUE(unpacks(plan_of(graph, setting), graph, setting));
}

TEST(Spelling, AnyArithmeticThatGivesANibbleIsReadInPlace) {
  using Unary = std::function<Value(const Value&)>;
  const auto operand = [](const Unary& low, const Unary& high, const Unary& then = std::identity()) {
    const Spelling spelling{[&](Graph& graph) {
      const Value bytes = convert(graph.parameter({U8, {kN, kK / 2, 1}}), S32);
      return then(reshape(concatenate({low(bytes), high(bytes)}, 2), {kN, kK}));
    }};
    const std::string steps = run_steps(spelling.layer(), {});
    const std::size_t start = steps.find("rhs = ") + 6;
    return steps.starts_with("matmul") ? steps.substr(start, steps.find(" * ", start) - start) : "apart";
  };
  const Unary low = [](const Value& x) { return x % 16; }, high = [](const Value& x) { return x / 16; };
  EXPECT_EQ(operand(low, high), "u4 _[n,k]");
  EXPECT_EQ(operand(low, [](const Value& x) { return shift_right_logical(x & 0xf0, 4); }), "u4 _[n,k]");
  EXPECT_EQ(operand(low, high, [](const Value& x) { return (x ^ 8) - 8; }), "s4 _[n,k]");
  EXPECT_EQ(operand(low, high, [](const Value& x) { return select(x > 7, x - 16, x); }), "s4 _[n,k]");
  EXPECT_EQ(operand(low, high, [](const Value& x) { return select(x > 8, x - 16, x); }), "apart");
  EXPECT_EQ(operand(low, [](const Value& x) { return x / 17; }), "apart");
}

TEST(Spelling, ComputedCodesArePackedAsFourBits) {
  const auto bytes = [](Graph& graph) { return graph.parameter({U8, {kN, kK}}); };
  const std::string plain = Spelling{}.steps();
  EXPECT_EQ(Spelling{[&](Graph& graph) { return bytes(graph) % 13; }}.steps(), plain);
  EXPECT_EQ(Spelling{[&](Graph& graph) { return convert(bytes(graph), S32) / 17; }}.steps(), plain);
  EXPECT_EQ(Spelling{[&](Graph& graph) { return clamp(convert(bytes(graph), S32) - 99, 0, 15); }}.steps(), plain);
  EXPECT_EQ(Spelling{[](Graph& graph) { return nibbles(graph, kK, {8, 0, 28, 4, 12, 20, 16, 24}); }}.steps(), plain);
  EXPECT_THAT(Spelling{[&](Graph& graph) { return bytes(graph) % 17; }}.steps(), HasSubstr("rhs = u8"));
}

TEST(Spelling, NarrowedBytesAreNotUnpackedByHalf) {
  const Spelling narrowed{[](Graph& graph) { return convert(graph.parameter({S8, {kN, kK}}), S4); }};
  EXPECT_THAT(narrowed.steps(), HasSubstr("rhs = s4"));
  EXPECT_FALSE(passes::unpacking(plan_of(ir_of(narrowed.layer()), {.constants = {0, 1}}), 0));
}

TEST(Spelling, OtherUsersOfComputedCodesKeepTheirType) {
  Graph graph;
  const Value codes = graph.parameter({S32, {kN, kK}}) & 7;
  const Value weight = convert(codes, BF16) * repeated(graph.parameter({BF16, {kN, kGroups}}));
  graph.output(codes + graph.parameter({S32, {kN, kK}}));
  graph.output(matmul(graph.parameter({BF16, {kM, kK}}), weight, {.transpose_b = true, .result_type = F32}));
  EXPECT_THAT(run_steps(graph, {0, 1}), HasSubstr("rhs = u4"));
}

TEST(Spelling, ZeroPointsThatMayWrapLeaveTheScalesToTheProduct) {
  const Spelling wrapping{[](Graph& graph) {
    const Value codes = graph.parameter({S8, {kN, kK}});
    return codes - take(graph.parameter({S8, {kN, kGroups}}), graph.iota({S32, {kK}}, 0) / kGroup, 1);
  }};
  EXPECT_THAT(wrapping.steps(), testing::ContainsRegex("rhs = s8 _[^ ]* \\* bf16"));
}

TEST(Spelling, BlockScalesMayAllBeOneNibble) {
  const Spelling spelling{.spread = [](Graph& graph, const Value&) {
    const Value nibble = graph.parameter({U8, {kN, 1}}) / 16;
    return repeated(convert(concatenate(std::vector(kGroups, nibble), 1), BF16));
  }};
  EXPECT_THAT(spelling.steps(), HasSubstr("rhs = u4"));
}

TEST(Spelling, IntegerProductsKeepTheirBytes) {
  Graph graph;
  const Value bytes = graph.parameter({U8, {kN, kK / 2, 1}});
  const Value codes = convert(reshape(concatenate({bytes % 16, bytes / 16}, 2), {kN, kK}), S8);
  const Value weight = codes - repeated(graph.parameter({S8, {kN, kGroups}}) & 15);
  graph.output(matmul(graph.parameter({S8, {kM, kK}}), weight, {.transpose_b = true, .result_type = S32}));
  EXPECT_THAT(run_steps(graph, {0, 1}), testing::StartsWith("matmul m=3 n=64 k=256, s8 into s32"));
}

// Of [groups, M, N].
Value partial_sums(const Value& x, const Value& w) {
  const auto grouped = [](const Value& rows) { return reshape(rows, {-1, kGroups, kGroup}); };
  return dot_general(grouped(x), grouped(w), {{1}, {1}, {2}, {2}, F32});
}

TEST(Spelling, ScaledPartialSumsAreOneProduct) {
  Graph graph;
  const Value codes = convert(graph.parameter({U4, {kN, kK}}), BF16);
  const Value scale = convert(graph.parameter({BF16, {kN, kGroups}}), F32);
  const Value sums = transpose(partial_sums(graph.parameter({BF16, {kM, kK}}), codes), {1, 2, 0});
  graph.output(reduce_sum(sums * scale, {2}));
  EXPECT_EQ(run_steps(graph, {0, 1}), Spelling{}.steps());
}

// JAX spells a transpose that only moves a size of 1 as a reshape.
TEST(Spelling, PartialSumsOfOneToken) {
  Graph graph;
  const Value codes = convert(graph.parameter({S4, {kN, kK}}), BF16);
  const Value sums = reshape(partial_sums(graph.parameter({BF16, {1, kK}}), codes), {1, kGroups, kN, 1});
  graph.output(reduce_sum(sums / graph.parameter({F32, {kGroups, kN, 1}}), {1, 3}));
  EXPECT_EQ(plan_of(ir_of(graph), {.constants = {0, 2}}).steps.size(), 1);
  EXPECT_THAT(run_steps(graph, {0, 2}), HasSubstr("k=256"));
}

TEST(Spelling, PartialSumsWithScalesOnBothSides) {
  const auto steps = [](int64_t m, bool is_partial) {
    Graph graph;
    const Value x = graph.parameter({E4M3, {m, kK}}), w = graph.parameter({E4M3, {kN, kK}});
    const Value a = graph.parameter({F32, {m, kGroups}}), b = graph.parameter({F32, {kN, kGroups}});
    const Value both = broadcast_in_dim(a, {kGroups, m, kN}, {1, 0}) * broadcast_in_dim(b, {kGroups, m, kN}, {2, 0});
    const auto scaled = [](const Value& codes, const Value& scale) {
      return dequantize(codes, scale, {.block = {1, kGroup}});
    };
    graph.output(is_partial ? reduce_sum(partial_sums(x, w) * both, {0})
                            : matmul(scaled(x, a), scaled(w, b), {.transpose_b = true}));
    return run_steps(graph, {});
  };
  for (const int64_t m : {1, 3}) EXPECT_EQ(steps(m, true), steps(m, false));
}

TEST(Spelling, PartialSumsPackAlikeForOneToken) {
  // Each letter is a dimension of a scale. Those with an m are not constant.
  const auto prepared = [](int64_t m, DType tokens, const std::vector<std::string>& scales) {
    Graph graph;
    const Value codes = convert(graph.parameter({S4, {kN, kK}}), BF16);
    const Value sums = partial_sums(convert(graph.parameter({tokens, {m, kK}}), BF16), codes);
    Setting setting{.constants = {0}};
    std::optional<Value> product;
    for (const std::string& letters : scales) {
      Axes axes;
      for (const char letter : letters) axes.push_back(static_cast<int64_t>(std::string_view("gmn").find(letter)));
      if (letters.find('m') == std::string::npos) setting.constants.push_back(std::ssize(graph.parameter_types()));
      const Value scale = broadcast_in_dim(graph.parameter({F32, ir::pick(sums.shape(), axes)}), sums.shape(), axes);
      product = product ? *product * scale : scale;
    }
    graph.output(reduce_sum(sums * product.value(), {0}));
    plan::Plan plan = plan_of(ir_of(graph), setting);
    EXPECT_TRUE(computes(plan, ir_of(graph), setting));
    plan.steps.clear();
    for (plan::Buffer& buffer : plan.buffers) buffer.name = "_";
    return to_string(plan);
  };
  const std::vector<std::vector<std::string>> cases{{"gm"},       {"gmn"},    {"gm", "gn"},     {"gm", "g"},
                                                    {"gn", "gn"}, {"g", "m"}, {"gn", "n", "m"}, {"gm", "gn", "g"}};
  for (const DType tokens : {E4M3, BF16}) {
    for (const auto& scales : cases)
      EXPECT_EQ(prepared(1, tokens, scales), prepared(kM, tokens, scales)) << testing::PrintToString(scales);
  }
}

TEST(Spelling, PartialSumsThatNoOperandCanScaleStayApart) {
  const auto step_count = [](DType weights, const Shape& scales, int64_t summed) {
    Graph graph;
    const Value codes = convert(graph.parameter({weights, {kN, kK}}), BF16);
    const Value sums = partial_sums(graph.parameter({BF16, {kM, kK}}), codes);
    graph.output(reduce_sum(sums * graph.parameter({F32, scales}), {summed}));
    const plan::Plan plan = plan_of(ir_of(graph));
    EXPECT_TRUE(computes(plan, ir_of(graph)));
    return plan.steps.size();
  };
  EXPECT_EQ(step_count(S4, {kGroups, 1, kN}, 0), 1);
  EXPECT_EQ(step_count(S4, {kGroups, 1, 1}, 0), 1);
  EXPECT_EQ(step_count(BF16, {kGroups, 1, kN}, 0), 2);
  EXPECT_EQ(step_count(S4, {kGroups, kM, 1}, 0), 2);
  EXPECT_EQ(step_count(S4, {kGroups, kM, kN}, 0), 2);
  EXPECT_EQ(step_count(S4, {kGroups, 1, kN}, 2), 2);
}

TEST(Spelling, PartialSumsKeepTheirTunedKernel) {
  const auto is_joined = [](DType tokens, DType weights, const Shape& scales) {
    Graph graph;
    const Value x = convert(graph.parameter({tokens, {kM, kK}}), F32);
    const Value sums = partial_sums(x, convert(graph.parameter({weights, {kN, kK}}), F32));
    graph.output(reduce_sum(sums * graph.parameter({F32, scales}), {0}));
    return run_steps(graph, {}).find("k=256") != std::string::npos;
  };
  EXPECT_TRUE(is_joined(E4M3, S4, {kGroups, 1, kN}));
  EXPECT_FALSE(is_joined(E4M3, S4, {kGroups, kM, 1}));
  EXPECT_FALSE(is_joined(S8, S8, {kGroups, 1, kN}));
}

// As one matmul, its operands would be copied on every run.
TEST(Spelling, MixtureOfWholeProductsStaysABatch) {
  Graph graph;
  const Value x = graph.parameter({E4M3, {4, kM, kK}}), w = graph.parameter({E4M3, {4, kN, kK}});
  const Value products = batch_matmul(x, w, {.transpose_b = true, .result_type = F32});
  graph.output(reduce_sum(products * graph.parameter({F32, {4, kM, 1}}), {0}));
  EXPECT_THAT(run_steps(graph, {}), testing::StartsWith("matmul b=4 "));
}

}  // namespace
}  // namespace fusemm::test
