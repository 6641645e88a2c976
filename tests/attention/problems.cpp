#include "tests/attention/problems.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "host/attention.h"
#include "support/text.h"
#include "tests/support/seeds.h"
#include "tests/support/tensors.h"

namespace fusemm::attention_test {
namespace {

using enum CacheLayout;

constexpr int64_t kSparePages = 3;
constexpr std::array kWild{-1.0, double{INT32_MAX}, double{INT32_MIN}, 1e6};

// A problem's sizes, with their defaults filled in.
struct Sizes {
  explicit Sizes(const Problem& problem) : requests(std::ssize(problem.lengths)) {
    const auto longest = static_cast<int64_t>(std::ranges::max(problem.lengths));
    const int64_t room = problem.capacity != 0 ? problem.capacity : longest;
    page_size = problem.page_size != 0 ? problem.page_size : room;
    width = ceil_div(room, page_size);
    for (const double length : problem.lengths) {
      lengths.push_back(std::clamp<int64_t>(static_cast<int64_t>(length), 0, width * page_size));
      pages += ceil_div(lengths.back(), page_size);
    }
    has_table = problem.page_size != 0 || problem.has_slots;
    pages = !has_table ? requests : problem.pages != 0 ? problem.pages : pages + kSparePages;
  }

  int64_t requests, page_size = 0, width = 0, pages = 0;
  bool has_table = false;
  std::vector<int64_t> lengths;
};

std::vector<double> table_of(const Problem& problem, const Sizes& sizes) {
  const std::vector<int64_t> order = host::sample_pages(sizes.pages, sizes.pages);
  std::vector<double> table;
  int64_t used = 0;
  for (int64_t request = 0; request < sizes.requests; ++request) {
    for (int64_t i = 0; i < sizes.width; ++i) {
      const bool is_used = i * sizes.page_size < sizes.lengths[request];
      const bool is_wild = !is_used || (problem.has_wild_pages && table.size() % 3 == 1);
      table.push_back(!sizes.has_table ? request : is_wild ? kWild[table.size() % kWild.size()] : order[used++]);
    }
  }
  return table;
}

// Of a request's keys, the numbers from the first that any of its tokens sees up to the last.
std::pair<int64_t, int64_t> seen_keys(const Problem& problem, const Sizes& sizes, int64_t request) {
  const auto length = static_cast<int64_t>(problem.lengths[request]);
  const int64_t end = problem.is_ring ? length : sizes.lengths[request];
  int64_t tokens = problem.tokens;
  if (const std::vector<double>& starts = problem.query_starts; !starts.empty() && std::ranges::is_sorted(starts)) {
    tokens = std::min(tokens, static_cast<int64_t>(starts[request + 1] - starts[request]));
  }
  return {
      std::max({problem.window == 0 ? 0 : length - (tokens - 1) - problem.window, end - sizes.width * sizes.page_size,
                problem.starts.empty() ? 0 : static_cast<int64_t>(problem.starts[request]), int64_t{0}}),
      tokens == 0 ? 0 : end};
}

// Heads are windows into one short run of random numbers, so that a long cache costs only its copying.
Tensor cache_of(const TensorType& type, const Problem& problem, const Sizes& sizes, const std::vector<double>& table,
                int seed) {
  constexpr int64_t kStarts = 8191;
  const int64_t head_size = type.shape.back();
  const Tensor numbers = Tensor::random({type.dtype, {kStarts + head_size}}, seed);
  const int64_t bytes = bits_of(type.dtype) / 8;
  Tensor cache(type);
  std::memset(cache.bytes().data(), 0xff, cache.bytes().size());
  std::minstd_rand random(seed);
  for (int64_t request = 0; request < sizes.requests; ++request) {
    const auto [first, end] = seen_keys(problem, sizes, request);
    for (int64_t number = first; number < end; ++number) {
      const int64_t at = number % (sizes.width * sizes.page_size);
      const auto entry = static_cast<int64_t>(table[request * sizes.width + at / sizes.page_size]);
      const int64_t page = std::clamp<int64_t>(entry, 0, sizes.pages - 1);
      const int64_t key = at % sizes.page_size;
      for (int64_t head = 0; head < problem.kv_heads; ++head) {
        const int64_t row = problem.layout == NHD ? key * problem.kv_heads + head : head * sizes.page_size + key;
        std::memcpy(&cache.bytes()[(page * sizes.page_size * problem.kv_heads + row) * head_size * bytes],
                    &numbers.bytes()[random() % kStarts * bytes], head_size * bytes);
      }
    }
  }
  return cache;
}

std::string name_of(const Problem& p, const Sizes& sizes) {
  return format("{} x {} D={} Dv={} Hkv={} G={} T={} B={} pages={}x{} of {}{} window={} cap={} first length {}",
                name_of(p.query), name_of(p.cache), p.head_size, p.value_size, p.kv_heads, p.group, p.tokens,
                sizes.requests, sizes.width, sizes.page_size, sizes.pages, p.layout == HND ? " HND" : "", p.window,
                p.soft_cap, p.lengths[0]);
}

std::vector<double> short_lengths(int count, int longest) {
  std::minstd_rand random;
  std::vector<double> lengths(count);
  for (double& length : lengths) length = static_cast<double>(random() % (longest + 1));
  return lengths;
}

}  // namespace

Graph graph_of(const Problem& problem) {
  const Sizes sizes(problem);
  Graph graph;
  Shape heads{sizes.requests, problem.tokens, problem.kv_heads * problem.group, problem.head_size};
  if (problem.packed_tokens != 0) heads[0] = problem.packed_tokens;
  if (problem.packed_tokens != 0 || problem.tokens == 1) heads.erase(heads.begin() + 1);
  Shape cache{sizes.pages, sizes.page_size, problem.kv_heads, problem.head_size};
  if (problem.layout == HND) std::swap(cache[1], cache[2]);
  const Value query = graph.parameter({problem.query, heads});
  const Value keys = graph.parameter({problem.cache, cache});
  cache.back() = problem.value_size;
  Value values = graph.parameter({problem.cache, cache});
  if (problem.is_latent) values = slice(keys, Shape(4, 0), cache);
  AttentionOptions options{.lengths = graph.parameter({S32, {sizes.requests}}),
                           .layout = problem.layout,
                           .window = problem.window,
                           .soft_cap = problem.soft_cap,
                           .result_type = problem.result,
                           .ring = problem.is_ring};
  if (problem.has_slots) options.slots = graph.parameter({S32, {sizes.requests}});
  if (problem.page_size != 0) options.page_table = graph.parameter({S32, {sizes.requests, sizes.width}});
  if (problem.query_size != 1) options.scale = 1 / (problem.query_size * std::sqrt(problem.head_size));
  if (problem.scale_rank) {
    Shape shape{sizes.requests, problem.kv_heads};
    shape.erase(shape.begin(), shape.end() - *problem.scale_rank);
    options.query_scale = graph.parameter({BF16, shape});
    options.key_scale = graph.parameter({F32, shape});
    options.value_scale = graph.parameter({F16, shape});
  }
  if (!problem.starts.empty()) options.starts = graph.parameter({S32, {sizes.requests}});
  if (problem.packed_tokens != 0) {
    options.query_starts = graph.parameter({S32, {sizes.requests + 1}});
    options.max_tokens = problem.tokens;
  }
  if (problem.has_sinks) options.sinks = graph.parameter({F32, {problem.kv_heads * problem.group}});
  const AttentionResult result = decode_attention_with_log_sum_exp(query, keys, values, options);
  graph.output(result.output);
  if (problem.has_log_sum_exp) graph.output(result.log_sum_exp);
  return graph;
}

test::Case case_of(const Problem& problem) {
  const Sizes sizes(problem);
  test::Case made{.name = name_of(problem, sizes), .graph = graph_of(problem), .most_steps = 1};
  const std::vector<TensorType> types = made.graph.parameter_types();
  const std::vector<double> table = table_of(problem, sizes);
  made.inputs.push_back(Tensor::random(types[Query], 1, 2 * problem.query_size));
  made.inputs.push_back(cache_of(types[Keys], problem, sizes, table, 2));
  made.inputs.push_back(cache_of(types[Values], problem, sizes, table, 3));
  made.inputs.emplace_back(types[Lengths], problem.lengths);
  if (sizes.has_table) made.inputs.emplace_back(types[Pages], table);
  const auto next = [&] { return types[made.inputs.size()]; };
  for (int i = 0; problem.scale_rank && i < 3; ++i)
    made.inputs.push_back(test::uniform(next(), made.inputs.size(), 0.5, 1.5));
  for (const std::vector<double>& numbers : {problem.starts, problem.query_starts}) {
    if (!numbers.empty()) made.inputs.emplace_back(next(), numbers);
  }
  if (problem.has_sinks) made.inputs.emplace_back(test::uniform(next(), 1, 0, 9)).set(0, -HUGE_VAL);
  return made;
}

std::vector<Problem> types_and_head_sizes() {
  const std::vector<double> lengths{700, 1, 0, 129};
  return {
      {.lengths = lengths},
      {.query = F16, .cache = F16, .lengths = lengths, .has_log_sum_exp = true},
      {.cache = E4M3, .lengths = lengths, .scale_rank = 0},
      {.head_size = 256, .group = 3, .tokens = 2, .lengths = lengths, .result = F32},
      {E4M3, E4M3, 256, 2, 8, 2, lengths, /*capacity=*/701},
      {.query = E4M3, .cache = F16, .head_size = 64, .lengths = lengths, .scale_rank = 1, .result = BF16},
  };
}

std::vector<Problem> head_ratios_and_tokens() {
  const std::vector<double> lengths{260, 3, 0, 66};
  return {
      {.kv_heads = 5, .group = 1, .lengths = lengths},
      {.cache = E4M3, .kv_heads = 3, .group = 3, .lengths = lengths, .scale_rank = 2},
      {.group = 1, .tokens = 8, .lengths = lengths, .has_log_sum_exp = true},
      {.head_size = 64, .group = 40, .lengths = lengths},
      {.kv_heads = 1, .group = 128, .lengths = lengths},
      {.kv_heads = 2, .group = 40, .tokens = 7, .lengths = {130, 4}, .page_size = 32, .has_log_sum_exp = true},
      {.cache = E4M3, .kv_heads = 1, .group = 128, .tokens = 3, .lengths = lengths, .scale_rank = 0},
      {.query = F16, .cache = F16, .head_size = 256, .kv_heads = 1, .group = 40, .tokens = 2, .lengths = lengths},
  };
}

std::vector<Problem> pages_and_slots() {
  const std::vector<double> lengths{769, 16, 0, 257, 48};
  return {
      {.lengths = lengths, .page_size = 16},
      {.lengths = lengths, .page_size = 48, .layout = HND},
      {.lengths = lengths, .page_size = 256, .layout = HND, .has_log_sum_exp = true},
      {.cache = E4M3, .lengths = lengths, .page_size = 16, .layout = HND, .scale_rank = 1},
      {.cache = E4M3, .lengths = lengths, .page_size = 80},
      {.cache = E4M3, .lengths = lengths, .page_size = 256},
      {.query = F16, .cache = F16, .lengths = lengths, .page_size = 64},
      {.lengths = lengths, .capacity = 771, .has_slots = true},
      {.cache = E4M3, .lengths = lengths, .has_slots = true, .layout = HND},
  };
}

std::vector<Problem> windows_and_caps() {
  const std::vector<double> lengths{1000, 2, 0, 101, 333};
  return {
      {.lengths = lengths, .window = 1},
      {.group = 2, .tokens = 4, .lengths = lengths, .page_size = 16, .window = 100, .has_log_sum_exp = true},
      {.cache = E4M3, .group = 1, .tokens = 8, .lengths = lengths, .window = 3},
      {.cache = E4M3, .lengths = lengths, .page_size = 128, .window = 700},
      {.lengths = lengths, .window = int64_t{1} << 40},
      {.kv_heads = 1, .group = 64, .tokens = 4, .lengths = lengths, .window = 65},
      {.query = E4M3, .lengths = lengths, .soft_cap = 3, .scale_rank = 2, .has_log_sum_exp = true},
      {.query = F16, .cache = E4M3, .head_size = 64, .tokens = 3, .lengths = lengths, .window = 200, .soft_cap = 50},
      {.query = F16, .cache = F16, .head_size = 64, .lengths = lengths, .page_size = 32, .soft_cap = 1.5},
  };
}

std::vector<Problem> ragged_lengths() {
  std::vector<double> one_long = short_lengths(40, 20);
  one_long[17] = 9001;
  return {
      {.kv_heads = 1, .group = 3, .lengths = short_lengths(700, 40), .page_size = 16, .has_log_sum_exp = true},
      {.cache = E4M3, .group = 1, .tokens = 2, .lengths = short_lengths(300, 33)},
      {.group = 4, .lengths = one_long, .page_size = 64, .has_log_sum_exp = true},
      {.cache = E4M3, .group = 4, .lengths = one_long, .page_size = 16},
      {.lengths = {0, 0, 0}, .capacity = 64, .has_log_sum_exp = true},
      {.kv_heads = 1, .lengths = {1}},
      {.kv_heads = 1, .group = 128, .lengths = {0, 1500, 1}, .page_size = 128, .has_log_sum_exp = true},
  };
}

std::vector<Problem> hostile_inputs() {
  const std::vector<double> wild{-1, INT32_MAX, 200, INT32_MIN, 321, 1e6};
  return {
      {.lengths = wild, .capacity = 320, .page_size = 32, .has_wild_pages = true, .has_log_sum_exp = true},
      {.cache = E4M3, .group = 2, .tokens = 4, .lengths = wild, .capacity = 320, .page_size = 16, .window = 90},
      {.cache = E4M3, .lengths = wild, .capacity = 300, .has_slots = true, .has_wild_pages = true},
      {.lengths = wild, .capacity = 77},
      // Both lie far outside the range of f16.
      {.cache = E4M3, .lengths = {300, 5}, .query_size = 1e12, .has_log_sum_exp = true},
      {.cache = E4M3, .lengths = {300, 5}, .query_size = 1e-12},
  };
}

std::vector<Problem> odd_head_sizes() {
  const std::vector<double> lengths{500, 1, 0, 129};
  return {
      {.head_size = 80, .lengths = lengths, .has_log_sum_exp = true},
      {.head_size = 16, .group = 40, .tokens = 2, .lengths = lengths, .page_size = 16},
      {.cache = E4M3, .head_size = 112, .group = 5, .tokens = 16, .lengths = lengths, .scale_rank = 1},
      {.head_size = 192, .group = 4, .lengths = lengths, .page_size = 32, .value_size = 128},
      {.query = F16, .cache = F16, .head_size = 48, .kv_heads = 1, .group = 130, .lengths = lengths, .value_size = 208},
      {.cache = E4M3, .head_size = 240, .lengths = lengths, .page_size = 512, .value_size = 48},
  };
}

std::vector<Problem> latent_caches() {
  std::vector<Problem> problems{
      {.group = 16, .lengths = {700, 1, 0, 129}, .page_size = 64, .has_log_sum_exp = true},
      {.group = 128, .lengths = {333, 70}, .page_size = 16},
      {.query = F16, .cache = F16, .group = 20, .tokens = 2, .lengths = {1100}},
      {.cache = E4M3, .group = 64, .lengths = {300, 65}, .page_size = 64, .scale_rank = 0},
      {.query = E4M3, .cache = E4M3, .group = 16, .tokens = 3, .lengths = {300, 2}, .page_size = 128, .window = 99},
  };
  for (Problem& problem : problems) {
    problem.kv_heads = 1;
    problem.head_size = 576;
    problem.value_size = 512;
    problem.is_latent = true;
  }
  problems.push_back({.head_size = 320, .lengths = {200, 90}, .value_size = 256, .is_latent = true});
  problems.push_back({.head_size = 512, .kv_heads = 1, .lengths = {200, 90}});
  return problems;
}

std::vector<Problem> padding_rings_and_sinks() {
  const std::vector<double> lengths{1000, 200, 0, 101, 333, 257}, starts{37, 199, 5, 101, -9, INT32_MAX};
  const std::vector<double> wrapped{1000, 200, 0, 256, 257, INT32_MAX, 512, 515};
  return {
      {.lengths = lengths, .has_log_sum_exp = true, .starts = starts},
      {.cache = E4M3, .tokens = 4, .lengths = lengths, .page_size = 16, .window = 300, .starts = starts},
      {.head_size = 64,
       .lengths = lengths,
       .window = 128,
       .has_log_sum_exp = true,
       .starts = starts,
       .has_sinks = true},
      {.cache = E4M3, .group = 40, .tokens = 2, .lengths = lengths, .scale_rank = 2, .has_sinks = true},
      {.lengths = wrapped, .capacity = 256, .page_size = 32, .has_log_sum_exp = true, .is_ring = true},
      {.lengths = wrapped, .capacity = 251, .window = 100, .is_ring = true},
      {.cache = E4M3, .tokens = 9, .lengths = wrapped, .capacity = 135, .window = 128, .is_ring = true},
      {.tokens = 9, .lengths = lengths, .capacity = 90, .starts = {950, 199, 5, 101, -9, 0}, .is_ring = true},
  };
}

std::vector<Problem> packed_tokens() {
  const std::vector<double> lengths{700, 3, 50, 129, 0};
  std::vector<double> many{0};
  for (const double count : short_lengths(70, 4)) many.push_back(many.back() + count);
  return {
      {.tokens = 16,
       .lengths = lengths,
       .page_size = 16,
       .has_log_sum_exp = true,
       .query_starts = {0, 16, 21, 21, 22, 24},
       .packed_tokens = 24},
      // Tokens before the first request, after the last, and past the most that one may have.
      {.cache = E4M3,
       .group = 3,
       .tokens = 4,
       .lengths = lengths,
       .window = 40,
       .scale_rank = 1,
       .has_sinks = true,
       .query_starts = {2, 3, 9, 9, 13, 15},
       .packed_tokens = 19},
      {.tokens = 16,
       .lengths = lengths,
       .page_size = 16,
       .has_log_sum_exp = true,
       .query_starts = {INT32_MIN, 9, 4, 12, INT32_MAX, 3},
       .packed_tokens = 24},
      {.group = 2,
       .tokens = 4,
       .lengths = short_lengths(70, 90),
       .query_starts = many,
       .packed_tokens = static_cast<int64_t>(many.back())},
  };
}

Problem random_problem(int seed) {
  test::Dice dice(seed);
  Problem p;
  p.cache = dice.pick({BF16, BF16, E4M3, E4M3, F16});
  p.query = p.cache == E4M3 ? dice.pick({BF16, F16, E4M3}) : p.cache;
  p.head_size = dice.one_in(2) ? dice.pick({64, 128, 256}) : 16 * (1 + dice.below(16));
  p.value_size = dice.one_in(4) ? 16 * (1 + dice.below(16)) : p.head_size;
  if (dice.one_in(8)) {
    p.value_size = dice.pick({128, 384, 512});
    p.head_size = p.value_size + 16 * (1 + dice.below(4));
    p.is_latent = true;
  }
  p.kv_heads = p.is_latent ? 1 : 1 + dice.below(3);
  p.group = 1 + dice.below(dice.pick({8, 40, 140}));
  p.tokens = dice.one_in(2) ? 1 : 1 + dice.below(p.group > 40 ? 3 : 16);
  p.lengths.resize(1 + dice.below(5));
  for (double& length : p.lengths) length = static_cast<double>(dice.below(dice.pick({3, 200, 200, 2000})));
  p.lengths[0] += 1;
  p.page_size = dice.pick({0, 16, 32, 48, 64, 128, 256});
  p.has_slots = p.page_size == 0 && dice.one_in(2);
  p.layout = dice.pick({NHD, HND});
  p.window = dice.one_in(3) ? 1 + dice.below(400) : 0;
  p.soft_cap = dice.one_in(5) ? 20 : 0;
  if (dice.one_in(3)) p.scale_rank = static_cast<int>(dice.below(3));
  p.has_log_sum_exp = dice.one_in(2);
  p.has_sinks = dice.one_in(5);
  if (dice.one_in(5)) {
    for (std::size_t i = 0; i < p.lengths.size(); ++i) p.starts.push_back(static_cast<double>(dice.below(150)));
  }
  if (dice.one_in(6)) {
    p.is_ring = true;
    p.capacity = 16 + dice.below(300);
  }
  if (p.tokens > 1 && dice.one_in(3)) {
    p.query_starts = {0};
    for (std::size_t i = 0; i < p.lengths.size(); ++i)
      p.query_starts.push_back(p.query_starts.back() + static_cast<double>(dice.below(p.tokens + 1)));
    p.packed_tokens = static_cast<int64_t>(p.query_starts.back()) + 1;
    if (p.scale_rank == 2) p.scale_rank = 1;  // Such values have no scale for each request.
  }
  return p;
}

}  // namespace fusemm::attention_test
