#include <numeric>

#include "fusemm/ops.h"
#include "support/integers.h"
#include "tests/random/generators.h"
#include "tests/support/seeds.h"

namespace fusemm::test {
namespace {

using enum DType;

class Generator : Dice {
 public:
  explicit Generator(const Draw& draw) : Dice(draw.form) {
    const int64_t most = draw.may_be_large ? pick({1, 4, 8, 16, 32, 64, 100}) : pick({1, 4, 8, 10});
    tokens_ = most - Dice(~draw.variant).below(ceil_div(most, 2));
  }

  Case run() {
    pool_.push_back(fresh(any_width()));
    pool_.push_back(project(pool_.back()));
    for (int64_t count = 1 + below(6); count > 0; --count) pool_.push_back(grow(one_in(3) ? any_old() : pool_.back()));
    graph_.output(pool_.back());
    while (one_in(2)) graph_.output(any_old());
    return {.graph = graph_, .options = {.constants = constants_}};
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

  Value weight(const TensorType& type) {
    if (has_constants_) constants_.push_back(static_cast<int>(graph_.parameter_types().size()));
    return graph_.parameter(type);
  }

  Value quantized_weight(DType codes, DType scale, const Shape& shape, const Shape& block) {
    const Value numbers = weight({codes, shape});
    const Value scales = weight({scale, {ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])}});
    return dequantize(numbers, scales, {.block = block});
  }

  // For each token or for each 128 columns.
  Value fp8_product(const Value& x, const Shape& shape) {
    const bool has_blocks = one_in(2);
    const QuantizedValue rounded = quantize_dynamic(x, E4M3, {.block = {1, has_blocks ? 128 : 0}});
    const Value w = quantized_weight(E4M3, F32, shape, has_blocks ? Shape{128, 128} : Shape{1, shape[1]});
    return dense(dequantize(rounded.codes, rounded.scale, {.block = rounded.block}), w, {.result_type = BF16});
  }

  Value project(const Value& x) {
    const Shape shape{any_width(), width_of(x)};
    switch (below(6)) {
      case 0: return dense(x, quantized_weight(S4, BF16, shape, {1, 64})) / 64;
      case 1: return dense(x, quantized_weight(E2M1, E8M0, shape, {1, 32})) / 16;
      case 2: return fp8_product(x, shape) / 16;
      default: return dense(x, weight({BF16, shape})) / 16;
    }
  }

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

  const bool has_constants_ = !one_in(3);
  int64_t tokens_ = 0;
  Graph graph_;
  std::vector<int> constants_;
  std::vector<Value> pool_;
};

}  // namespace

Case random_flow(const Draw& draw) { return Generator(draw).run(); }

}  // namespace fusemm::test
