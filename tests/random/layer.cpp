#include <algorithm>
#include <cmath>
#include <numeric>

#include "fusemm/experts.h"
#include "fusemm/ops.h"
#include "ir/layout.h"
#include "ops/operands.h"
#include "tests/random/generators.h"
#include "tests/support/seeds.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;

enum class Format : std::uint8_t {
  Half,
  Int8,
  Fp8,
  Fp8Blocks,
  Int4WithFp8,
  Int4,
  Int8Weights,
  Fp8Weights,
  Fp4,
  Microscaled,
  Nvfp4,
  Table
};
/// Gathered rows come from fewer tokens. Routed ones are also sorted by expert, and combined at the end.
enum class Structure : std::uint8_t { Plain, Batched, Masked, Grouped, Gathered, Routed };

class Generator : Dice {
 public:
  explicit Generator(const Draw& draw) : Dice(draw.form), variant_(~draw.variant) { choose_sizes(draw.may_be_large); }

  Case run() {
    const bool is_gated = one_in(4);
    const Value x = arranged(tokens());
    const Value sums = accumulators(x, is_gated ? 2 * n_ : n_);
    // Only integers are summed so exactly that the largest is certain.
    if (format_ == Format::Int8 && structure_ < Structure::Masked && one_in(2)) {
      output(argmax(convert(sums, F32)));
      return std::move(layer_);
    }
    Value y = convert(sums, F32) * (1 / (code_size() * std::sqrt(k_)));
    if (is_gated) y = gate(y);
    for (int64_t count = below(4); count > 0; --count) y = pointwise(y);
    if (routing_) y = combine(convert(y, half_), *routing_, parameter({F32, routing_->rows.shape()}));
    finish(convert(y, F32));
    return std::move(layer_);
  }

 private:
  bool has_batch() const { return structure_ == Structure::Batched || structure_ == Structure::Masked; }

  // In the upper half of what is allowed, where much the same kernels are on offer.
  int64_t tokens_up_to(int64_t most) { return most - variant_.below(ceil_div(most, 2)); }

  int64_t length_up_to(int64_t most, std::initializer_list<int64_t> multiples) {
    const int64_t size = most - below(most * 3 / 4);
    return round_up(size, pick(multiples));
  }

  void choose_sizes(bool may_be_large) {
    // With FP8 tokens, int4 has a main loop of its own for the widest tiles.
    const int64_t kind = may_be_large && !has_batch() ? below(format_ == Format::Int4WithFp8 ? 6 : 24) : 24;
    if (kind < 4) {  // A long K gives pipelines and splits their work.
      m_ = tokens_up_to(pick<int64_t>({16, 128, 256, 512, 1000}));
      n_ = length_up_to(structure_ == Structure::Plain ? 256 : 128, {8, 128});
      k_ = length_up_to(4096, {16, 64, 128, 128});
    } else if (kind == 4) {  // More tiles than the GPU has SMs.
      m_ = tokens_up_to(1000);
      n_ = length_up_to(2000, {8, 128});
      k_ = length_up_to(600, {16, 128});
    } else {
      m_ = tokens_up_to(pick<int64_t>({1, 8, 16, 32, 64, may_be_large ? 128 : 4, may_be_large ? 280 : 70}));
      n_ = length_up_to(may_be_large ? pick<int64_t>({8, 200, 256}) : 32, {1, 8, 8, 128});
      k_ = length_up_to(may_be_large ? pick<int64_t>({40, 200, 600, 600, 1000}) : 300, {1, 16, 128, 128, 128});
    }
    if (structure_ == Structure::Routed) m_ = round_up(m_, choices_);
  }

  // Mostly with lines that start at multiples of 16 bytes, which the tuned kernels need.
  Layout layout_for(Shape shape) {
    if (shape.size() < 2) return {};
    ir::Dims order = ir::all_dimensions(std::ssize(shape));
    if (one_in(16)) std::swap(order.end()[-1], order.end()[-2]);
    int64_t& line = shape[order.back()];
    line = one_in(16) ? line + below(3) : round_up(line, 32) + 32 * below(2);
    return {ir::dense_strides(shape, order)};
  }

  Value parameter(const TensorType& type, bool is_weight = false) {
    if (is_weight && has_constants_) layer_.options.constants.push_back(static_cast<int>(layer_.inputs.size()));
    layer_.inputs.push_back(Tensor::random(type, variant_.draw()));
    return graph_.parameter(type, layout_for(type.shape));
  }

  // One value for each block of the last two dimensions.
  Value per_block(DType dtype, const Value& codes, const Shape& block, bool is_weight) {
    Shape shape = codes.shape();
    for (const int i : {1, 2}) shape.end()[-i] = ceil_div(shape.end()[-i], block.end()[-i]);
    return parameter({dtype, shape}, is_weight);
  }

  // As jnp.repeat spells it, along one dimension after the other.
  static Value spread(Value values, const Shape& block, const Shape& shape) {
    for (const int i : {1, 2}) {
      Shape split = values.shape(), merged = split;
      const int64_t place = values.rank() - i + 1;
      split.insert(split.begin() + place, block.end()[-i]);
      merged.end()[-i] *= block.end()[-i];
      values = reshape(broadcast_in_dim(values, split, ir::other_dimensions(values.rank() + 1, {place})), merged);
    }
    return slice(values, Shape(shape.size(), 0), shape);
  }

  Value scaled(const Value& codes, const Shape& block, DType dtype, bool is_weight) {
    const Value scale = per_block(dtype, codes, block, is_weight);
    if (one_in(2)) return dequantize(codes, scale, {.block = block});
    const Value factor = spread(scale, block, codes.shape());
    return one_in(2) ? convert(codes, dtype) * factor : factor * convert(codes, dtype);
  }

  // For the tensor, for each row, or not at all.
  Value coarsely_scaled(const Value& codes, bool is_weight) {
    if (one_in(4)) return codes;
    return scaled(codes, {one_in(2) ? 1 : codes.shape().end()[-2], k_}, F32, is_weight);
  }

  Value tokens() {
    const int64_t rows = structure_ >= Structure::Gathered ? ceil_div(m_, choices_) : m_;
    const auto codes = [&](DType dtype) {
      return parameter({dtype, has_batch() ? Shape{groups_, rows, k_} : Shape{rows, k_}});
    };
    switch (format_) {
      case Format::Int8: return codes(S8);
      case Format::Fp8: return coarsely_scaled(codes(pick({E4M3, E4M3, E5M2})), false);
      case Format::Fp8Blocks: return scaled(codes(E4M3), {1, 128}, F32, false);
      case Format::Int4WithFp8: return coarsely_scaled(codes(E4M3), false);
      default: return codes(half_);
    }
  }

  // Some are out of range.
  Value indices(const Shape& shape, int64_t count) {
    const Value value = parameter({S32, shape});
    layer_.inputs.back() = uniform(value.type(), variant_.draw(), -1, static_cast<double>(count));
    return value;
  }

  Value arranged(const Value& x) {
    if (structure_ == Structure::Gathered) return take(x, indices({m_}, x.shape()[0]), 0);
    if (structure_ != Structure::Routed) return x;
    routing_ = route(indices({x.shape()[0], choices_}, groups_), groups_);
    return take(x, routing_->tokens, 0);
  }

  // Now and then two to a byte, as checkpoints hold them.
  Value nibbles(DType dtype, Shape shape) {
    if (dtype != U4 || k_ % 2 != 0 || !one_in(4)) return parameter({dtype, shape}, true);
    Shape pairs = shape;
    pairs.back() /= 2;
    const Value bytes = parameter({U8, pairs}, true);
    pairs.push_back(1);
    std::vector halves{reshape(bytes & 15, pairs), reshape(shift_right_logical(bytes, 4), pairs)};
    if (one_in(2)) std::swap(halves[0], halves[1]);
    return reshape(concatenate(halves, -1), shape);
  }

  // A kernel may round a wider scale to the tokens' type. That error is common to a group's terms, which the bounds
  // take to be independent, so the values need no rounding.
  Value group_scales(const Value& codes, const Shape& block) {
    const Value scale = per_block(one_in(3) ? F32 : half_, codes, block, true);
    layer_.inputs.back() = tensor_of(scale.type(), values_of(Tensor::random({BF16, scale.shape()}, variant_.draw())));
    return scale;
  }

  Shape any_group() {
    const int64_t size = pick<int64_t>({16, 32, 64, 128, 128, 128, 256, 0});
    return {1, size == 0 ? k_ : size};
  }

  // `codes` may have a wider type than the `dtype` whose range they keep.
  Value integer_weights(const Value& codes, DType dtype) {
    const Shape block = any_group();
    const bool is_signed = !ir::is_unsigned(dtype);
    if (is_signed && one_in(2)) return scaled(codes, block, half_, true);
    QuantizedValue weights{codes, group_scales(codes, block), block};
    if (!is_signed && one_in(3)) return dequantize(codes, weights.scale, dtype == U4 ? 8 : 128, {.block = block});
    if (one_in(4) && format_ != Format::Int4WithFp8) {
      weights.offset = per_block(half_, codes, block, true);
    } else if (!is_signed || one_in(4)) {
      weights.zero = per_block(one_in(6) ? half_ : dtype, codes, block, true);
    }
    return ops::value_of(weights, "weights");
  }

  Value table_weights(const Shape& shape) {
    const Value codes = nibbles(U4, shape);
    const Shape block = any_group();
    const Tensor numbers = Tensor::random({BF16, {16}}, variant_.draw());
    CodeTable table;
    for (std::size_t i = 0; i < table.size(); ++i) table[i] = static_cast<float>(numbers.at(static_cast<int64_t>(i)));
    return ops::value_of(QuantizedValue{codes, group_scales(codes, block), block, {}, {}, {}, table}, "weights");
  }

  Value float_weights(const Value& codes, const Shape& block) {
    return dequantize(codes, group_scales(codes, block), {.block = block, .result_type = half_});
  }

  Value fp4_weights(const Value& codes, DType scale, int64_t group) {
    QuantizedValue weights{codes, per_block(scale, codes, {1, group}, true), {1, group}};
    if (scale == E4M3 && !one_in(4)) {
      weights.global_scale = parameter({F32, one_in(2) ? Shape{} : Shape{codes.shape()[0]}}, true);
      layer_.inputs.back() = uniform(weights.global_scale->type(), variant_.draw(), 0.5, 2);
      weights.global_scale_divides = one_in(2);
    }
    return ops::value_of(weights, "weights");
  }

  Value weights(int64_t n) {
    const Shape shape = structure_ == Structure::Plain ? Shape{n, k_} : Shape{groups_, n, k_};
    const auto codes = [&](DType dtype) { return parameter({dtype, shape}, true); };
    switch (format_) {
      case Format::Half: return codes(half_);
      case Format::Int8: return codes(S8);
      case Format::Fp8: return coarsely_scaled(codes(E4M3), true);
      case Format::Fp8Blocks: {
        const Shape block{pick<int64_t>({1, 128, 128}), 128};
        return scaled(codes(E4M3), block, F32, true);
      }
      case Format::Fp8Weights: {
        const Shape block = one_in(3) ? Shape{128, 128} : any_group();
        return float_weights(codes(pick({E4M3, E4M3, E5M2})), block);
      }
      case Format::Fp4: {
        const Shape block = any_group();
        return float_weights(codes(E2M1), block);
      }
      case Format::Microscaled: return fp4_weights(codes(pick({E2M1, E2M1, E2M1, E4M3})), E8M0, 32);
      case Format::Nvfp4: return fp4_weights(codes(E2M1), E4M3, 16);
      case Format::Table: return table_weights(shape);
      default: {
        const DType dtype = format_ == Format::Int8Weights ? pick({S8, U8}) : pick({S4, U4});
        return integer_weights(nibbles(dtype, shape), dtype);
      }
    }
  }

  // As GPTQ's activation order gives it.
  Value shuffled_columns(const Value& x) {
    std::vector<double> order(k_);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t i = k_; i > 1; --i) std::swap(order[i - 1], order[variant_.below(i)]);
    return take(x, graph_.constant(tensor_of({S32, {k_}}, order)), -1);
  }

  Value counts() {
    if (routing_) return routing_->counts;
    // From -128 to 127 when the inputs are random, and so mostly in range once they are shifted.
    return (parameter({S32, {groups_}}) + 100) * static_cast<double>(m_) /
           (structure_ == Structure::Masked ? 200.0 : 100.0 * static_cast<double>(groups_));
  }

  Value accumulators(Value x, int64_t n) {
    const Value w = weights(n);
    if (format_ == Format::Int4 && one_in(8)) x = shuffled_columns(x);
    const DType dtype = format_ == Format::Int8 ? S32 : F32;
    const Precision precision = pick({Precision::Fast, Precision::Precise});
    if (structure_ >= Structure::Masked) {
      const auto dense = structure_ == Structure::Masked ? masked_dense : grouped_dense;
      return dense(x, w, counts(), {.result_type = dtype, .precision = precision});
    }
    const auto multiply = structure_ == Structure::Batched ? batch_matmul : matmul;
    const MatmulOptions options{.transpose_b = true, .result_type = dtype, .precision = precision};
    if (one_in(6)) return transpose(multiply(w, x, options));
    if (one_in(2)) return multiply(x, w, options);
    return multiply(x, transpose(w), {.result_type = dtype, .precision = precision});
  }

  // Results are brought near 1 in size, so that nothing after them overflows f16.
  double code_size() const {
    if (format_ == Format::Int8) return 5000;
    return format_ == Format::Int8Weights ? 100 : format_ == Format::Int4 || format_ == Format::Int4WithFp8 ? 6 : 2;
  }

  Value gate(const Value& y) {
    const bool interleaved = one_in(3);
    if (one_in(4)) return glu(y, Activation::Silu, {interleaved, {.limit = 1.5, .alpha = 1.702, .beta = 1}});
    return glu(y, pick({Activation::Silu, Activation::GeluTanh}), {.interleaved = interleaved});
  }

  Value pointwise(const Value& y) {
    using enum Activation;
    if (one_in(3)) return activate(y, pick({Relu, Gelu, GeluTanh, Silu, ReluSquared}));
    const Shape shape = pick<Shape>({{}, {n_}, {n_}, {m_, 1}, y.shape()});
    const Value other = convert(parameter({pick({F32, half_}), shape}), F32);
    return one_in(2) ? y + other : y * other;
  }

  void output(const Value& value) { graph_.output(value, layout_for(value.shape())); }

  void finish(const Value& y) {
    if (one_in(3) && n_ % 128 == 0) {
      const QuantizedValue quantized = quantize_dynamic(y, E4M3, {.block = {1, 128}});
      output(quantized.codes);
      return output(quantized.scale);
    }
    if (one_in(4)) {
      output(quantize(y, graph_.scalar(F32, 0.0625), pick({E4M3, E4M3, E5M2, S8})));
    } else {
      output(convert(y, pick({half_, half_, F32})));
    }
    if (structure_ != Structure::Masked && one_in(4)) output(one_in(2) ? amax(y) : amax(y, {-1 - below(2)}));
  }

  Format any_format() {
    using enum Format;
    return pick({Half, Half, Int8, Int8, Fp8, Fp8, Fp8Blocks, Fp8Blocks, Int4WithFp8, Int4WithFp8, Int4, Int4, Int4,
                 Int8Weights, Fp8Weights, Fp4, Microscaled, Nvfp4, Table});
  }

  Structure any_structure() {
    using enum Structure;
    return one_in(2) ? Plain : pick({Plain, Batched, Masked, Grouped, Gathered, Routed});
  }

  Dice variant_;
  Case layer_;
  Graph& graph_ = layer_.graph;
  const Format format_ = any_format();
  const Structure structure_ = any_structure();
  const DType half_ = pick({BF16, BF16, F16});
  const bool has_constants_ = !one_in(4);
  const int64_t groups_ = 1 + below(4), choices_ = 1 + below(3);
  int64_t m_ = 0, n_ = 0, k_ = 0;
  std::optional<Routing> routing_;
};

}  // namespace

Case random_layer(const Draw& draw) { return Generator(draw).run(); }

}  // namespace fusemm::test
