#include "passes/rewrite/recognize/recognize.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "compiler/fusion_options.h"
#include "fusemm/evaluate.h"
#include "ir/graph.h"
#include "ir/public.h"
#include "tests/support/fusion.h"
#include "tests/support/tensors.h"

namespace fusemm::passes {
namespace {

using enum DType;
using Change = std::function<Value(const Value&)>;

constexpr int64_t kRequests = 3, kKeys = 48;

Value same(const Value& x) { return x; }
Value sum_of(const Value& x) { return reduce_sum(x, {x.rank() - 1}, true); }
Value max_of(const Value& x) { return reduce_max(x, {x.rank() - 1}, true); }
Value exponentials(const Value& x) { return exp(x - max_of(x)); }
Value normalized(const Value& x) { return x / sum_of(x); }

Value columns(const Value& x, int64_t first, int64_t count) {
  Shape start(x.rank(), 0), limit = x.shape();
  start.back() = first;
  limit.back() = first + count;
  return slice(x, start, limit);
}
Value floor_mod(const Value& x, double modulus = kKeys) {
  const Value rest = x % modulus;
  return select(rest < 0, rest + modulus, rest);
}

// One spelling of attention, each part of which a test may replace. Scores are [request, KV head, token, group, key].
struct Layer {
  int64_t tokens = 1, kv_heads = 2, group = 3, size = 64;
  DType cache = BF16;

  Graph graph;
  std::vector<Tensor> inputs;
  Value input(const TensorType& type, double low, double high) {
    inputs.push_back(test::uniform(type, inputs.size(), low, high));
    return graph.parameter(type);
  }
  Value new_cache(const Shape& shape) { return input({cache, shape}, -2, 2); }
  Value new_scale(const Shape& shape = {}) { return input({F32, shape}, 0.5, 1.5); }

  // One for each request.
  Value integers(const std::array<double, kRequests>& numbers) {
    const Value x = input({S32, {kRequests, 1, 1, 1, 1}}, 0, 1);
    for (int64_t i = 0; i < kRequests; ++i) inputs.back().set(i, numbers.at(i));
    return x;
  }
  void set_lengths(const std::array<double, kRequests>& numbers) {
    for (int64_t i = 0; i < kRequests; ++i) inputs.at(3).set(i, numbers.at(i));
  }

  Value q = input({BF16, {kRequests, tokens, kv_heads, group, size}}, -2, 2);
  Value k = new_cache({kRequests, kKeys, kv_heads, size});
  Value v = new_cache(k.shape());
  Value length = reshape(input({S32, {kRequests}}, 9, kKeys - 1), {-1, 1, 1, 1, 1});
  Value key = graph.iota({S32, {kKeys}}, 0);
  Value token = graph.iota({S32, {tokens, 1, 1}}, 0);
  Value position = length - static_cast<double>(tokens) + token;
  Value visible = key <= position;

  Change scale = [](const Value& s) { return s * 0.125; };
  Change mask = [this](const Value& s) { return select(visible, s, -INFINITY); };
  Change softmax = [](const Value& s) { return normalized(exponentials(s)); };
  Change finish = same;

  Value scores() const { return dot_general(q, convert(k, q.dtype()), {{0, 2}, {0, 2}, {4}, {3}, F32}); }
  Value weigh(const Value& p) const {
    return dot_general(convert(p, q.dtype()), convert(v, q.dtype()), {{0, 1}, {0, 2}, {4}, {1}, F32});
  }
  Value result() const {
    return transpose(convert(finish(weigh(softmax(mask(scale(scores()))))), BF16), {0, 2, 1, 3, 4});
  }

  // The kinds of the steps. Fails the test unless they compute what the spelling does.
  std::string steps() { return steps_for(result()); }
  std::string steps_for(const Value& output) {
    graph.output(output);
    const plan::Plan plan = test::plan_of(ir_of(graph));
    EXPECT_TRUE(test::computes(plan, ir_of(graph), {.inputs = inputs}));
    // The bounds of a softmax are wide, so the norm must agree too.
    const Graph rewritten = Graph::parse(
        ir::to_hlo(recognize_attention(simplify(ir_of(graph)), compiler::fusion_options(plan::Target{}, {}))));
    const Comparison comparison = compare(evaluate(rewritten, inputs).back(), evaluate(graph, inputs).back());
    EXPECT_TRUE(comparison.within(1e-2)) << to_string(comparison);
    std::string kinds;
    for (const plan::Step& step : plan.steps) {
      const bool is_map = std::holds_alternative<plan::Map>(step.work);
      kinds += is_map ? " map" : std::holds_alternative<plan::Matmul>(step.work) ? " matmul" : " attention";
    }
    return kinds.substr(1);
  }
  // After `steps`.
  plan::Attention attention() const { return std::get<plan::Attention>(test::plan_of(ir_of(graph)).steps.back().work); }
};

using Edits = std::vector<std::pair<const char*, std::function<void(Layer&)>>>;

void expect_each(const Edits& edits, const testing::Matcher<std::string>& steps, int64_t tokens = 1,
                 DType cache = BF16) {
  for (const auto& [name, edit] : edits) {
    SCOPED_TRACE(name);
    Layer layer{.tokens = tokens, .cache = cache};
    edit(layer);
    EXPECT_THAT(layer.steps(), steps);
  }
}

const auto kStays = testing::Not(testing::HasSubstr("attention"));

TEST(Recognize, AnyHeadsAndTokens) {
  EXPECT_EQ(Layer{}.steps(), "attention");
  EXPECT_EQ((Layer{.kv_heads = 1, .size = 128}.steps()), "attention");
  EXPECT_EQ((Layer{.group = 1, .size = 256}.steps()), "attention");
  EXPECT_EQ((Layer{.tokens = 8, .cache = E4M3}.steps()), "attention");
  EXPECT_EQ(Layer{.size = 80}.steps(), "attention");
  EXPECT_THAT(Layer{.size = 24}.steps(), kStays);
  expect_each({{"the most tokens", [](Layer& l) { l.set_lengths({16, 30, kKeys}); }}}, "attention", 16);
  expect_each({{"too many", [](Layer& l) { l.set_lengths({17, 30, kKeys}); }}}, kStays, 17);
  expect_each({{"narrower values", [](Layer& l) { l.v = l.new_cache({kRequests, kKeys, 2, 48}); }},
               {"wider values", [](Layer& l) { l.v = l.new_cache({kRequests, kKeys, 2, 96}); }}},
              "attention");
  EXPECT_THAT(Layer{.cache = F32}.steps(), kStays);
  EXPECT_THAT(Layer{.cache = S8}.steps(), kStays);
}

TEST(Recognize, AnyOrderOfOperandsAndDimensions) {
  Layer l{.tokens = 2};
  const Value k = l.new_cache({kRequests, 2, kKeys, 64}), v = l.new_cache({2, kKeys, kRequests, 64});
  const Value scores = transpose(dot_general(k, l.q, {{1, 0}, {2, 0}, {3}, {4}, F32}), {1, 0, 3, 4, 2});
  const Value p = transpose(convert(l.softmax(l.mask(l.scale(scores))), BF16), {4, 3, 0, 2, 1});
  EXPECT_EQ(l.steps_for(transpose(dot_general(v, p, {{2, 0}, {2, 4}, {1}, {0}}), {0, 4, 1, 3, 2})), "attention");
}

TEST(Recognize, RepeatedHeads) {
  Layer l;
  const auto repeated = [](const Value& x) {
    return reshape(broadcast_in_dim(x, {kRequests, kKeys, 2, 3, 64}, {0, 1, 2, 4}), {kRequests, kKeys, 6, 64});
  };
  l.q = reshape(l.q, {kRequests, 1, 6, 1, 64});
  l.k = repeated(l.k);
  l.v = repeated(l.v);
  EXPECT_EQ(l.steps(), "attention");
  EXPECT_EQ(l.attention().kv_heads, 2);
}

TEST(Recognize, LatentCachesAreReadOnce) {
  const auto paged = [](Layer& l) {
    const Value pool = l.new_cache({11, 16, 2, 64}), table = l.input({S32, {kRequests, 3}}, 0, 10);
    l.k = reshape(take(pool, table, 0), l.k.shape());
  };
  const auto scaled = [](Layer& l) { l.k = convert(l.k, BF16) * convert(l.new_scale(), BF16); };
  const auto appended = [](Layer& l) {
    l.k = concatenate({l.new_cache({kRequests, kKeys - 1, 2, 64}), l.new_cache({kRequests, 1, 2, 64})}, 1);
  };
  for (const auto& [name, edit] : Edits{{"plain", [](Layer&) {}},
                                        {"paged", paged},
                                        {"scaled", scaled},
                                        {"both", [&](Layer& l) { paged(l), scaled(l); }},
                                        {"appended", appended}}) {
    SCOPED_TRACE(name);
    Layer l{.tokens = 2, .cache = E4M3};
    edit(l);
    l.v = columns(l.k, 0, 48);
    EXPECT_EQ(l.steps(), name == std::string("appended") ? "map attention" : "attention");
    EXPECT_TRUE(l.attention().is_latent());
  }
  Layer l;
  l.v = columns(l.k, 16, 48);
  EXPECT_EQ(l.steps(), "attention");
  EXPECT_FALSE(l.attention().is_latent());
}

TEST(Recognize, ScoresInTwoParts) {
  // The second product starts at these columns of the query and the keys.
  const auto steps = [](int64_t of_query, int64_t of_keys, double factor = 1, bool is_one_cache = true) {
    Layer l;
    const auto product = [](const Value& q, const Value& k) {
      return dot_general(q, k, {{0, 2}, {0, 2}, {4}, {3}, F32});
    };
    const Value rotary = product(columns(l.q, of_query, 16), columns(is_one_cache ? l.k : l.v, of_keys, 16)) * factor;
    l.v = columns(l.k, 0, 48);
    const std::string kinds =
        l.steps_for(l.weigh(l.softmax(l.mask(l.scale(rotary + product(columns(l.q, 0, 48), l.v))))));
    EXPECT_TRUE(!kinds.ends_with("attention") || l.attention().is_latent());
    return kinds;
  };
  EXPECT_EQ(steps(48, 48), "attention");
  EXPECT_EQ(steps(8, 48), "map attention");
  EXPECT_THAT(steps(48, 32), kStays);
  EXPECT_THAT(steps(48, 48, 2), kStays);
  EXPECT_THAT(steps(48, 48, 1, false), kStays);
}

TEST(Recognize, UnsignedDifferencesWrap) {
  Layer l;
  l.key = l.graph.iota({U32, {kKeys}}, 0);
  l.visible = l.key - convert(l.position, U32) < 2;
  EXPECT_THAT(l.steps(), kStays);
}

TEST(Recognize, Masks) {
  const auto bias = [](Layer& l) { return select(l.visible, full_like(convert(l.visible, F32), 0), -INFINITY); };
  expect_each(
      {{"mirrored", [](Layer& l) { l.visible = l.position + 1 > l.key; }},
       {"negated", [](Layer& l) { l.visible = ~(l.key - l.position >= 1); }},
       {"wide", [](Layer& l) { l.visible = convert(l.key, S64) <= convert(l.position, S64); }},
       {"twice", [](Layer& l) { l.visible = (l.key < l.length) & l.visible & (l.key >= 0); }},
       {"static", [](Layer& l) { l.visible = l.key < l.token + 30; }},
       {"past the cache", [](Layer& l) { l.visible = l.key < l.token + (kKeys - 1); }},
       {"at most the cache", [](Layer& l) { l.visible = l.key < minimum(l.position + 1, kKeys); }},
       {"or all", [](Layer& l) { l.visible = select(l.position >= kKeys, full_like(l.visible, 1), l.visible); }},
       {"window", [](Layer& l) { l.visible = ~((l.key > l.position) | (l.position - l.key >= 5)); }},
       {"window from 0", [](Layer& l) { l.visible = l.visible & (l.key >= maximum(l.position - 20, 0)); }},
       {"hidden", [](Layer& l) { l.mask = [&](const Value& s) { return select(l.key > l.position, -INFINITY, s); }; }},
       {"added", [&](Layer& l) { l.mask = [&](const Value& s) { return bias(l) + s; }; }},
       {"before the scale", [](Layer& l) { std::swap(l.mask, l.scale); }},
       {"of the exponentials",
        [](Layer& l) {
          l.mask = same;
          l.softmax = [&](const Value& s) { return normalized(exponentials(s) * convert(l.visible, F32)); };
        }}},
      "attention", 3);
  const Edits unmasked{{"none", [](Layer& l) { l.mask = same; }}};
  expect_each(unmasked, "attention");
  expect_each(unmasked, "map attention", 3);  // Tokens that see the same keys become heads.
  expect_each({{"lengths to compute", [](Layer& l) { l.visible = l.key <= l.length; }},
               {"two lengths", [](Layer& l) { l.visible = l.visible & (l.key < l.integers({1, 20, 99})); }}},
              "map attention");
}

TEST(Recognize, LeftPadding) {
  const auto start = [](Layer& l) { return l.integers({-4, 0, 5}); };
  expect_each(
      {{"plain", [&](Layer& l) { l.visible = l.visible & (l.key >= start(l)); }},
       {"negated", [&](Layer& l) { l.visible = l.visible & ~(start(l) > l.key); }},
       {"static", [](Layer& l) { l.visible = l.visible & (l.key > 2); }},
       {"in a window", [&](Layer& l) { l.visible = l.visible & (l.key >= maximum(start(l), l.position - 7)); }}},
      "attention", 3);
  expect_each({{"alone", [&](Layer& l) { l.visible = l.key >= start(l); }}}, "attention");
  expect_each({{"to compute", [&](Layer& l) { l.visible = l.visible & (l.key > start(l)); }},
               {"twice", [&](Layer& l) { l.visible = l.visible & (l.key >= start(l)) & (l.key >= 2); }},
               {"a growing window", [](Layer& l) { l.visible = l.visible & (l.key >= l.length - 6); }}},
              "map attention", 3);
  expect_each({{"of each token", [&](Layer& l) { l.visible = l.visible & (l.key >= start(l) + l.token); }},
               {"of each head", [](Layer& l) { l.visible = l.visible & (l.key >= l.input({S32, {3, 1}}, 0, 5)); }}},
              kStays, 3);
}

TEST(Recognize, PaddedTokens) {
  const auto with_counts = [](bool hides_padding, bool stops_at_length) {
    return [=](Layer& l) {
      l.set_lengths({kKeys, 20, 9});
      const Value count = l.integers({1, 3, 2});
      l.visible = (l.key <= l.length - count + l.token) & (l.key > l.length - count + l.token - 5);
      if (stops_at_length) l.visible = l.visible & (l.key < l.length);
      if (!hides_padding) return;
      l.visible = l.visible & (l.token < count);
      l.finish = [&l, count](const Value& y) { return select(l.token < count, y, 0); };
    };
  };
  expect_each({{"seeing on", with_counts(false, false)}, {"hidden", with_counts(true, true)}}, "map attention", 3);
  expect_each({{"seeing what the last one does", with_counts(false, true)}}, kStays, 3);
}

TEST(Recognize, Rings) {
  const auto ring = [](const std::function<Value(Layer&, const Value& age, const Value& stored)>& visible) {
    return [=](Layer& l) {
      l.set_lengths({7, kKeys + 2, 1000});
      l.visible = visible(l, floor_mod(l.position - l.key), l.length - 1 - floor_mod(l.length - 1 - l.key));
    };
  };
  using V = const Value&;
  expect_each({{"by age", ring([](Layer& l, V age, V) { return age < minimum(l.position + 1, kKeys - 2); })},
               {"written", ring([](Layer& l, V age, V) { return (age < 9) & (l.key <= l.position); })},
               {"by position", ring([](Layer& l, V, V at) { return (at >= 0) & (at <= l.position); })},
               {"padded", ring([](Layer& l, V, V at) {
                  return (at >= maximum(l.integers({-5, 40, 990}), 0)) & (at <= l.position);
                })}},
              "attention", 3);
  expect_each({{"always full", ring([](Layer&, V age, V) { return age < 9; })},
               {"from any start",
                ring([](Layer& l, V, V at) { return (at >= l.integers({-5, 40, 990})) & (at <= l.position); })}},
              "map attention", 3);
  expect_each(
      {{"overwritten keys", ring([](Layer& l, V age, V) { return age < minimum(l.position + 1, kKeys - 1); })},
       {"a smaller ring", ring([](Layer& l, V, V) { return floor_mod(l.position - l.key, kKeys - 1) < 9; })},
       {"a signed remainder", ring([](Layer& l, V, V) { return (l.position - l.key) % kKeys < 9; })},
       {"backwards", ring([](Layer& l, V, V) { return floor_mod(l.position + l.key) < 9; })},
       {"padded slots", ring([](Layer& l, V age, V) { return (age < 9) & (l.key >= 2); })},
       {"a slot too few", ring([](Layer& l, V age, V) { return (age < 9) & (l.key < l.position); })},
       {"two origins", ring([](Layer& l, V age, V) { return (age < 9) & (floor_mod(l.position + 3 - l.key) < 9); })}},
      kStays, 3);
}

TEST(Recognize, Sinks) {
  using V = const Value&;
  const auto with = [](const std::function<Value(V, V)>& softmax, double hidden = -INFINITY) {
    return [=](Layer& l) {
      if (std::isfinite(hidden)) l.set_lengths({0, 2, 30});
      const Value sink = broadcast_to(l.input({F32, {2, 1, 3, 1}}, 1, 4), {kRequests, 2, l.tokens, 3, 1});
      l.mask = [&l, hidden](V s) { return select(l.visible & (l.key > l.position - 7), s, hidden); };
      l.softmax = [=](V s) { return softmax(s, sink); };
    };
  };
  const auto softmax = [](const std::vector<Value>& parts) { return normalized(exponentials(concatenate(parts, 4))); };
  const auto after = [&](V s, V sink) { return columns(softmax({s, sink}), 0, kKeys); };
  const auto added = [](V s, V sink, V top) { return exp(s - top) / (exp(sink - top) + sum_of(exp(s - top))); };
  const auto log_sum_exp = [](V s) { return log(sum_of(exponentials(s))) + max_of(s); };
  expect_each({{"after", with(after)},
               {"with a finite mask", with(after, -1e30)},
               {"before", with([&](V s, V sink) { return columns(softmax({sink * 0.5, s}), 1, kKeys); })},
               {"added", with([&](V s, V sink) { return added(s, sink, max_of(s)); })},
               {"in the maximum", with([&](V s, V sink) { return added(s, sink, maximum(max_of(s), sink)); })},
               {"of 0", with([](V s, V) { return exp(s) / (1 + sum_of(exp(s))); })},
               {"as a share", with([&](V s, V sink) { return normalized(exp(s)) * logistic(log_sum_exp(s) - sink); })}},
              "attention", 3);
  expect_each(
      {{"the wrong columns", with([&](V s, V sink) { return columns(softmax({s, sink}), 1, kKeys); })},
       {"two", with([&](V s, V sink) { return columns(softmax({s, sink, sink}), 0, kKeys); })},
       {"of the scores", with([&](V s, V) { return after(s, max_of(s)); })},
       {"not shifted", with([](V s, V sink) { return exponentials(s) / (exp(sink) + sum_of(exponentials(s))); })},
       {"subtracted", with([](V s, V sink) { return exp(s) / (sum_of(exp(s)) - exp(sink - 9)); })},
       {"its own share", with([&](V s, V sink) { return normalized(exp(s)) * logistic(sink - log_sum_exp(s)); })}},
      kStays, 3);
}

TEST(Recognize, AFiniteMaskThatHidesEveryKeyAveragesTheValues) {
  const auto with_empty_requests = [](const std::function<Value(Layer&, const Value&)>& mask) {
    return [=](Layer& l) {
      for (const auto& [request, length] : {std::pair{0, 0}, {2, -3}}) l.inputs.at(3).set(request, length);
      l.mask = [=, &l](const Value& s) { return mask(l, s); };
    };
  };
  const Edits edits{
      {"selected", with_empty_requests([](Layer& l, const Value& s) { return select(l.visible, s, -1e30); })},
      {"arithmetic",
       with_empty_requests([](Layer& l, const Value& s) { return s - (1 - convert(l.visible, F32)) * 3e38; })}};
  expect_each(edits, testing::EndsWith("map attention"));
  expect_each(edits, kStays, 3);
  const auto seeing = [&](const std::function<Value(Layer&)>& visible) {
    return with_empty_requests([=](Layer& l, const Value& s) { return select(visible(l), s, -1e30); });
  };
  expect_each({{"window", seeing([](Layer& l) { return l.visible & (l.key > l.position - 5); })},
               {"past the cache", seeing([](Layer& l) { return (l.key < l.length + 50) & (l.key >= l.length + 48); })},
               {"padding", seeing([](Layer& l) { return l.visible & (l.key >= l.integers({-2, kKeys, 0})); })},
               {"padding alone", seeing([](Layer& l) { return l.key >= l.integers({-2, kKeys, 7}); })},
               {"ring", seeing([](Layer& l) { return floor_mod(l.position - l.key) < minimum(l.length, 5); })}},
              "map attention");
  expect_each({{"a hidden request", seeing([](Layer& l) { return (l.key < 9) & (l.length > 0); })},
               {"two masks", with_empty_requests([](Layer& l, const Value& s) {
                  return select(l.visible, select(l.key < l.length + 2, s, -1e32), -1e30);
                })}},
              kStays);
  expect_each(
      {{"static", [](Layer& l) { l.mask = [&](const Value& s) { return select(l.key < l.token + 30, s, -1e30); }; }}},
      "attention", 3);
}

TEST(Recognize, OtherMasksStay) {
  expect_each(
      {{"the keys after", [](Layer& l) { l.visible = l.key >= l.position; }},
       {"the first key too", [](Layer& l) { l.visible = l.visible & ((l.key > l.position - 4) | (l.key < 1)); }},
       {"or all, too soon", [](Layer& l) { l.visible = l.visible | (l.position >= kKeys - 2); }},
       {"every other key", [](Layer& l) { l.visible = l.visible & equal(l.key % 2, 0); }},
       {"two keys to a token", [](Layer& l) { l.visible = l.key < l.length - 2 * l.token; }},
       {"positions that wrap", [](Layer& l) { l.visible = convert(l.key * 4, S8) <= convert(l.position, S8); }},
       {"a length to a token", [](Layer& l) { l.visible = l.key < l.input({S32, {3, 1, 1}}, 1, kKeys); }},
       {"a mild penalty", [](Layer& l) { l.mask = [&](const Value& s) { return select(l.visible, s, -3); }; }},
       {"a heavy penalty", [](Layer& l) { l.mask = [&](const Value& s) { return select(l.visible, s, -1e9); }; }},
       {"a bias", [](Layer& l) { l.scale = [&](const Value& s) { return s * 0.125 + l.new_scale({kKeys}); }; }},
       {"under the cap", [](Layer& l) { l.softmax = [](const Value& s) { return normalized(exp(2 * tanh(s))); }; }},
       {"only after the sum",
        [](Layer& l) {
          l.mask = same;
          l.softmax = [&](const Value& s) { return select(l.visible, normalized(exponentials(s)), 0); };
        }}},
      kStays, 3);
}

TEST(Recognize, Scales) {
  const auto scaled = [](const Value& x, const Value& scale) { return convert(x, BF16) * convert(scale, BF16); };
  expect_each(
      {{"of the query", [](Layer& l) { l.q = l.q / 8, l.scale = same; }},
       {"negative", [](Layer& l) { l.scale = [](const Value& s) { return -s / 7; }; }},
       {"of the caches", [&](Layer& l) { l.k = scaled(l.k, l.new_scale()), l.v = scaled(l.v, l.new_scale({2, 1})); }},
       {"of the products",
        [](Layer& l) {
          l.scale = [&](const Value& s) { return s * (l.new_scale({kRequests, 2, 1, 1, 1}) * 0.125); };
          l.finish = [&](const Value& y) { return l.new_scale() * y * 0.5; };
        }},
       {"soft cap", [](Layer& l) { l.scale = [](const Value& s) { return -2 * tanh(s / 16); }; }}},
      "attention", 1, E4M3);
  expect_each({{"of each query head", [&](Layer& l) { l.q = scaled(l.q, l.new_scale({3, 1})); }}}, "map attention");
  expect_each(
      {{"of each dimension", [](Layer& l) { l.finish = [&](const Value& y) { return y * l.new_scale({64}); }; }}},
      "attention");
  expect_each({{"of each key", [&](Layer& l) { l.k = scaled(l.k, l.new_scale({kKeys, 1, 1})); }},
               {"of each row of scores",
                [](Layer& l) { l.scale = [&](const Value& s) { return s / 8 * l.new_scale({3, 1}); }; }}},
              kStays, 1, E4M3);
}

TEST(Recognize, Softmaxes) {
  const auto with = [](const Change& softmax) { return [=](Layer& l) { l.softmax = softmax; }; };
  expect_each({{"no maximum", with([](const Value& s) { return normalized(exp(s)); })},
               {"in 16 bits", with([](const Value& s) { return normalized(exponentials(convert(s, BF16))); })},
               {"reciprocal", with([](const Value& s) { return 1 / sum_of(exponentials(s)) * exponentials(s); })},
               {"logarithm", with([](const Value& s) { return exp(s - (max_of(s) + log(sum_of(exponentials(s))))); })},
               {"after the matmul",
                [](Layer& l) {
                  l.softmax = exponentials;
                  l.finish = [&](const Value& y) { return y / sum_of(exponentials(l.mask(l.scale(l.scores())))); };
                }}},
              "attention");
  expect_each(
      {{"no sum", with(exponentials)},
       {"one more in the sum", with([](const Value& s) { return exponentials(s) / (1 + sum_of(exponentials(s))); })},
       {"two shifts", with([](const Value& s) { return exponentials(s) / sum_of(exp(s)); })},
       {"two temperatures", with([](const Value& s) { return exp(s) / sum_of(exp(s / 2)); })},
       {"over the heads too", with([](const Value& s) { return exp(s) / reduce_sum(exp(s), {3, 4}, true); })},
       {"of another head", with([](const Value& s) { return exp(s) / reverse(sum_of(exp(s)), {3}); })},
       {"rounded to 8 bits", with([](const Value& s) { return convert(normalized(exponentials(s)), E4M3); })}},
      kStays);
}

TEST(Recognize, WhatNeedsTheScoresOrAllOfF32Stays) {
  expect_each({{"probabilities", [](Layer& l) { l.graph.output(l.softmax(l.mask(l.scale(l.scores())))); }},
               {"scores", [](Layer& l) { l.graph.output(max_of(l.scores())); }}},
              kStays);
  Layer l;
  l.q = convert(l.q, F32);
  EXPECT_THAT(l.steps_for(l.weigh(l.softmax(l.mask(l.scale(l.scores()))))), kStays);
}

TEST(Recognize, GatheredCaches) {
  // Some entries are out of range. `order` puts the dimensions of the gathered pages in NHD order.
  const auto gather = [](Layer& l, const Shape& pool, const Shape& table, int64_t axis, const Axes& order,
                         bool is_shared = true) {
    const auto new_table = [&] { return l.input({S32, table}, -1, static_cast<double>(pool[axis])); };
    const auto read = [&](const Value& pages) {
      return reshape(transpose(take(l.new_cache(pool), pages, axis), order), {kRequests, kKeys, 2, 64});
    };
    const Value pages = new_table();
    l.k = read(pages);
    l.v = read(is_shared ? pages : new_table());
  };
  expect_each({{"slots", [&](Layer& l) { gather(l, {5, kKeys, 2, 64}, {kRequests}, 0, {0, 1, 2, 3}); }},
               {"NHD", [&](Layer& l) { gather(l, {11, 16, 2, 64}, {kRequests, 3}, 0, {0, 1, 2, 3, 4}); }},
               {"HND", [&](Layer& l) { gather(l, {11, 2, 16, 64}, {kRequests, 3}, 0, {0, 1, 3, 2, 4}); }},
               {"heads first", [&](Layer& l) { gather(l, {2, 11, 16, 64}, {3, kRequests}, 1, {2, 1, 3, 0, 4}); }}},
              "attention", 2, E4M3);
  const auto is_copied = testing::EndsWith("map attention");
  expect_each(
      {{"small pages", [&](Layer& l) { gather(l, {11, 8, 2, 64}, {kRequests, 6}, 0, {0, 1, 2, 3, 4}); }},
       {"interleaved", [&](Layer& l) { gather(l, {11, 16, 2, 64}, {kRequests, 3}, 0, {0, 2, 1, 3, 4}); }},
       {"two tables", [&](Layer& l) { gather(l, {11, 16, 2, 64}, {kRequests, 3}, 0, {0, 1, 2, 3, 4}, false); }}},
      is_copied);
}

}  // namespace
}  // namespace fusemm::passes
