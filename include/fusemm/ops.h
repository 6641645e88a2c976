#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <variant>

#include "fusemm/graph.h"

// Ready-made pieces of graphs. They only call the builder, so they fuse as the same thing written by hand would.
// Formulas of several steps work in at least F32 and round once.

namespace fusemm {

enum class Activation : std::uint8_t { None, Relu, Gelu, GeluTanh, Silu, ReluSquared };

Value relu(const Value& x);
/// The exact form, by the error function.
Value gelu(const Value& x);
Value gelu_tanh(const Value& x);
Value silu(const Value& x);
Value activate(const Value& x, Activation activation);

/// The constants of a clamped GLU. Those of gpt-oss are {.limit = 7, .alpha = 1.702, .beta = 1}.
struct GluConstants {
  std::optional<double> limit;  ///< The gate is first clamped to at most this, and up to within it of 0.
  double alpha = 1;             ///< Silu becomes gate * sigmoid(alpha * gate). The other activations take only 1.
  double beta = 0;              ///< Added to up.
};

/// activation(gate) * up. With Silu it is SwiGLU, and with Gelu GeGLU.
Value glu(const Value& gate, const Value& up, Activation activation, const GluConstants& constants = {});

struct GluOptions {
  bool interleaved = false;  ///< Gate and up are the even and the odd columns, not the first and the second half.
  GluConstants constants;
};

/// The same from x[..., 2 I], which holds both, to [..., I].
Value glu(const Value& x, Activation activation, const GluOptions& options = {});

// The operands of a matmul may differ in element type. Unless one is named, the result has that of the wider operand;
// but two integers give S32, and FP8 gives BF16.

struct DenseOptions {
  std::optional<Value> bias;  ///< [N]
  Activation activation = Activation::None;
  std::optional<DType> result_type;
  Precision precision = Precision::Precise;
};

/// activation(x[..., K] times the transpose of weight[N, K], plus bias), of shape [..., N].
Value dense(const Value& x, const Value& weight, const DenseOptions& options = {});

struct MatmulOptions {
  bool transpose_a = false;  ///< `a` is [K, M].
  bool transpose_b = false;  ///< `b` is [N, K].
  std::optional<DType> result_type;
  Precision precision = Precision::Precise;
};

/// a[M, K] times b[K, N].
Value matmul(const Value& a, const Value& b, const MatmulOptions& options = {});
/// a[B, M, K] times b[B, K, N]. A batch of 1 on either side serves the whole of the other's.
Value batch_matmul(const Value& a, const Value& b, const MatmulOptions& options = {});

/// The largest magnitude, of the whole tensor or along some axes. That of no elements is 0.
Value amax(const Value& x);
Value amax(const Value& x, const Axes& axes, bool keep_axes = false);

// A scale or a zero point has one element for each block of its tensor, so its shape tells the blocks. For [N, K]:
//
//     []  the whole tensor     [N] or [N, 1]  rows     [1, K]  columns     [N, K/128]  groups     [N/128, K/128]  tiles
//
// Dimensions missing at the end count as 1. A partial last block cannot be told from a shape, and needs `block`.

struct QuantizeOptions {
  Shape block;  ///< The size of a block in the last dimensions, such as {1, 128}.
};

/// x / scale, clamped to the finite range of `dtype` and rounded to the nearest, ties to even. No scale may be 0.
Value quantize(const Value& x, const Value& scale, DType dtype, const QuantizeOptions& options = {});

/// What each 4-bit code stands for, as in NF4.
using CodeTable = std::array<float, 16>;

/// A tensor whose value is (codes - zero) * scale + offset.
struct QuantizedValue {
  Value codes;
  Value scale;
  Shape block;                  ///< As in QuantizeOptions.
  std::optional<Value> zero;    ///< Like the scale, or one for all.
  std::optional<Value> offset;  ///< Likewise.
  std::optional<Value> order;   ///< Only for a weight. As in QuantizedWeights.
  /// The codes, U4 or U8, are places in this table.
  std::optional<CodeTable> table;
  /// NVFP4's second level, which multiplies the scale. A scalar, or one for each run of whole rows, such as [N] or [G].
  std::optional<Value> global_scale;
  bool global_scale_divides = false;  ///< As compressed-tensors stores it.
};

using MatmulOperand = std::variant<Value, QuantizedValue>;

struct DynamicQuantizeOptions {
  /// What shares a scale, in the last dimensions: {1, 128}, {128, 128}, or {1, 0} for rows, as 0 means all of a
  /// dimension. Last blocks may be partial. Without a block the whole tensor has one scale, a scalar.
  Shape block;
};

/// Quantizes to E4M3, E5M2, S8 or S4, with the F32 scale that takes each block's largest magnitude to the largest code.
/// No scale is less than the least normal F32, so a block of zeros gives zeros.
QuantizedValue quantize_dynamic(const Value& x, DType dtype, const DynamicQuantizeOptions& options = {});

struct DequantizeOptions {
  Shape block;                       ///< The size of a block in the last dimensions, such as {1, 128}.
  std::optional<DType> result_type;  ///< By default the scale's, but BF16 for an FP8 scale.
};

/// codes * scale.
Value dequantize(const Value& codes, const Value& scale, const DequantizeOptions& options = {});
/// (codes - zero) * scale.
Value dequantize(const Value& codes, const Value& scale, const ValueOrNumber& zero,
                 const DequantizeOptions& options = {});

/// The S32 index of the largest element along `axis`, or of the first NaN. Ties go to the lower index.
Value argmax(const Value& x, std::int64_t axis = -1);

struct TopK {
  Value values;
  Value indices;  ///< S32
};

/// The k largest elements along the last dimension, from the largest down, in the order of `argmax`.
TopK top_k(const Value& x, std::int64_t k);

Value softmax(const Value& x, std::int64_t axis = -1);
/// x / sqrt(mean(x * x) + epsilon) over the last dimension, times weight[K] if there is one.
Value rms_norm(const Value& x, const std::optional<Value>& weight = {}, double epsilon = 1e-6);

}  // namespace fusemm
