#pragma once

#include <cstdint>
#include <optional>

#include "fusemm/ops.h"

// Products for a mixture of experts. The G counts are integers on the device, and may change from run to run. Each is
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
/// `take(per_expert, expert_of_rows(counts, M), 0)` costs nothing in the epilogue of a product with the same counts.
Value expert_of_rows(const Value& counts, std::int64_t rows);

}  // namespace fusemm
