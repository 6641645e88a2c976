#pragma once

#include <cstdint>
#include <optional>

#include "fusemm/ops.h"

// Linear layers whose weights are quantized in groups along K. As in ops.h, these only call the builder.

namespace fusemm {

/// A QuantizedValue [N, K], in the terms of checkpoints. MXFP4 is E2M1 codes with an E8M0 scale for each 32. NVFP4 is
/// E2M1 codes with an E4M3 scale for each 16, and a global scale.
struct QuantizedWeights {
  Value codes;                  ///< [N, K], of 4 or 8 bits.
  Value scale;                  ///< [N, groups]
  std::optional<Value> zero;    ///< [N, groups], or a scalar.
  std::optional<Value> offset;  ///< [N, groups], or a scalar.
  /// The columns of a group. With 0 it is K / groups, which is wrong if the last group is partial.
  std::int64_t group_size = 0;
  /// [K] integers: the columns of `codes` in the order in which they make up the groups. See `activation_order`.
  std::optional<Value> order;
  /// The rows that share a group's scale, zero point and offset, which then have ceil(N / group_rows) rows themselves.
  std::int64_t group_rows = 1;
  // As in QuantizedValue.
  std::optional<CodeTable> table;
  std::optional<Value> global_scale;
  bool global_scale_divides = false;
};

struct LinearOptions {
  std::optional<Value> bias;  ///< [N]
  Activation activation = Activation::None;
  /// Multiplies x. A scalar, or one for each token: the shape of x, with 1 or nothing in place of K.
  std::optional<Value> token_scale;
  std::optional<DType> result_type;  ///< By default that of x, but BF16 for FP8.
  Precision precision = Precision::Precise;
};

/// activation(x[..., K] times the transpose of the weight, plus bias), of shape [..., N].
/// Name every part of the weights in Options::constants, so that they are packed, which is fastest.
Value linear(const Value& x, const QuantizedWeights& weights, const LinearOptions& options = {});
/// The same for quantized tokens. The result is BF16 by default.
Value linear(const QuantizedValue& x, const QuantizedWeights& weights, const LinearOptions& options = {});

/// From GPTQ's g_idx, which names the group of each column, to the S32 tensor for QuantizedWeights::order.
/// Every group but the last must have `group_size` columns.
Tensor activation_order(const Tensor& group_indices, std::int64_t group_size);

struct WeightQuantizeOptions {
  std::int64_t group_size = 128;  ///< 0 means whole channels. The last group may be partial.
  /// S4 codes from -7 to 7, or else U4 codes with a U4 zero point.
  bool symmetric = true;
  std::optional<DType> scale_type;  ///< F16, BF16 or F32. By default that of the weight.
};

/// Rounds weight[N, K] to the nearest 4-bit codes, against each scale as it is stored. A group of zeros has scale 1.
QuantizedWeights quantize_weights(const Value& weight, const WeightQuantizeOptions& options = {});

}  // namespace fusemm
