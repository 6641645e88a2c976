#include "host/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "host/matmul.h"
#include "support/parallel.h"

namespace fusemm::host {
namespace {

constexpr int64_t kKeysPerTask = 4096;
constexpr double kNoScore = -std::numeric_limits<double>::infinity();
// Every head size is a multiple of it, and the compiler turns loops of this length into vector instructions.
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

// The keys [begin, end) of one KV head, for all the queries that use it.
struct Task {
  int64_t request = 0, kv_head = 0;
  int64_t length = 0, begin = 0, end = 0;
  std::vector<Softmax> queries;  // By token, then by head.
};

double product_of(const std::vector<Attending::Factor>& factors, const Task& task) {
  double product = 1;
  for (const Attending::Factor& factor : factors) product *= factor(task.request, task.kv_head);
  return product;
}

class Attender {
 public:
  explicit Attender(const Attending& attending) : a_(attending) {}

  // Each KV head of each request has at least one, and its first is listed in `firsts`.
  std::vector<Task> tasks(std::vector<std::size_t>& firsts) const {
    const int64_t capacity = a_.pages == 0 ? 0 : a_.page_size * a_.pages_per_request;
    std::vector<Task> tasks;
    for (int64_t request = 0; request < a_.requests; ++request) {
      const int64_t length = a_.length ? std::max<int64_t>(a_.length(request), 0) : capacity;
      const int64_t end = std::min(length, capacity);
      for (int64_t kv_head = 0; kv_head < a_.kv_heads; ++kv_head) {
        firsts.push_back(tasks.size());
        int64_t begin = std::min(first_seen(length, 0), end);
        do {
          tasks.push_back({request, kv_head, length, begin, std::min(begin + kKeysPerTask, end)});
          begin += kKeysPerTask;
        } while (begin < end);
      }
    }
    return tasks;
  }

  void run(Task& task) const {
    const int64_t count = a_.tokens * a_.group;
    const std::vector<Lane> zeros(a_.head_size, Lane{.real = 0});
    task.queries.assign(count, {.accumulators = zeros});
    std::vector<std::vector<Lane>> queries(count, zeros);
    for (int64_t i = 0; i < count; ++i) a_.query(task.request, row_of(task, i), queries[i]);
    const double scale = a_.scale * product_of(a_.score_factors, task);

    std::vector<Lane> key = zeros;
    std::vector<Lane> value(a_.values ? a_.head_size : 0);
    for (int64_t at = task.begin; at < task.end; ++at) {
      const int64_t page =
          a_.page ? std::clamp<int64_t>(a_.page(task.request, at / a_.page_size), 0, a_.pages - 1) : task.request;
      const int64_t row = at % a_.page_size * a_.kv_heads + task.kv_head;
      a_.keys(page, row, key);
      if (a_.values) a_.values(page, row, value);
      for (int64_t token = 0; token < a_.tokens; ++token) {
        if (at < first_seen(task.length, token) || at >= end_seen(task.length, token)) continue;
        for (int64_t i = token * a_.group; i < (token + 1) * a_.group; ++i) {
          const double score = dot(queries[i], key) * scale;
          task.queries[i].add(a_.soft_cap == 0 ? score : a_.soft_cap * std::tanh(score / a_.soft_cap), 1, value);
        }
      }
    }
  }

  void merge(std::span<Task> parts, const AttentionSink& finish) const {
    Task& first = parts.front();
    const double factor = product_of(a_.value_factors, first);
    for (int64_t i = 0; i < std::ssize(first.queries); ++i) {
      Softmax& all = first.queries[i];
      for (const Task& part : parts.subspan(1))
        all.add(part.queries[i].peak, part.queries[i].total, part.queries[i].accumulators);
      if (all.total != 0) {
        for (Lane& sum : all.accumulators) sum.real *= factor / all.total;
      }
      finish(first.request, row_of(first, i), all.accumulators, all.peak + std::log(all.total));
    }
  }

 private:
  int64_t end_seen(int64_t length, int64_t token) const {
    return std::max<int64_t>(length - (a_.tokens - 1 - token), 0);
  }
  int64_t first_seen(int64_t length, int64_t token) const {
    return a_.window == 0 ? 0 : std::max<int64_t>(end_seen(length, token) - a_.window, 0);
  }
  int64_t row_of(const Task& task, int64_t query) const {
    return (query / a_.group * a_.kv_heads + task.kv_head) * a_.group + query % a_.group;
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

std::vector<int64_t> sample_pages(int64_t entries, int64_t pages) {
  std::vector<int64_t> order(std::max<int64_t>(pages, 1));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand());
  std::vector<int64_t> table(entries);
  for (int64_t i = 0; i < entries; ++i) table[i] = order[i % std::ssize(order)];
  return table;
}

}  // namespace fusemm::host
