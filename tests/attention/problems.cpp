#include "tests/attention/problems.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "host/attention.h"
#include "support/text.h"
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

// Heads are windows into one short run of random numbers, so that a long cache costs only its copying.
Tensor cache_of(const TensorType& type, const Problem& problem, const Sizes& sizes, const std::vector<double>& table,
                int seed) {
  constexpr int64_t kStarts = 8191;
  const Tensor numbers = Tensor::random({type.dtype, {kStarts + problem.head_size}}, seed);
  const int64_t bytes = bits_of(type.dtype) / 8;
  Tensor cache(type);
  std::memset(cache.bytes().data(), 0xff, cache.bytes().size());
  std::minstd_rand random(seed);
  for (int64_t request = 0; request < sizes.requests; ++request) {
    const int64_t length = sizes.lengths[request];
    const int64_t first = problem.window == 0 ? 0 : length - (problem.tokens - 1) - problem.window;
    for (int64_t at = std::max<int64_t>(first, 0); at < length; ++at) {
      const auto entry = static_cast<int64_t>(table[request * sizes.width + at / sizes.page_size]);
      const int64_t page = std::clamp<int64_t>(entry, 0, sizes.pages - 1);
      const int64_t key = at % sizes.page_size;
      for (int64_t head = 0; head < problem.kv_heads; ++head) {
        const int64_t row = problem.layout == NHD ? key * problem.kv_heads + head : head * sizes.page_size + key;
        std::memcpy(&cache.bytes()[(page * sizes.page_size * problem.kv_heads + row) * problem.head_size * bytes],
                    &numbers.bytes()[random() % kStarts * bytes], problem.head_size * bytes);
      }
    }
  }
  return cache;
}

std::string name_of(const Problem& p, const Sizes& sizes) {
  return format("{} x {} D={} Hkv={} G={} T={} B={} pages={}x{} of {}{} window={} cap={} first length {}",
                name_of(p.query), name_of(p.cache), p.head_size, p.kv_heads, p.group, p.tokens, sizes.requests,
                sizes.width, sizes.page_size, sizes.pages, p.layout == HND ? " HND" : "", p.window, p.soft_cap,
                p.lengths[0]);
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
  if (problem.tokens == 1) heads.erase(heads.begin() + 1);
  Shape cache{sizes.pages, sizes.page_size, problem.kv_heads, problem.head_size};
  if (problem.layout == HND) std::swap(cache[1], cache[2]);
  const Value query = graph.parameter({problem.query, heads});
  const Value keys = graph.parameter({problem.cache, cache});
  const Value values = graph.parameter({problem.cache, cache});
  AttentionOptions options{.lengths = graph.parameter({S32, {sizes.requests}}),
                           .layout = problem.layout,
                           .window = problem.window,
                           .soft_cap = problem.soft_cap,
                           .result_type = problem.result};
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
  for (std::size_t i = made.inputs.size(); i < types.size(); ++i) {
    made.inputs.push_back(test::uniform(types[i], i, 0.5, 1.5));
  }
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

}  // namespace fusemm::attention_test
