#pragma once

#include <cstdint>
#include <optional>

#include "fusemm/ops.h"

// Matmuls for a mixture of experts. The G counts are integers on the device, and may change from run to run. Each is
// clamped to at least 0 and to the rows that are left. Quantized operands come from `dequantize`, as for `dense`.

namespace fusemm {

/// As `dense`, for x[M, K] and weights[G, N, K]: expert 0 has the first counts[0] rows, expert 1 the next counts[1],
/// and so on. The bias is [G, N] and the result [M, N]. This is XLA's ragged-dot.
/// Rows past the last group have the sum 0, whatever they hold, and take the last expert's bias.
Value grouped_dense(const Value& x, const Value& weights, const Value& counts, const DenseOptions& options = {});

/// The same for x[G, M, K], where expert g has the first counts[g] rows of x[g]. The result is [G, M, N].
/// Its other rows are unspecified and may stay unwritten, as is all that is computed from them unless `select` drops
/// it.
Value masked_dense(const Value& x, const Value& weights, const Value& counts, const DenseOptions& options = {});

/// The S32 expert of each row of a `grouped_dense`; the last one for the rows past the last group.
/// `take(per_expert, expert_of_rows(counts, M), 0)` costs nothing in the epilogue of a matmul with the same counts.
Value expert_of_rows(const Value& counts, std::int64_t rows);

enum class Scoring : std::uint8_t { Softmax, Sigmoid };

struct RouterOptions {
  Scoring scoring = Scoring::Softmax;
  /// Whether a token's weights are divided by their sum. For a softmax that is a softmax of only the chosen logits.
  bool renormalize = true;
  std::optional<Value> bias;  ///< [G]. It is added to the scores to choose, and is no part of the weights.
  /// DeepSeek's limit: the experts form so many groups, and a token chooses within its `top_groups` best ones. A group
  /// counts as much as its best score, or with a bias as much as its best two.
  std::int64_t groups = 1, top_groups = 1;
  double scale = 1;  ///< Multiplies the weights last.
  /// Experts G, G + 1, ... that every token also takes, with the weight 1.
  std::int64_t shared_experts = 0;
};

/// Both are [T, k], and have a further column for each shared expert.
struct Choices {
  Value indices;  ///< S32, from the best down. Ties go to the lower index.
  Value weights;  ///< F32
};

/// Each token's k experts, from a router's logits[T, G].
Choices choose_experts(const Value& logits, std::int64_t k, const RouterOptions& options = {});

/// The T * k choices of T tokens as rows of a `grouped_dense`, sorted by expert and then by token and choice. All S32.
struct Routing {
  Value counts;   ///< [G]
  Value tokens;   ///< [T * k]: the token of each row, for `take`.
  Value rows;     ///< [T, k]: the row of each choice, or -1 if it is dropped.
  Value choices;  ///< [T * k]: the choice of each row, counted over all tokens.
};

/// Sorts on the device. indices[T, k] names each token's experts, and one outside [0, experts) drops that choice.
Routing route(const Value& indices, std::int64_t experts);

/// From y[T * k, N] to [T, N]: each token's rows times its weights[T, k], added in the order of its choices.
/// Nothing that a dropped choice holds, in its row or its weight, reaches the result.
Value combine(const Value& y, const Routing& routing, const Value& weights);

/// Floats, or what `dequantize` gives. Gate and up may be slices of one tensor.
struct ExpertWeights {
  Value gate;  ///< [G, I, H]
  Value up;    ///< [G, I, H]
  Value down;  ///< [G, H, I]
};

/// Experts as checkpoints hold them, with gate and up in one weight.
struct JoinedExperts {
  MatmulOperand gate_up;              ///< [G, 2 I, H]
  MatmulOperand down;                 ///< [G, H, I]
  bool interleaved = false;           ///< As in GluOptions.
  std::optional<Value> gate_up_bias;  ///< [G, 2 I]
  std::optional<Value> down_bias;     ///< [G, H]
  /// Without a gate, `gate_up` is [G, I, H] and its bias [G, I], and an expert is down(activation(up(x))).
  bool is_gated = true;
};

struct ExpertLayerOptions {
  Activation activation = Activation::Silu;
  /// Such as E4M3. The rows of both matmuls are then quantized; otherwise they have the type of x.
  std::optional<DType> quantize_to;
  /// The columns that share a dynamic scale. 0 means whole rows, and without it all rows have one scale.
  std::optional<std::int64_t> block = 128;
  Precision precision = Precision::Precise;
  std::optional<Value> scale;  ///< One static scale, in place of the dynamic ones.
  GluConstants glu;
  /// Whether a choice's weight multiplies its expert's input, as in Llama 4, and not its result.
  bool weights_inputs = false;
  /// For expert parallelism: the place of each of all the experts among these G, or -1 if another device has it.
  std::optional<Value> expert_map;
};

/// For each token of x[T, H], the sum over its choices of weight * down(activation(gate(x)) * up(x)), in the type of x.
/// `indices` and `weights` are [T, k], as for `route` and `combine`.
Value expert_layer(const Value& x, const Value& indices, const Value& weights, const ExpertWeights& experts,
                   const ExpertLayerOptions& options = {});
Value expert_layer(const Value& x, const Value& indices, const Value& weights, const JoinedExperts& experts,
                   const ExpertLayerOptions& options = {});

}  // namespace fusemm
