// Random flows of a few tokens through matmuls, in the sizes at which maps merge into them.

#include <numeric>

#include "fusemm/ops.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/seeds.h"

namespace fusemm {
namespace {

using enum DType;

class Generator : test::Dice {
 public:
  explicit Generator(int seed) : Dice(seed), tokens_(pick<int64_t>({1, 3, 4, 9})) {}

  Graph run() {
    pool_.push_back(fresh(any_width()));
    pool_.push_back(project(pool_.back()));
    for (int64_t count = 1 + below(6); count > 0; --count) pool_.push_back(grow(one_in(3) ? any_old() : pool_.back()));
    graph_.output(pool_.back());
    while (one_in(2)) graph_.output(any_old());
    return graph_;
  }

 private:
  static int64_t width_of(const Value& x) { return x.shape()[1]; }
  int64_t any_width() { return pick<int64_t>({64, 128, 256, 384, 512}); }
  Value any_old() { return pick(pool_); }
  Value fresh(int64_t width) { return graph_.parameter({BF16, {tokens_, width}}); }

  // Part of an old value if one is wide enough, so that paths meet again.
  Value something(int64_t width) {
    const Value old = any_old();
    if (width_of(old) < width) return fresh(width);
    const int64_t begin = below(width_of(old) / width) * width;
    return slice(old, {0, begin}, {tokens_, begin + width});
  }

  // They differ, and some may be out of range.
  Value slots() {
    const Value rows = graph_.iota({S32, {tokens_}}, 0);
    return (one_in(2) ? rows : reverse(rows, {0})) + convert(graph_.parameter({S4, {}}), S32) / 4;
  }

  Value project(const Value& x) { return dense(x, graph_.parameter({BF16, {any_width(), width_of(x)}})) / 16; }

  Value in_runs(const Value& x, int64_t run) { return reshape(x, {tokens_, width_of(x) / run, run}); }

  // As RoPE does, by halves or neighbours.
  Value mix_pairs(const Value& x) {
    const auto half = pick<int64_t>({1, 16, 32, std::gcd(width_of(x), 128) / 2, std::gcd(width_of(x), 256) / 2});
    const Value runs = in_runs(x, 2 * half);
    const Value low = slice(runs, {0, 0, 0}, {tokens_, runs.shape()[1], half});
    const Value high = slice(runs, {0, 0, half}, runs.shape());
    return reshape(concatenate({low - high, high + low * 0.5}, 2), x.shape());
  }

  Value normalize(const Value& x) {
    const auto run = pick<int64_t>({64, std::gcd(width_of(x), 128), std::gcd(width_of(x), 256), width_of(x)});
    const Value gain = graph_.parameter({BF16, {run}});
    return run == width_of(x) ? rms_norm(x, gain, 1) : reshape(rms_norm(in_runs(x, run), gain, 1), x.shape());
  }

  Value grow(const Value& x) {
    switch (below(10)) {
      case 0: return project(x);
      case 1: return project(normalize(x));
      case 2: return normalize(x);
      case 3: return mix_pairs(x);
      case 4: return something(pick<int64_t>({64, 128}));
      case 5: return tanh(x) + something(width_of(x));
      case 6: return take(x, slots(), 0);
      case 7: return concatenate({x, something(pick<int64_t>({64, 128}))}, 1);
      case 8: return scatter(fresh(width_of(x)), slots(), x);
      default: return scatter(something(width_of(x)), slots(), x);
    }
  }

  int64_t tokens_;
  Graph graph_;
  std::vector<Value> pool_;
};

std::vector<test::Case> cases_on(Device device, int count) {
  std::vector<test::Case> cases;
  for (const int seed : test::seeds(count)) {
    const Graph graph = Generator(seed).run();
    cases.push_back({format("seed {}\n{}", seed, to_string(graph)), graph, {.device = device}});
  }
  return cases;
}

TEST(RandomFlows, MatchTheReference) { test::expect_all_match_reference(cases_on(Device::Cpu, 100)); }

TEST(GpuRandomFlows, MatchTheReference) {
  SKIP_WITHOUT_GPU();
  test::expect_all_match_reference(cases_on(Device::Cuda, 200));
}

}  // namespace
}  // namespace fusemm
