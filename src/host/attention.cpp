#include "host/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <random>

#include "host/matmul.h"
#include "support/parallel.h"

namespace fusemm::host {
namespace {

constexpr int64_t kKeysPerTask = 4096;
constexpr double kNoScore = -std::numeric_limits<double>::infinity();
// Heads are padded with zeros to a multiple of it, since the compiler turns loops of this length into vector
// instructions.
constexpr std::size_t kWidth = 8;

double dot(std::span<const Lane> x, std::span<const Lane> y) {
  std::array<double, kWidth> accumulators{};
  for (std::size_t first = 0; first < x.size(); first += kWidth) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kWidth; ++i) accumulators[i] += x[first + i].real * y[first + i].real;
  }
  return std::accumulate(accumulators.begin(), accumulators.end(), 0.0);
}

// One query's accumulators over some of its keys, with weights of exp(score - peak).
struct Softmax {
  double peak = kNoScore, total = 0;
  std::vector<Lane> accumulators;

  // Takes in more keys, whose own weights are relative to `other_peak`.
  void add(double other_peak, double other_total, std::span<const Lane> other_accumulators) {
    if (other_peak > peak) {
      const double shrink = std::exp(peak - other_peak);
      total *= shrink;
      for (Lane& sum : accumulators) sum.real *= shrink;
      peak = other_peak;
    }
    const double weight = other_peak == peak && peak == kNoScore ? 1 : std::exp(other_peak - peak);
    total += weight * other_total;
    for (std::size_t first = 0; first < other_accumulators.size(); first += kWidth) {
      std::array<double, kWidth> terms{};
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kWidth; ++i) terms[i] = weight * other_accumulators[first + i].real;
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kWidth; ++i) accumulators[first + i].real += terms[i];
    }
  }
};

std::vector<Lane> padded_head(int64_t size) {
  return std::vector<Lane>(ceil_div(size, kWidth) * kWidth, Lane{.real = 0});
}

struct Request {
  int64_t index = 0;
  int64_t batch = 0, first_token = 0, tokens = 0;  // Its part of the query.
  int64_t length = 0;
  int64_t begin = 0, end = 0;  // The keys that it has.
};

// The keys [begin, end) of one KV head, for all the queries that use it.
struct Task {
  Request request;
  int64_t kv_head = 0, begin = 0, end = 0;
  std::vector<Softmax> queries;  // By token, then by head.
};

double product_of(const std::vector<Attending::Factor>& factors, int64_t request, int64_t kv_head) {
  double product = 1;
  for (const Attending::Factor& factor : factors) product *= factor(request, kv_head);
  return product;
}

class Attender {
 public:
  explicit Attender(const Attending& attending) : a_(attending) {}

  // Each KV head of each request has at least one, and its first is listed in `firsts`.
  std::vector<Task> tasks(std::vector<std::size_t>& firsts) const {
    std::vector<Task> tasks;
    for (const Request& request : requests()) {
      for (int64_t kv_head = 0; kv_head < a_.kv_heads; ++kv_head) {
        firsts.push_back(tasks.size());
        int64_t begin = first_seen(request, 0);
        do {
          tasks.push_back({request, kv_head, begin, std::min(begin + kKeysPerTask, request.end)});
          begin += kKeysPerTask;
        } while (begin < request.end);
      }
    }
    return tasks;
  }

  void run(Task& task) const {
    const Request& request = task.request;
    const int64_t count = request.tokens * a_.group;
    std::vector<Lane> key = padded_head(a_.qk_size), value = padded_head(a_.values ? a_.v_size : 0);
    task.queries.assign(count, {.accumulators = padded_head(a_.v_size)});
    std::vector<std::vector<Lane>> queries(count, key);
    for (int64_t i = 0; i < count; ++i)
      a_.query(request.batch, row_of(task, i), std::span(queries[i]).first(a_.qk_size));
    if (task.begin >= task.end) return;
    const double scale = a_.params.scale * product_of(a_.score_factors, request.index, task.kv_head);
    const double cap = a_.params.soft_cap;

    for (int64_t at = task.begin; at < task.end; ++at) {
      const auto [position, slot] = std::div(at % a_.capacity(), a_.page_size);
      const int64_t page =
          a_.page ? std::clamp<int64_t>(a_.page(request.index, position), 0, a_.pages - 1) : request.index;
      const int64_t row = slot * a_.kv_heads + task.kv_head;
      a_.keys(page, row, std::span(key).first(a_.qk_size));
      if (a_.values) a_.values(page, row, std::span(value).first(a_.v_size));
      for (int64_t token = 0; token < request.tokens; ++token) {
        if (at < first_seen(request, token) || at >= end_seen(request, token)) continue;
        for (int64_t i = token * a_.group; i < (token + 1) * a_.group; ++i) {
          const double score = dot(queries[i], key) * scale;
          task.queries[i].add(cap == 0 ? score : cap * std::tanh(score / cap), 1, value);
        }
      }
    }
  }

  void merge(std::span<Task> parts, const AttentionSink& finish) const {
    Task& first = parts.front();
    const double factor = product_of(a_.value_factors, first.request.batch, first.kv_head);
    for (int64_t i = 0; i < std::ssize(first.queries); ++i) {
      Softmax& all = first.queries[i];
      for (const Task& part : parts.subspan(1))
        all.add(part.queries[i].peak, part.queries[i].total, part.queries[i].accumulators);
      if (all.total != 0) {
        for (Lane& sum : all.accumulators) sum.real *= factor / all.total;
      }
      finish(first.request.batch, row_of(first, i), std::span(all.accumulators).first(a_.v_size),
             all.peak + std::log(all.total));
    }
  }

 private:
  Request request_at(int64_t index) const {
    const int64_t capacity = a_.pages == 0 ? 0 : a_.capacity();
    const int64_t length = a_.length ? std::max<int64_t>(a_.length(index), 0) : capacity;
    const int64_t end = a_.params.is_ring ? length : std::min(length, capacity);
    return {index, index, 0, a_.tokens, length, std::max({a_.start ? a_.start(index) : 0, end - capacity, int64_t{0}}),
            end};
  }

  // Packed tokens of no request come as requests without keys.
  std::vector<Request> requests() const {
    std::vector<Request> all;
    int64_t next = 0, bound = 0;
    const auto skip_to = [&](int64_t token) {
      if (next < token) all.push_back({.first_token = next, .tokens = token - next});
    };
    const auto advance = [&](int64_t index) { return bound = std::clamp(a_.query_start(index), bound, *a_.packed); };
    for (int64_t index = 0; index < a_.requests; ++index) {
      Request request = request_at(index);
      if (a_.packed) {
        request.batch = 0;
        request.first_token = advance(index);
        request.tokens = std::min(advance(index + 1) - request.first_token, a_.tokens);
        skip_to(request.first_token);
        next = request.first_token + request.tokens;
      }
      if (request.tokens > 0) all.push_back(request);
    }
    skip_to(a_.packed.value_or(0));
    return all;
  }

  static int64_t end_seen(const Request& request, int64_t token) {
    return request.length - (request.tokens - 1 - token);
  }
  int64_t first_seen(const Request& request, int64_t token) const {
    const int64_t end = std::max<int64_t>(end_seen(request, token), 0);
    return std::max(request.begin, a_.params.window == 0 ? 0 : end - a_.params.window);
  }
  int64_t row_of(const Task& task, int64_t query) const {
    return ((task.request.first_token + query / a_.group) * a_.kv_heads + task.kv_head) * a_.group + query % a_.group;
  }

  const Attending& a_;
};

}  // namespace

void attend(const Attending& attending, const AttentionSink& finish) {
  const Attender attender(attending);
  std::vector<std::size_t> firsts;
  std::vector<Task> tasks = attender.tasks(firsts);
  firsts.push_back(tasks.size());
  parallel_for(std::ssize(tasks), 1, [&](int64_t i, int64_t /*end*/) { attender.run(tasks[i]); });
  parallel_for(std::ssize(firsts) - 1, 1, [&](int64_t i, int64_t /*end*/) {
    attender.merge(std::span(tasks).subspan(firsts[i], firsts[i + 1] - firsts[i]), finish);
  });
}

std::vector<int64_t> sample_lengths(int64_t requests, int64_t capacity) {
  return sample_counts(requests, capacity, /*masked=*/true);
}

std::vector<int64_t> sample_query_starts(int64_t requests, int64_t tokens, int64_t most) {
  std::vector<int64_t> starts{0};
  for (int64_t i = 1; i <= requests; ++i) starts.push_back(std::min(i * tokens / requests, i * most));
  return starts;
}

std::vector<int64_t> sample_pages(int64_t entries, int64_t pages) {
  std::vector<int64_t> order(std::max<int64_t>(pages, 1));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand());
  std::vector<int64_t> table(entries);
  for (int64_t i = 0; i < entries; ++i) table[i] = order[i % std::ssize(order)];
  return table;
}

}  // namespace fusemm::host
