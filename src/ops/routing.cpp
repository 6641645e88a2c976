// Of fusemm/experts.h: routing. It is a counting sort in which every step is a sum over a broadcast, which fusion never
// stores. So nothing is scattered, and no result depends on the order in which threads run.

#include <algorithm>
#include <bit>
#include <functional>

#include "fusemm/experts.h"
#include "ir/dtype.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "ops/operands.h"
#include "support/text.h"

namespace fusemm {
namespace {

// A slot is one choice of one token. Up to this many are each compared with all, which takes only two steps.
constexpr int64_t kFewSlots = 2048;
// Positions in the tables are S32.
constexpr int64_t kMostSlots = 1 << 30;
constexpr int64_t kMostExperts = 1 << 15;

// 0, 1, 2, ... in the graph of `sibling`.
Value counting(const Value& sibling, int64_t count) {
  return ir::emit_beside(
      sibling, {.op = ir::Op::Iota, .type = {DType::S32, {count}}, .attributes = ir::DimensionAttributes{{0}}});
}

Value as_column(const Value& x) { return reshape(x, ir::concatenated(x.shape(), {1})); }
Value first(const Value& vector, int64_t count) { return slice(vector, {0}, {count}); }

Value sum_where(const Value& condition, const ValueOrNumber& term) {
  return reduce_sum(select(condition, term, 0), {-1});
}
Value count_where(const Value& condition) { return reduce_sum(convert(condition, DType::S32), {-1}); }

// Along the last dimension, the sum of the elements before each.
Value sums_before(const Value& x) {
  const Value place = counting(x, x.shape().back());
  return sum_where(place < as_column(place), transpose(as_column(x)));
}

// A stable sort of keys from 0 to `experts`.
struct Sorted {
  Value counts;     // Of each key but the last.
  Value positions;  // Where each slot goes.
  Value slots;      // The inverse.
};

Sorted sort_few(const Value& keys, int64_t experts) {
  const int64_t size = keys.shape()[0];
  // Sums of one shape share a step.
  const int64_t rows = std::max(size, experts);
  const Value own = as_column(pad(keys, 0, {0}, {rows - size}));
  const Value row = as_column(counting(keys, rows));
  const Value slot = counting(keys, size);
  const Value counts = first(count_where(equal(keys, row)), experts);
  const Value positions = first(count_where((keys < own) | (equal(keys, own) & (slot < row))), size);
  return {counts, positions, sum_where(equal(positions, as_column(slot)), slot)};
}

// In about as many chunks as each has slots, so that the work is size * (experts + sqrt(size)).
Sorted sort_many(const Value& keys, int64_t experts) {
  const int64_t size = keys.shape()[0];
  const int64_t length = int64_t{1} << std::bit_width<std::uint64_t>(size) / 2;
  const int64_t chunks = size / length;
  const Value chunked = reshape(keys, {chunks, length});
  const Value place = counting(keys, length);

  const Value tallies = count_where(equal(chunked, as_column(as_column(counting(keys, experts + 1)))));
  const Value totals = reduce_sum(tallies, {1});
  const Value starts = sums_before(totals);
  const Value offsets = as_column(starts) + sums_before(tallies);  // Where the slots of each key and chunk go.
  const Value ranks =
      count_where(equal(as_column(chunked), transpose(as_column(chunked))) & (place < as_column(place)));
  const Value positions =
      take(reshape(offsets, {-1}), chunked * static_cast<double>(chunks) + as_column(counting(keys, chunks)), 0) +
      ranks;

  // The way back narrows a position down to its key, its chunk and its place.
  const Value position = as_column(counting(keys, size));
  const Value key = count_where(starts <= position) - 1;
  const Value chunk = count_where(take(offsets, key, 0) <= position) - 1;
  const Value slots =
      chunk * static_cast<double>(length) + sum_where(equal(take(positions, chunk, 0), position), place);
  return {first(totals, experts), reshape(positions, {size}), slots};
}

Value column_of(const Value& matrix, int64_t column) {
  return slice(matrix, {0, column}, {matrix.shape()[0], column + 1});
}

// H, once the tokens and the options have been checked.
int64_t checked_width(const Value& x, const Value& indices, const ExpertLayerOptions& options) {
  if (x.rank() != 2 || !ir::is_wide_float(x.dtype()) || indices.rank() != 2 || indices.shape()[0] != x.shape()[0]) {
    fail("expert_layer({}, {}): x must be [T,H] floats of 16 bits or more, and the indices [T,k]", to_string(x.type()),
         to_string(indices.type()));
  }
  if (const auto& scale = options.scale; scale && (!options.quantize_to || scale->type().elements() != 1)) {
    fail("expert_layer: the scale is {}, but must have one element, and needs quantize_to", to_string(scale->type()));
  }
  return x.shape()[1];
}

// All of the layer but its first matmul: `hidden` takes the sorted tokens and the counts to activation(gate) * up.
Value routed(const Value& x, const Value& indices, const Value& weights,
             const std::function<Value(const MatmulOperand&, const Value&)>& hidden, const MatmulOperand& down,
             const std::optional<Value>& down_bias, const ExpertLayerOptions& options) {
  const Routing routing = route(indices, ops::data_of(down).shape()[0]);
  const auto operand = [&](const Value& rows, const auto& gather) -> MatmulOperand {
    if (!options.quantize_to) return gather(convert(rows, x.dtype()));
    const DType dtype = *options.quantize_to;
    const std::optional<Value> scale = options.scale ? std::optional(reshape(*options.scale, {})) : std::nullopt;
    QuantizedValue quantized =
        scale ? QuantizedValue{quantize(rows, *scale, dtype), *scale}
              : quantize_dynamic(rows, dtype, {options.block ? Shape{1, *options.block} : Shape()});
    quantized.codes = gather(quantized.codes);
    if (quantized.scale.rank() > 0) quantized.scale = gather(quantized.scale);
    return quantized;
  };
  const auto gather = [&](const Value& rows) { return take(rows, routing.tokens, 0); };
  // Few tokens are quantized again for each choice, as they are gathered, which saves two launches.
  const bool are_few = indices.type().elements() <= kFewSlots;
  const MatmulOperand sorted = are_few ? operand(gather(x), std::identity()) : operand(x, gather);
  const Value y = ops::project(operand(hidden(sorted, routing.counts), std::identity()), down,
                               {"down", routing.counts, down_bias, options.precision});
  return combine(convert(y, x.dtype()), routing, weights);
}

}  // namespace

Routing route(const Value& indices, int64_t experts) {
  const auto refuse = [&](std::string_view cause) { fail("route({}): {}", to_string(indices.type()), cause); };
  if (indices.rank() != 2 || !ir::is_integer(indices.dtype()) || indices.shape()[1] == 0) {
    refuse("the indices must be integers of shape [T,k], with k at least 1");
  }
  const int64_t slots = indices.type().elements();
  if (experts < 1 || experts > kMostExperts || slots > kMostSlots) {
    refuse(format("there must be 1 to {} experts, not {}, and at most {} indices", kMostExperts, experts, kMostSlots));
  }
  const auto dropped = static_cast<double>(experts);
  const Value wide = convert(indices, ir::promote(indices.dtype(), DType::S32));
  const Value is_kept = (wide >= 0) & (wide < dropped);
  const Value keys = reshape(convert(select(is_kept, wide, dropped), DType::S32), {slots});
  // A power of two lets many token counts share their kernels. The padding sorts last.
  const auto size = static_cast<int64_t>(std::bit_ceil<std::uint64_t>(std::max<int64_t>(slots, 32)));
  const Sorted sorted = (size <= kFewSlots ? sort_few : sort_many)(pad(keys, dropped, {0}, {size - slots}), experts);
  return {.counts = sorted.counts,
          .tokens = first(sorted.slots / static_cast<double>(indices.shape()[1]), slots),
          .rows = select(is_kept, reshape(first(sorted.positions, slots), indices.shape()), -1)};
}

Value combine(const Value& y, const Routing& routing, const Value& weights) {
  const Value& rows = routing.rows;
  if (y.rank() != 2 || !ir::is_float(y.dtype()) || rows.rank() != 2 || rows.shape()[1] == 0 ||
      y.shape()[0] != rows.type().elements() || weights.shape() != rows.shape()) {
    fail("combine({}, {}): expected floats of shape [{},N] and weights of shape [{}]", to_string(y.type()),
         to_string(weights.type()), rows.type().elements(), join(rows.shape(), ","));
  }
  const DType wide = ir::promote(y.dtype(), DType::F32);
  const auto term = [&](int64_t choice) {
    const Value row = column_of(rows, choice);
    const Value result = take(y, reshape(row, {rows.shape()[0]}), 0);
    return select(row >= 0, convert(result, wide) * convert(column_of(weights, choice), wide), 0);
  };
  Value sum = term(0);
  for (int64_t choice = 1; choice < rows.shape()[1]; ++choice) sum = sum + term(choice);
  return convert(sum, y.dtype());
}

Value expert_layer(const Value& x, const Value& indices, const Value& weights, const ExpertWeights& experts,
                   const ExpertLayerOptions& options) {
  const int64_t width = checked_width(x, indices, options);
  if (const Shape& gate = experts.gate.shape(); gate.size() != 3 || gate[2] != width || experts.up.shape() != gate ||
                                                experts.down.shape() != Shape{gate[0], width, gate[1]}) {
    fail("expert_layer: gate, up and down are {0}, {1} and {2}, but must be [G,I,{3}], [G,I,{3}] and [G,{3},I]",
         to_string(experts.gate.type()), to_string(experts.up.type()), to_string(experts.down.type()), width);
  }
  const auto hidden = [&](const MatmulOperand& sorted, const Value& counts) {
    const ops::Projection projection{.counts = counts, .precision = options.precision};
    const Value gate = ops::project(sorted, experts.gate, projection);
    return glu(gate, ops::project(sorted, experts.up, projection), options.activation, options.glu);
  };
  return routed(x, indices, weights, hidden, experts.down, {}, options);
}

Value expert_layer(const Value& x, const Value& indices, const Value& weights, const JoinedExperts& experts,
                   const ExpertLayerOptions& options) {
  const int64_t width = checked_width(x, indices, options);
  const Shape& gate_up = ops::data_of(experts.gate_up).shape();
  const Shape& down = ops::data_of(experts.down).shape();
  if (down.size() != 3 || down[1] != width || gate_up != Shape{down[0], 2 * down[2], width}) {
    fail("expert_layer: gate_up and down are [{0}] and [{1}], but must be [G,2I,{2}] and [G,{2},I]", join(gate_up, ","),
         join(down, ","), width);
  }
  const auto hidden = [&](const MatmulOperand& sorted, const Value& counts) {
    const ops::Projection projection{"gate_up", counts, experts.gate_up_bias, options.precision};
    const Value both = ops::project(sorted, experts.gate_up, projection);
    return glu(both, options.activation, {experts.interleaved, options.glu});
  };
  return routed(x, indices, weights, hidden, experts.down, experts.down_bias, options);
}

}  // namespace fusemm
