#include "fusemm/ops.h"
#include "tests/attention/problems.h"
#include "tests/support/tensors.h"

namespace fusemm::attention_test {
namespace {

constexpr int64_t kRequests = 3, kTokens = 2, kHeads = 8, kKvHeads = 2, kKeys = 80, kSize = 128;

// A case in the making, with the usual operands at hand.
struct Sketch {
  Value input(Tensor tensor, Layout layout = {}) {
    return made.graph.parameter(made.inputs.emplace_back(std::move(tensor)).type(), std::move(layout));
  }
  Value random(const TensorType& type, Layout layout = {}, double deviation = 1) {
    return input(Tensor::random(type, made.inputs.size(), deviation), std::move(layout));
  }
  Value weight(const Shape& shape) {
    made.options.constants.push_back(static_cast<int>(made.inputs.size()));
    return random({BF16, shape}, {}, 0.125);
  }
  Value query() { return random({BF16, {kRequests, kTokens, kHeads, kSize}}); }
  Value cache(DType dtype = BF16) { return random({dtype, {kRequests, kKeys, kKvHeads, kSize}}); }
  Value lengths(DType dtype = S32) { return input(test::tensor_of({dtype, {kRequests}}, {77, 1, 30})); }

  AttentionResult attend(const Value& query, AttentionOptions options = {}) {
    const Value keys = cache();
    const Value values = cache();
    if (!options.lengths) options.lengths = lengths();
    return decode_attention_with_log_sum_exp(query, keys, values, options);
  }
  void output(const Value& value, Layout layout = {}) { made.graph.output(value, std::move(layout)); }

  test::Case made;
};

Value part_of(const Value& x, int64_t axis, int64_t begin, int64_t end) {
  Shape start(x.rank(), 0), limit = x.shape();
  start[axis] = begin;
  limit[axis] = end;
  return slice(x, start, limit);
}

void joint_pages(Sketch& s) {
  const Value both = s.random({E4M3, {9, 2, kKvHeads, 32, kSize}});
  const Value table = s.input(test::tensor_of({S32, {4, kRequests}}, {8, 0, 5, 1, 2, 3, 4, 6, 7, 0, 0, 0}));
  const auto half = [&](int64_t i) {
    return convert(reshape(part_of(both, 1, i, i + 1), {9, kKvHeads, 32, kSize}), BF16);
  };
  const AttentionOptions options{.lengths = s.lengths(), .page_table = transpose(table), .layout = CacheLayout::HND};
  s.output(decode_attention(s.query(), half(0), half(1), options));
}

void heads_side_by_side(Sketch& s) {
  const Value both = part_of(s.random({BF16, {kKeys + 3, kRequests, kKvHeads, 2 * kSize}}), 0, 3, kKeys + 3);
  const auto half = [&](int64_t i) { return transpose(part_of(both, 3, i * kSize, (i + 1) * kSize), {1, 0, 2, 3}); };
  s.output(decode_attention(s.query(), half(0), half(1)));
}

void shared_prefix(Sketch& s) {
  const Value shared = broadcast_to(s.random({BF16, {kKeys, kKvHeads, kSize}}), {kRequests, kKeys, kKvHeads, kSize});
  s.output(decode_attention(s.query(), shared, shared, {.lengths = s.lengths()}));
}

void odd_strides(Sketch& s) {
  const Value query = s.random({BF16, {kSize, kHeads, kRequests, kTokens}}, {.alignment = 2});
  const Value scales = s.random({F32, {kKvHeads, kRequests}}, {.strides = {7, 2}, .alignment = 4});
  const Value lengths = reverse(s.input(test::tensor_of({S32, {kRequests}}, {9, 80, 2}), {.strides = {3}}), {0});
  const auto [output, log_sum_exp] =
      s.attend(reverse(transpose(query, {2, 3, 1, 0}), {2}), {.lengths = lengths, .key_scale = transpose(scales)});
  s.output(output, {.strides = {1, 3, 7, 57}, .alignment = 2});
  s.output(transpose(log_sum_exp, {2, 0, 1}));
}

void rearranged_result(Sketch& s) {
  const Value output = s.attend(s.query(), {.result_type = F32}).output;
  s.output(reshape(convert(transpose(output, {0, 2, 1, 3}), F16), {kRequests, -1}));
}

void widened_result(Sketch& s) { s.output(convert(reshape(s.attend(s.query()).output, {-1, kSize}), F32)); }

void log_sum_exp_alone(Sketch& s) { s.output(s.attend(s.query()).log_sum_exp); }

void result_at_three_places(Sketch& s) {
  const Value output = s.attend(s.query()).output;
  s.output(transpose(output, {1, 0, 2, 3}));
  s.output(output);
  s.output(output * 2);
}

void heads_out_of_order(Sketch& s) {
  const auto shuffle = [](const Value& x) {
    return reshape(transpose(reshape(x, {kRequests, kTokens, 2, 4, kSize}), {0, 1, 3, 2, 4}), x.shape());
  };
  s.output(shuffle(s.attend(shuffle(s.query())).output));
}

void unaligned_keys(Sketch& s) {
  const Value keys = part_of(s.random({BF16, {kRequests, kKeys, kKvHeads, kSize + 1}}), 3, 1, kSize + 1);
  s.output(decode_attention(s.query(), keys, s.cache(), {.lengths = s.lengths()}));
}

void transposed_values_and_wide_lengths(Sketch& s) {
  const Value values = transpose(s.random({BF16, {kRequests, kKvHeads, kSize, kKeys}}), {0, 3, 1, 2});
  s.output(decode_attention(s.query(), convert(s.cache(E4M3), BF16), values, {.lengths = s.lengths(S64)}));
}

void constant_cache(Sketch& s) {
  const Value cache = s.weight({kRequests, kKeys, kKvHeads, kSize});
  s.output(decode_attention(s.query(), cache, cache, {.value_scale = s.made.graph.scalar(F32, 3)}));
}

void between_projections(Sketch& s) {
  const Value projected = dense(s.random({BF16, {kRequests, kTokens, 64}}), s.weight({(kHeads + 2) * kSize, 64}));
  const Value query = reshape(part_of(projected, 2, 0, kHeads * kSize), {kRequests, kTokens, kHeads, kSize});
  const Value heads = s.attend(query, {.result_type = F32}).output;
  s.output(dense(reshape(convert(heads, BF16), {kRequests, kTokens, -1}), s.weight({64, kHeads * kSize})));
  s.output(projected);
}

void gated(Sketch& s) {
  const Value heads = reshape(s.attend(s.query()).output, {kRequests * kTokens, -1});
  s.output(heads * logistic(s.random(heads.type())) + s.random({BF16, {kHeads * kSize}}));
}

void quantized_by_one_scale(Sketch& s) {
  const Value scale = s.input(test::tensor_of({F32, {}}, {0.01}));
  s.output(quantize(reshape(s.attend(s.query()).output, {kRequests * kTokens, -1}), scale, E4M3));
}

void quantized_in_blocks(Sketch& s) {
  const Value heads = reshape(s.attend(s.query()).output, {kRequests * kTokens, -1});
  const QuantizedValue quantized = quantize_dynamic(heads, E4M3, {.block = {1, 128}});
  s.output(quantized.codes);
  s.output(quantized.scale);
}

void quantized_by_token(Sketch& s) {
  const Value heads = reshape(s.attend(s.query()).output, {kRequests * kTokens, -1});
  s.output(quantize_dynamic(heads, E4M3, {.block = {1, kHeads * kSize}}).codes);
}

void merged_with_a_prefix(Sketch& s) {
  const auto [output, log_sum_exp] = s.attend(s.query(), {.result_type = F32});
  const Value other = s.random(log_sum_exp.type());
  const Value share = reshape(logistic(log_sum_exp - other), {kRequests, kTokens, kHeads, 1});
  s.output(convert(output * share + s.random(output.type()) * (1 - share), BF16));
  s.output(log_sum_exp - other);
}

void two_layers(Sketch& s) { s.output(s.attend(s.attend(s.query()).output).output); }

}  // namespace

std::vector<test::Case> views_and_neighbours() {
  std::vector<test::Case> cases;
  const auto add = [&](std::string name, int steps, void (*draw)(Sketch&)) {
    Sketch sketch{{.name = std::move(name), .most_steps = steps}};
    draw(sketch);
    cases.push_back(sketch.made);
  };
  add("joint pages", 1, joint_pages);
  add("heads side by side", 1, heads_side_by_side);
  add("shared prefix", 1, shared_prefix);
  add("odd strides", 1, odd_strides);
  add("rearranged result", 1, rearranged_result);
  add("widened result", 1, widened_result);
  add("log-sum-exp alone", 1, log_sum_exp_alone);
  add("result at three places", 1, result_at_three_places);
  add("heads out of order", 2, heads_out_of_order);
  add("unaligned keys", 2, unaligned_keys);
  add("transposed values and wide lengths", 4, transposed_values_and_wide_lengths);
  add("constant cache", 1, constant_cache);
  add("between projections", 3, between_projections);
  add("gated", 1, gated);
  add("quantized by one scale", 1, quantized_by_one_scale);
  add("quantized in blocks", 1, quantized_in_blocks);
  add("quantized by token", 2, quantized_by_token);
  add("merged with a prefix", 1, merged_with_a_prefix);
  add("two layers", 2, two_layers);
  return cases;
}

}  // namespace fusemm::attention_test
