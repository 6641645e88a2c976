#include "tests/layer/parts.h"

#include <cmath>

#include "fusemm/attention.h"
#include "support/integers.h"
#include "support/text.h"
#include "tests/support/tensors.h"

namespace fusemm::layer_test {
namespace {

using enum DType;

constexpr int64_t kPageSize = 16, kPositions = 40;

Value columns(const Value& x, int64_t begin, int64_t end, int64_t step = 1) {
  Shape start(x.rank(), 0), limit = x.shape(), steps(x.rank(), 1);
  start.back() = begin;
  limit.back() = end;
  steps.back() = step;
  return slice(x, start, limit, steps);
}

/// A page for each token. Every third one is padding, or far out of range.
Tensor slots_for(int64_t tokens) {
  std::vector<double> slots;
  for (int64_t i = 0; i < tokens; ++i) {
    const int64_t own = i * kPageSize + i * 7 % kPageSize;
    slots.push_back(static_cast<double>(i % 3 != 1 ? own : i % 2 != 0 ? -1 : own + tokens * kPageSize));
  }
  return test::tensor_of({S64, {tokens}}, slots);
}

}  // namespace

std::string Config::description() const {
  return format("scheme {}, {}[{},{}], {}+{} heads of {}, rope {}/{}{}{}", static_cast<int>(scheme), name_of(dtype),
                tokens, hidden, heads, kv_heads, head_size, static_cast<int>(rope), rotated,
                has_head_norms ? ", normed" : "", cache ? format(", {} cache", name_of(*cache)) : "");
}

Value Layer::input(const TensorType& type, double low, double high, bool is_weight) {
  if (is_weight) case_.options.constants.push_back(static_cast<int>(case_.inputs.size()));
  const bool is_drawn = !config_.is_only_planned || (!is_weight && type.shape.size() < 3);
  case_.inputs.push_back(is_drawn ? test::uniform(type, case_.inputs.size(), low, high) : Tensor());
  return case_.graph.parameter(type);
}

Value Layer::tokens(int64_t width) { return input({config_.dtype, {config_.tokens, width}}, -1, 1); }

Value Layer::residual() {
  const Value residual = tokens(config_.hidden);
  for (int64_t i = 0; i < config_.tokens; ++i) case_.inputs.back().set(i * config_.hidden + 3, config_.outlier);
  return residual;
}

Value Layer::norm(const Value& x) {
  return rms_norm(convert(x, F32), convert(input({config_.dtype, {x.shape().back()}}, 0.5, 1), F32) + 1);
}

Value Layer::project(const Value& x, int64_t columns) {
  const int64_t k = x.shape().back();
  const double unit = 1 / std::sqrt(static_cast<double>(k));
  const auto weights = [&](DType dtype, double largest, const Shape& block, DType scale) {
    const Value codes = input({dtype, {columns, k}}, -largest, largest, /*is_weight=*/true);
    const Shape counts{ceil_div(columns, block[0]), ceil_div(k, block[1])};
    return dequantize(codes, input({scale, counts}, unit / largest, 2 * unit / largest, true), {.block = block});
  };
  const auto rounded = [&](DType dtype, int64_t block) {
    const QuantizedValue quantized = quantize_dynamic(x, dtype, {.block = {1, block}});
    return dequantize(quantized.codes, quantized.scale, {.block = quantized.block});
  };
  const auto multiply = [](const Value& a, const Value& b) { return dense(a, b, {.result_type = F32}); };
  const DType dtype = config_.dtype;
  switch (config_.scheme) {
    case Scheme::Half: return multiply(convert(x, dtype), input({dtype, {columns, k}}, -unit, unit, true));
    case Scheme::Int4: return multiply(convert(x, dtype), weights(S4, 7, {1, 128}, dtype));
    case Scheme::Fp8Tokens: return multiply(rounded(E4M3, 0), weights(E4M3, 4, {1, k}, F32));
    case Scheme::Fp8Blocks: return multiply(rounded(E4M3, 128), weights(E4M3, 4, {128, 128}, F32));
    case Scheme::Int4Fp8Tokens: return multiply(rounded(E4M3, 0), weights(S4, 7, {1, 128}, BF16));
    case Scheme::Int8Tokens: return multiply(rounded(S8, 0), weights(S8, 127, {1, k}, F32));
  }
  fail("unknown scheme");
}

Value Layer::add(const Value& x, const Value& residual) {
  const Value stream = convert(convert(x, F32) + convert(residual, F32), config_.dtype);
  output(stream);
  return stream;
}

Value Layer::rotate(const Value& x, const Value& cos, const Value& sin) const {
  const int64_t pairs = cos.shape().back(), size = config_.head_size;
  const bool by_halves = config_.rope == Rope::Halves;
  const Value first = by_halves ? columns(x, 0, pairs) : columns(x, 0, 2 * pairs, 2);
  const Value second = by_halves ? columns(x, pairs, 2 * pairs) : columns(x, 1, 2 * pairs, 2);
  std::vector parts{first * cos - second * sin, second * cos + first * sin};
  if (!by_halves) {
    for (Value& part : parts) part = reshape(part, {config_.tokens, -1, pairs, 1});
    parts = {reshape(concatenate(parts, 3), {config_.tokens, -1, 2 * pairs})};
  }
  if (2 * pairs < size) parts.push_back(columns(x, 2 * pairs, size));
  return concatenate(parts, 2);
}

std::array<Value, 3> Layer::qkv(const Value& x) {
  const int64_t count = config_.tokens, size = config_.head_size, kv_heads = config_.kv_heads;
  const int64_t keys = config_.heads * size, values = keys + kv_heads * size, end = values + kv_heads * size;
  const Value matmul = project(x, end);
  const Value all = matmul + input({F32, {end}}, -1, 1);
  const auto heads = [&](int64_t first, int64_t last) { return reshape(columns(all, first, last), {count, -1, size}); };
  std::array parts{heads(0, keys), heads(keys, values), heads(values, end)};
  for (int i = 0; i < 2 && config_.has_head_norms; ++i) parts[i] = norm(parts[i]);
  if (config_.rope != Rope::None) {
    const int64_t rotated = config_.rotated == 0 ? size : config_.rotated;
    const Value table = input({config_.dtype, {kPositions, rotated}}, -1, 1);
    const Value rows = take(table, input({S64, {count, 1}}, -3, kPositions + 3), 0);
    for (int i = 0; i < 2; ++i) {
      parts[i] = rotate(parts[i], convert(columns(rows, 0, rotated / 2), F32),
                        convert(columns(rows, rotated / 2, rotated), F32));
    }
  }
  if (!config_.cache) {
    for (Value& part : parts) part = convert(part, config_.dtype);
    return parts;
  }
  const Value slots = input({S64, {count}}, 0, 0);
  case_.inputs.back() = slots_for(count);
  for (int i = 1; i < 3; ++i) {
    const Value cache = input({*config_.cache, {count, kPageSize, kv_heads, size}}, -1, 1);
    const Value rows = reshape(cache, {-1, kv_heads, size});
    parts[i] = reshape(scatter(rows, slots, convert(clamp(parts[i], -448, 448), *config_.cache)), cache.shape());
  }
  parts[0] = convert(parts[0], config_.dtype);
  return parts;
}

Value Layer::mlp(const Value& x) { return glu(project(norm(x), 2 * config_.inner), Activation::Silu); }

test::Case Layer::finish(int steps) const {
  test::Case each = case_;
  each.name = format("{} steps, {}", steps, config_.description());
  each.most_steps = steps;
  return each;
}

test::Case attention_inputs(const Config& config) {
  Layer layer(config);
  const Value x = layer.tokens(config.hidden);
  for (const Value& part : layer.qkv(layer.norm(layer.add(x, layer.residual())))) layer.output(part);
  return layer.finish(1);
}

test::Case output_and_gate(const Config& config) {
  Layer layer(config);
  const Value y = layer.project(layer.tokens(config.inner), config.hidden);
  layer.output(convert(layer.mlp(layer.add(y, layer.residual())), config.dtype));
  return layer.finish(2);
}

test::Case whole_layer(const Config& config) {
  Layer layer(config);
  const Value x = layer.residual();
  const auto [query, keys, values] = layer.qkv(layer.norm(x));
  layer.output(keys);
  layer.output(values);
  const Value attended = reshape(decode_attention(query, keys, values), {config.tokens, -1});
  const Value stream = layer.add(layer.project(attended, config.hidden), x);
  layer.add(layer.project(layer.mlp(stream), config.hidden), stream);
  return layer.finish(5);
}

}  // namespace fusemm::layer_test
