#include "tests/passes/random_layer.h"

#include <cmath>

#include "fusemm/experts.h"
#include "fusemm/ops.h"
#include "ir/layout.h"
#include "tests/support/seeds.h"

namespace fusemm::test {
namespace {

using enum DType;

enum class Format : std::uint8_t { Half, Int8, Fp8, Fp8Blocks, Int4, Int4WithFp8, Int8WithHalf };
enum class Structure : std::uint8_t { Plain, Batched, Grouped, Masked };

// Function arguments are evaluated in no fixed order, so no expression here draws twice. A seed is then the same
// graph under every compiler.
class Generator : Dice {
 public:
  explicit Generator(std::uint64_t seed) : Dice(seed) {}

  RandomLayer run() {
    const int64_t n = one_in(2) ? pick<int64_t>({128, 256}) : pick_size(200, {1, 8, 8});
    const bool is_gated = one_in(4);
    const Value x = tokens();
    Value y = project(x, is_gated ? 2 * n : n);
    if (is_gated) {
      const bool interleaved = one_in(3);
      y = glu(y, pick({Activation::Silu, Activation::GeluTanh}), {.interleaved = interleaved});
    }
    for (int64_t count = below(4); count > 0; --count) y = pointwise(y);
    finish(y);
    return std::move(layer_);
  }

 private:
  int64_t pick_size(int64_t most, std::initializer_list<int64_t> multiples) {
    const int64_t size = 1 + below(most);
    return round_up(size, pick(multiples));
  }

  // Mostly with lines that start at multiples of 16 bytes, which the tuned kernels need.
  Layout layout_for(Shape shape) {
    if (shape.size() < 2) return {};
    ir::Dims order = ir::all_dimensions(std::ssize(shape));
    if (one_in(10)) std::swap(order.end()[-1], order.end()[-2]);
    int64_t& line = shape[order.back()];
    line = one_in(12) ? line + below(3) : round_up(line, 32) + 32 * below(2);
    return {ir::dense_strides(shape, order)};
  }

  Value parameter(const TensorType& type, bool is_weight = false) {
    if (is_weight && has_constants_) layer_.constants.push_back(static_cast<int>(graph_.parameter_types().size()));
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
    const bool has_batch = structure_ == Structure::Batched || structure_ == Structure::Masked;
    const auto codes = [&](DType dtype) {
      return parameter({dtype, has_batch ? Shape{groups_, m_, k_} : Shape{m_, k_}});
    };
    switch (format_) {
      case Format::Int8: return codes(S8);
      case Format::Fp8: return coarsely_scaled(codes(pick({E4M3, E4M3, E5M2})), false);
      case Format::Fp8Blocks: return scaled(codes(E4M3), {1, 128}, F32, false);
      case Format::Int4WithFp8: return coarsely_scaled(codes(E4M3), false);
      default: return codes(half_);
    }
  }

  Value int4_weights(const Value& codes) {
    const Shape block{1, pick<int64_t>({32, 64, 128, 128})};
    if (codes.dtype() == S4) return scaled(codes, block, half_, true);
    const Value scale = per_block(half_, codes, block, true);
    if (one_in(3)) return dequantize(codes, scale, 8, {.block = block});
    return dequantize(codes, scale, per_block(U4, codes, block, true), {.block = block});
  }

  Value weights(int64_t n) {
    const Shape shape = structure_ == Structure::Plain ? Shape{n, k_} : Shape{groups_, n, k_};
    const auto codes = [&](DType dtype) { return parameter({dtype, shape}, true); };
    switch (format_) {
      case Format::Half: return codes(half_);
      case Format::Int8: return codes(S8);
      case Format::Fp8: return coarsely_scaled(codes(E4M3), true);
      case Format::Int8WithHalf: return scaled(codes(S8), {1, k_}, half_, true);
      case Format::Fp8Blocks: {
        const Shape block{pick<int64_t>({1, 128, 128}), 128};
        return scaled(codes(E4M3), block, F32, true);
      }
      default: return int4_weights(codes(pick({S4, U4})));
    }
  }

  Value accumulators(const Value& x, const Value& w) {
    const DType dtype = format_ == Format::Int8 ? S32 : F32;
    const Precision precision = pick({Precision::Fast, Precision::Precise});
    if (structure_ == Structure::Grouped || structure_ == Structure::Masked) {
      // From -128 to 127 when the inputs are random, and so mostly in range once they are shifted.
      const Value counts = (parameter({S32, {groups_}}) + 100) * static_cast<double>(m_) /
                           (structure_ == Structure::Masked ? 200.0 : 100.0 * static_cast<double>(groups_));
      const auto dense = structure_ == Structure::Masked ? masked_dense : grouped_dense;
      return dense(x, w, counts, {.result_type = dtype, .precision = precision});
    }
    const auto multiply = structure_ == Structure::Batched ? batch_matmul : matmul;
    const MatmulOptions options{.transpose_b = true, .result_type = dtype, .precision = precision};
    if (one_in(6)) return transpose(multiply(w, x, options));
    if (one_in(2)) return multiply(x, w, options);
    return multiply(x, transpose(w), {.result_type = dtype, .precision = precision});
  }

  // Near 1 in size, so that nothing after it overflows f16.
  Value project(const Value& x, int64_t n) {
    const double code_size = format_ == Format::Int8 ? 5000 : format_ == Format::Int8WithHalf ? 70 : 2;
    return convert(accumulators(x, weights(n)), F32) * (1 / (code_size * std::sqrt(k_)));
  }

  Value pointwise(const Value& y) {
    if (one_in(3))
      return activate(y, pick({Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu}));
    const Shape shape = pick<Shape>({{}, {y.shape().back()}, {y.shape().back()}, {m_, 1}, y.shape()});
    const Value other = convert(parameter({pick({F32, half_}), shape}), F32);
    return one_in(2) ? y + other : y * other;
  }

  void output(const Value& value) { graph_.output(value, layout_for(value.shape())); }

  void finish(const Value& y) {
    if (y.shape().back() % 128 == 0 && one_in(3)) {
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

  RandomLayer layer_;
  Graph& graph_ = layer_.graph;
  const Format format_ =
      pick({Format::Half, Format::Half, Format::Int8, Format::Fp8, Format::Fp8, Format::Fp8Blocks, Format::Fp8Blocks,
            Format::Int4, Format::Int4, Format::Int4WithFp8, Format::Int8WithHalf});
  const Structure structure_ = pick({Structure::Plain, Structure::Plain, Structure::Plain, Structure::Plain,
                                     Structure::Batched, Structure::Grouped, Structure::Masked});
  const DType half_ = pick({BF16, BF16, F16});
  const bool has_constants_ = !one_in(6);
  const int64_t groups_ = 1 + below(4);
  const int64_t m_ = 1 + below(pick<int64_t>({4, 16, 64, 280}));
  const int64_t k_ = pick_size(600, {1, 16, 128, 128});
};

}  // namespace

RandomLayer random_layer(std::uint64_t seed) { return Generator(seed).run(); }

}  // namespace fusemm::test
