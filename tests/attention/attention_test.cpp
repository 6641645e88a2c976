// What attention means, how it is planned and what it refuses, without a GPU.

#include "fusemm/attention.h"

#include <gmock/gmock.h>

#include <cmath>

#include "backends/cpu/backend.h"
#include "compiler/records.h"
#include "compiler/tuning/tuner.h"
#include "fusemm/fusemm.h"
#include "ir/public.h"
#include "plan/print.h"
#include "plan/verify.h"
#include "tests/attention/problems.h"
#include "tests/support/expected.h"
#include "tests/support/fusion.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"

namespace fusemm::attention_test {
namespace {

using test::error_of;
using testing::Each;
using testing::HasSubstr;

const Options kOnCpu{.device = Device::Cpu};

// In F64, from operations that know nothing of attention. It needs T > 1, pages and scales of rank 2.
Graph plain_spelling(const Problem& problem, const std::vector<TensorType>& types) {
  Graph graph;
  std::vector<Value> in;
  for (const TensorType& type : types) in.push_back(convert(graph.parameter(type), F64));
  const int64_t requests = types[Query].shape[0];
  const auto gathered = [&](const Value& pages) {
    const Value by_key = problem.layout == CacheLayout::HND ? transpose(pages, {0, 2, 1, 3}) : pages;
    const Value own =
        reshape(take(by_key, convert(in[Pages], S32), 0), {requests, -1, problem.kv_heads, pages.shape()[3]});
    return select(is_finite(own), own, 0);
  };
  const Value query = reshape(in[Query], {requests, problem.tokens, problem.kv_heads, problem.group, -1});
  const auto by_head = [&](const Value& x) { return reshape(x, {requests, problem.kv_heads, 1, 1, 1}); };
  Value scores = dot_general(query, gathered(in[Keys]), {{0, 2}, {0, 2}, {4}, {3}});  // [B, Hkv, T, G, keys]
  scores = scores * by_head(in[Pages + 1] * in[Pages + 2]) / std::sqrt(problem.head_size);
  if (problem.soft_cap != 0) scores = tanh(scores / problem.soft_cap) * problem.soft_cap;

  const auto by_request = [&](const Value& x) { return reshape(x, {requests, 1, 1, 1, 1}); };
  const Value length = by_request(maximum(in[Lengths], 0));
  Value key = graph.iota(scores.type(), 4);
  // A position of a ring holds the last key that was written there.
  const auto room = static_cast<double>(scores.shape()[4]);
  if (problem.is_ring) key = key + floor((length - 1 - key) / room) * room;
  const Value own_key = length - static_cast<double>(problem.tokens) + graph.iota(scores.type(), 2);
  Value is_seen = (key >= 0) & (key <= own_key);
  if (!problem.starts.empty()) is_seen = is_seen & (key >= by_request(in[Pages + 4]));
  if (problem.window != 0) is_seen = is_seen & (own_key - key < static_cast<double>(problem.window));
  const Value weights = select(is_seen, exp(scores), 0);
  Value total = reduce_sum(weights, {4}, true);
  if (problem.has_sinks) total = total + exp(reshape(in.back(), {problem.kv_heads, 1, problem.group, 1}));
  const Value values = problem.is_latent ? slice(in[Keys], Shape(4, 0), types[Values].shape) : in[Values];
  const Value sums = dot_general(weights, gathered(values), {{0, 1}, {0, 2}, {4}, {1}}) * by_head(in[Pages + 3]);
  const auto as_heads = [&](const Value& x, const Shape& shape) {
    return convert(reshape(transpose(x, {0, 2, 1, 3, 4}), shape), F32);
  };
  graph.output(as_heads(select(total > 0, sums / total, 0), {requests, problem.tokens, -1, problem.value_size}));
  graph.output(as_heads(log(total), {requests, problem.tokens, -1}));
  return graph;
}

TEST(Attention, GivesHandComputedValues) {
  // The scores are 0, log 3 and then 100, which lies past the length. The values are 4, 8 and NaN.
  Tensor query({BF16, {2, 1, 64}}), keys({BF16, {2, 3, 1, 64}}), values(keys.type());
  query.set(5, 2);
  keys.set(64 + 5, 0.5);
  keys.set(128 + 5, 50);
  for (int i = 0; i < 192; ++i) values.set(i, i < 64 ? 4 : i < 128 ? 8 : NAN);
  const std::vector inputs{query, keys, values, test::tensor_of({S32, {2}}, {2, 0})};
  Graph graph;
  std::vector<Value> in;
  for (const Tensor& input : inputs) in.push_back(graph.parameter(input.type()));
  const auto [output, log_sum_exp] =
      decode_attention_with_log_sum_exp(in[0], in[1], in[2], {.lengths = in[3], .scale = std::log(3)});
  graph.output(output);
  graph.output(log_sum_exp);
  for (const std::vector<Tensor>& got : {evaluate(graph, inputs), compile(graph, kOnCpu).run(inputs)}) {
    std::vector<double> expected(64, 7);
    expected.resize(128, 0);
    EXPECT_EQ(got[0], test::tensor_of(query.type(), expected));
    EXPECT_EQ(got[1], test::tensor_of({F32, {2, 1}}, {std::log(4), -HUGE_VAL}));
  }
}

TEST(Attention, ReferenceAgreesWithThePlainSpelling) {
  const std::vector<double> lengths{70, 0, 2, -5, 1000};
  for (Problem problem : std::vector<Problem>{
           {.group = 3, .tokens = 4, .lengths = lengths, .capacity = 96, .page_size = 16, .has_wild_pages = true},
           {.cache = E4M3,
            .head_size = 64,
            .tokens = 3,
            .lengths = lengths,
            .capacity = 96,
            .page_size = 48,
            .layout = CacheLayout::HND,
            .window = 20,
            .soft_cap = 2},
           {.head_size = 21,
            .tokens = 20,
            .lengths = lengths,
            .capacity = 35,
            .page_size = 7,
            .window = 30,
            .value_size = 5,
            .starts = {50, 0, -1, 0, 999},
            .is_ring = true},
           {.head_size = 72,
            .tokens = 2,
            .lengths = lengths,
            .capacity = 80,
            .page_size = 16,
            .value_size = 64,
            .is_latent = true,
            .starts = {9, 0, 2, 0, 0},
            .has_sinks = true},
           {.head_size = 64, .kv_heads = 1, .group = 1, .tokens = 2, .lengths = {4097}, .page_size = 256}}) {
    problem.scale_rank = 2;
    problem.has_log_sum_exp = true;
    problem.result = F32;
    const test::Case made = case_of(problem);
    const std::vector<Tensor> got = evaluate(made.graph, made.inputs);
    const std::vector<Tensor> plain = evaluate(plain_spelling(problem, made.graph.parameter_types()), made.inputs);
    for (const int i : {0, 1}) {  // Sinks are applied in f32.
      const Comparison comparison = compare(got[i], plain[i]);
      EXPECT_TRUE(comparison.within(problem.has_sinks ? 1e-6 : 1e-7)) << made.name << ": " << to_string(comparison);
    }
  }
}

TEST(Attention, PackedTokensGiveWhatEachRequestWouldAlone) {
  const Problem problem{.head_size = 32,
                        .tokens = 4,
                        .lengths = {70, 3, 50, 29},
                        .page_size = 16,
                        .window = 20,
                        .query_starts = {1, 4, 4, 10, 11},
                        .packed_tokens = 13};
  const test::Case packed = case_of(problem);
  Graph graph;
  std::vector<Value> in;
  for (const TensorType& type : packed.graph.parameter_types()) in.push_back(graph.parameter(type));
  const auto rows = [](const Value& x, int64_t first, int64_t count) {
    Shape start(x.rank(), 0), limit = x.shape();
    limit[0] = (start[0] = first) + count;
    return slice(x, start, limit);
  };
  const auto alone = [&](int64_t request, int64_t first, int64_t count) {
    const Value query = rows(in[Query], first, count);
    const AttentionOptions options{
        .lengths = rows(in[Lengths], request, 1), .page_table = rows(in[Pages], request, 1), .window = 20};
    return reshape(decode_attention(broadcast_to(query, {1, count, 16, 32}), in[Keys], in[Values], options),
                   query.shape());
  };
  const auto zeros = [&](int64_t count) { return full_like(rows(in[Query], 0, count), 0); };
  graph.output(concatenate({zeros(1), alone(0, 1, 3), alone(2, 4, 4), zeros(2), alone(3, 10, 1), zeros(2)}, 0));
  EXPECT_EQ(evaluate(packed.graph, packed.inputs), evaluate(graph, packed.inputs));
}

TEST(Attention, RunsEveryFeatureAsOneStep) {
  std::vector<test::Case> cases;
  for (const auto problems :
       {types_and_head_sizes, head_ratios_and_tokens, pages_and_slots, windows_and_caps, ragged_lengths, hostile_inputs,
        odd_head_sizes, latent_caches, padding_rings_and_sinks, packed_tokens}) {
    for (const Problem& problem : problems()) cases.emplace_back(case_of(problem)).options = kOnCpu;
  }
  cases.emplace_back(case_of({.head_size = 21, .tokens = 20, .lengths = {40, 9}, .page_size = 7, .value_size = 1}))
      .options = kOnCpu;
  test::expect_all_match_reference(cases);
}

TEST(Attention, ReadsAndWritesViewsInPlace) {
  std::vector<test::Case> cases = views_and_neighbours();
  for (test::Case& each : cases) each.options.device = Device::Cpu;
  test::expect_all_match_reference(cases);
}

TEST(Attention, BoundsForTheGpuCatchOneMissingKey) {
  for (const DType cache : {BF16, E4M3}) {
    test::Case made = case_of({.cache = cache, .lengths = {500}});
    const std::vector<test::Expected> expected = test::expected_results(made.graph, made.inputs, Device::Cuda);
    made.inputs[Lengths].set(0, 499);
    EXPECT_FALSE(test::matches(evaluate(made.graph, made.inputs), expected));
  }
}

TEST(Attention, TakesEmptyBatchesAndCaches) {
  // Requests, pages, keys in a page, and pages for each request.
  for (const auto [requests, pages, keys, width] :
       {std::array<int64_t, 4>{0, 4, 16, 2}, {0, 0, 16, 2}, {2, 0, 16, 2}, {2, 4, 0, 1}, {2, 4, 16, 0}}) {
    Graph graph;
    const Value query = graph.parameter({BF16, {requests, 2, 64}});
    const Value cache = graph.parameter({BF16, {pages, keys, 1, 64}});
    const auto [output, log_sum_exp] = decode_attention_with_log_sum_exp(
        query, cache, cache, {.page_table = graph.parameter({S32, {requests, width}})});
    graph.output(output);
    graph.output(log_sum_exp);
    const std::vector<Tensor> inputs = test::random_inputs(graph);
    for (const std::vector<Tensor>& got : {evaluate(graph, inputs), compile(graph, kOnCpu).run(inputs)}) {
      EXPECT_EQ(got[0], Tensor(query.type()));
      EXPECT_THAT(test::values_of(got[1]), Each(-HUGE_VAL));
    }
  }
}

TEST(Attention, NamesWhatItRefuses) {
  Graph graph;
  const auto of = [&](const Shape& shape, DType dtype = BF16) { return graph.parameter({dtype, shape}); };
  const Value query = of({2, 8, 64});
  const Value cache = of({2, 32, 2, 64});
  const auto error = [](const Value& q, const Value& kv, const AttentionOptions& options = {}) {
    return error_of([&] { decode_attention(q, kv, kv, options); });
  };
  EXPECT_EQ(
      error(of({2, 8, 96}), cache),
      "decode_attention(bf16[2,8,96], bf16[2,32,2,64], bf16[2,32,2,64]): the head size is 96 in the query, but 64 "
      "in the cache");
  const Value slots = of({2}, S32);
  const Value table = of({2, 3}, S32);
  for (const auto& [message, part] : std::vector<std::pair<std::string, std::string>>{
           {error(of({8, 64}), cache), "the query must be [B,H,D] or [B,T,H,D]"},
           {error(query, of({2, 32, 64}), {.layout = CacheLayout::HND}), "must be [pages,Hkv,S,D]"},
           {error(of({2, 0, 8, 64}), cache), "at least one query token"},
           {error(of({2, 8, 0}), of({2, 32, 2, 0})), "at least one element"},
           {error(of({2, 7, 64}), cache), "7 query heads and 2 KV heads"},
           {error(query, of({2, 32, 0, 64})), "0 KV heads"},
           {error(of({2, 8, 64}, F16), cache), "the query is f16 and the cache bf16"},
           {error(query, of({2, 32, 2, 64}, S8)), "the cache s8"},
           {error_of([&] { decode_attention(query, cache, of({2, 16, 2, 64})); }),
            "but for the head size, the same shape"},
           {error(query, of({5, 32, 2, 64})), "5 slots for 2 requests"},
           {error(query, cache, {.starts = of({2})}), "the starts must be integers of shape [2], not bf16[2]"},
           {error(query, cache, {.sinks = of({2})}), "the sinks are bf16[2], but must be floats of shape [8]"},
           {error(query, cache, {.query_starts = table, .max_tokens = 1}), "integers of shape [B+1], not s32[2,3]"},
           {error(query, cache, {.query_starts = of({3}, S32)}), "max_tokens must be at least 1, not 0"},
           {error(query, cache, {.query_starts = slots, .max_tokens = 1}), "2 slots for 1 requests"},
           {error(of({1, 2, 8, 64}), cache, {.query_starts = slots, .max_tokens = 1}), "the query must be [N,H,D]"},
           {error(query, cache, {.value_scale = of({2, 2}), .query_starts = of({3}, S32), .max_tokens = 1}),
            "the value scale is bf16[2,2]"},
           {error(query, cache, {.max_tokens = 2}), "max_tokens is only for"},
           {error(query, cache, {.slots = slots, .page_table = table}), "not both"},
           {error(query, cache, {.lengths = of({3}, S32)}), "the lengths must be integers of shape [2], not s32[3]"},
           {error(query, cache, {.page_table = of({2, 3})}), "the page table must be integers of shape [2,N]"},
           {error(query, cache, {.key_scale = of({8})}),
            "the key scale is bf16[8], but must be a float of shape [], [2] or [2,2]"},
           {error(query, cache, {.scale = NAN}), "the scale is nan"},
           {error(query, cache, {.window = -1}), "the window is -1"},
           {error(query, cache, {.soft_cap = -2}), "the soft cap is -2"},
           {error(query, cache, {.result_type = E4M3}), "the result must be bf16, f16 or f32"}}) {
    EXPECT_THAT(message, HasSubstr(part));
  }
}

TEST(Attention, NamesWhatNoKernelTakes) {
  SKIP_WITHOUT_NVRTC();
  for (const auto& [problem, part] : std::vector<std::pair<Problem, std::string>>{
           {{.head_size = 72, .lengths = {9}},
            "the keys' head size is 72, but the kernels take multiples of 16 up to 576"},
           {{.head_size = 576, .lengths = {9}}, "the values' head size is 576"},
           {{.tokens = 17, .lengths = {90}}, "17 query tokens, but the kernels take at most 16"},
           {{.lengths = {90}, .page_size = 24}, "a page has 24 keys"}}) {
    EXPECT_THAT(error_of([&] { explain(graph_of(problem), {.target = "sm_90"}); }), HasSubstr(part));
  }
}

// Tuning files name kernels, and what is listed changes with the epilogue and from release to release.
TEST(Attention, TakesAKernelThatItDoesNotList) {
  SKIP_WITHOUT_NVRTC();
  const Graph graph = graph_of({.head_size = 256, .kv_heads = 1, .group = 128, .lengths = {4096}});
  const auto chosen = [&](const std::string& kernel) {
    return explain(graph, {.target = "sm_90", .kernel = kernel}).steps[0].kernel;
  };
  EXPECT_EQ(chosen("attention queries=128 keys=32 stages=3 blocks=16"),
            "attention queries=128 keys=32 stages=3 blocks=16");
  EXPECT_THAT(error_of([&] { chosen("attention queries=128 keys=32 stages=8 blocks=16"); }),
              HasSubstr("no kernel starts with"));
}

TEST(Attention, ReadsALatentCacheOnce) {
  const plan::Plan plan = test::plan_of(ir_of(graph_of(latent_caches()[1])));
  // The cache has 29 pages of 16 keys, and 128 heads of two requests go in and out.
  EXPECT_EQ(plan::roofline_of(plan.steps[0], {}).bytes, 2 * (29 * 16 * 576 + 2 * 128 * (576 + 512)));
}

const Problem kRich{.cache = E4M3,
                    .tokens = 2,
                    .lengths = {90, 3, 40},
                    .page_size = 32,
                    .window = 50,
                    .soft_cap = 30,
                    .scale_rank = 1,
                    .has_log_sum_exp = true};

TEST(Attention, ReadsItsTextBack) {
  for (const Problem& problem : {kRich, padding_rings_and_sinks().back(), packed_tokens()[1]}) {
    const test::Case made = case_of(problem);
    const Graph parsed = Graph::parse(to_string(made.graph));
    EXPECT_EQ(to_string(parsed), to_string(made.graph));
    EXPECT_EQ(evaluate(parsed, made.inputs), evaluate(made.graph, made.inputs));
  }
  const std::string text = to_string(graph_of(kRich));
  const auto error_with = [&](const std::string& from, const std::string& to) {
    return error_of([&] { Graph::parse(std::string(text).replace(text.find(from), from.size(), to)); });
  };
  EXPECT_THAT(error_with("score_factors=2", "score_factors=9"), HasSubstr("the operands that its attributes announce"));
  EXPECT_THAT(error_with("soft_cap=\"30\"", "soft_cap=\"3x\""), HasSubstr("not a number"));
  EXPECT_THAT(error_with("has_lengths=true", "has_lengths=false"), HasSubstr("the page table is s32[3]"));
}

TEST(Attention, IsPlannedAndRecordedAsOneStep) {
  plan::Plan plan = test::plan_of(ir_of(graph_of(kRich)));
  EXPECT_EQ(to_string(plan), R"(attention requests=3 tokens=2 kv_heads=2 group=8 head_size=128 keys=96
  query = bf16 arg0[b,q,d]
  keys = e4m3 arg1[p,k,d]
  values = e4m3 arg2[p,k,d]
  lengths = arg3[b]
  pages = arg4[b,i]
  scores = query . keys * 0.088388346 * arg5[h] * arg6[h]
  scores = 30 * tanh(scores / 30)
  scores = the last 50 of scores
  t0 = select(log(sum(exp(scores))) == -inf, 0, softmax(scores) . values * f32(arg7[q/8%2]))
  out0[b,q,d] = bf16(t0)
  out1[b,q] = log(sum(exp(scores)))
)");
  EXPECT_EQ(compiler::signature_of({plan.steps[0], plan.buffers}),
            "attention tokens=2 kv_heads=2 group=8 head_size=128 keys=64 page=32 query=bf16 cache=f8e4m3fn capped=yes");
  // Each request reads 51 keys and values of two heads, and two tokens of 16 heads go in and out, with their
  // log-sum-exps. Two scales multiply the values.
  EXPECT_EQ(plan::roofline_of(plan.steps[0], {}).bytes,
            3 * 128 * (51 * 2 * 2 + 2 * 16 * 2 * 2) + 3 * 2 * 16 * 4 + 2 * 2);
  plan.buffers[Keys].alignment = 8;
  EXPECT_THAT(error_of([&] { plan::verify(plan); }), HasSubstr("aligned, contiguous heads"));
}

TEST(Attention, IsExplained) {
  const Explanation explanation = explain(graph_of(kRich), {.device = Device::Cpu, .strict = true});
  EXPECT_THAT(explanation.json(), HasSubstr(R"("kind": "attention")"));
  EXPECT_THAT(explanation.text(), HasSubstr("Step 1: attention requests=3 keys=96 kv_heads=2 head_size=128"));
  EXPECT_THAT(explanation.text(), HasSubstr("2 tokens of 16 heads in bf16, against a cache in pages of 32"));
  EXPECT_THAT(explanation.dot(), HasSubstr("Step 1: attention"));
}

TEST(Attention, TakesOnlyKernelPrefixesOfItsOwn) {
  Graph graph;
  const Value cache = graph.parameter({BF16, {2, 32, 1, 64}});
  graph.output(
      decode_attention(dense(graph.parameter({BF16, {2, 4, 8}}), graph.parameter({BF16, {64, 8}})), cache, cache));
  const auto error = [&](const char* kernel) {
    return error_of([&] { explain(graph, {.device = Device::Cpu, .kernel = kernel}); });
  };
  EXPECT_THAT(error("attention keys=64"), HasSubstr("cannot run the attention"));
  EXPECT_THAT(error("tiled"), HasSubstr("cannot run the matmul"));
  EXPECT_EQ(error("interpreted"), "no error");
}

// The CPU's step, and three that get one thing wrong.
plan::Offer offer_with_faults(const plan::Request& request) {
  plan::Offer offer = cpu::offer(request);
  for (const auto spoil :
       {+[](plan::Attention& work) { work.params.scale *= 1.1; }, +[](plan::Attention& work) { work.lengths.reset(); },
        +[](plan::Attention& work) { work.page_table->terms.pop_back(); }}) {
    plan::Step step = request.step;
    spoil(std::get<plan::Attention>(step.work));
    offer.candidates.push_back(cpu::offer({step, request.buffers, request.target}).candidates[0]);
  }
  return offer;
}

TEST(Attention, TunerTellsRightFromWrong) {
  const auto timer = [](const std::function<void(int, void*)>& enqueue, int /*launches*/, int /*repeats*/) {
    enqueue(0, nullptr);
    return 1.0;
  };
  const Graph graph = graph_of({.lengths = {512, 512, 512}, .page_size = 64, .has_log_sum_exp = true});
  const TuningReport report =
      compiler::tune_on({{}, {{"cpu", offer_with_faults}}}, timer, ir_of(graph), {}, {.record = false});
  EXPECT_THAT(report.warnings, testing::IsEmpty());
  ASSERT_EQ(report.steps.size(), 1);
  EXPECT_EQ(report.steps[0].m, 3);
  EXPECT_EQ(report.steps[0].winner, 0);
  for (const int i : {1, 2, 3}) EXPECT_THAT(report.steps[0].candidates[i].failure, HasSubstr("wrong bf16 result")) << i;
}

}  // namespace
}  // namespace fusemm::attention_test
