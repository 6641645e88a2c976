// The builder's data movement and contractions.

#include <algorithm>
#include <cmath>

#include "ir/graph.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace {

using ir::Dims;
using ir::Op;

// An axis out of range is left as it is, for the verifier to report.
Dims from_start(Axes axes, int64_t rank) {
  for (int64_t& axis : axes) {
    if (axis < 0 && axis >= -rank) axis += rank;
  }
  return axes;
}

Value reduce_from_identity(Op combiner, const Value& x, const Axes& axes, bool keep_axes) {
  Tensor identity({x.dtype(), {}});
  identity.set(0, ir::identity_of(combiner, x.dtype()));
  if (std::isnan(identity.at(0))) fail("reduce({}): the type has no 0 to start from", to_string(x.type()));
  return ir::reduce(combiner, x, ir::constant_beside(x, std::move(identity)), axes, keep_axes);
}

// With -1 for each index that a later one repeats.
Value without_repeats(const Value& indices) {
  const int64_t count = indices.type().elements();
  const Value all = convert(reshape(indices, {count}), DType::S64);
  const Value place = ir::emit_beside(all, {Op::Iota, all.type(), {}, ir::DimensionAttributes{{0}}});
  const Value repeats = equal(reshape(all, {count, 1}), all) & (reshape(place, {count, 1}) < place);
  return reshape(select(reduce_or(repeats, {1}), -1, all), indices.shape());
}

}  // namespace

Value broadcast_to(const Value& x, const Shape& shape) {
  const Dims all = ir::all_dimensions(std::ssize(shape));
  return broadcast_in_dim(x, shape, Dims(all.end() - std::min(x.rank(), std::ssize(shape)), all.end()));
}

// The graph's own broadcast only adds dimensions, so stretched ones are dropped and the rest put in order first.
Value broadcast_in_dim(const Value& x, const Shape& shape, const Axes& axes) {
  const Dims places = from_start(axes, std::ssize(shape));
  const auto refuse = [&] {
    fail("broadcast({}): cannot become dimensions {{{}}} of [{}]", to_string(x.type()), join(axes, ","),
         join(shape, ","));
  };
  if (std::ssize(places) != x.rank()) refuse();
  Dims kept;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (places[i] < 0 || places[i] >= std::ssize(shape) || std::ranges::count(places, places[i]) > 1) refuse();
    if (x.shape()[i] == shape[places[i]]) {
      kept.push_back(i);
    } else if (x.shape()[i] != 1) {
      refuse();
    }
  }
  const Dims targets = ir::pick(places, kept);
  Dims order = ir::all_dimensions(std::ssize(kept));
  std::ranges::sort(order, {}, [&](int64_t i) { return targets[i]; });
  Value source = transpose(reshape(x, ir::pick(x.shape(), kept)), order);
  if (source.shape() == shape) return source;
  return ir::emit(Op::Broadcast, {source}, ir::DimensionAttributes{ir::pick(targets, order)}, {x.dtype(), shape});
}

Value reshape(const Value& x, Shape shape) {
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    TensorType known{x.dtype(), shape};
    known.shape[open - shape.begin()] = 1;
    ir::verify_type(known);
    if (known.elements() == 0 || x.type().elements() % known.elements() != 0) {
      fail("reshape({}): {} elements do not make [{}]", to_string(x.type()), x.type().elements(), join(shape, ","));
    }
    *open = x.type().elements() / known.elements();
  }
  return shape == x.shape() ? x : ir::emit(Op::Reshape, {x}, {}, {x.dtype(), std::move(shape)});
}

Value transpose(const Value& x, const Axes& permutation) {
  const Dims dimensions = from_start(permutation, x.rank());
  return dimensions == ir::all_dimensions(x.rank()) ? x
                                                    : ir::emit(Op::Transpose, {x}, ir::DimensionAttributes{dimensions});
}

Value transpose(const Value& x) {
  if (x.rank() < 2) fail("transpose({}): needs at least two dimensions", to_string(x.type()));
  return transpose(x, ir::concatenated(ir::all_dimensions(x.rank() - 2), {-1, -2}));
}

Value reverse(const Value& x, const Axes& axes) {
  return ir::emit(Op::Reverse, {x}, ir::DimensionAttributes{from_start(axes, x.rank())});
}

Value slice(const Value& x, const Shape& start, const Shape& limit, const Shape& step) {
  const ir::SliceAttributes range{start, limit, step.empty() ? Dims(x.rank(), 1) : step};
  if (range == ir::SliceAttributes{Dims(x.rank(), 0), x.shape(), Dims(x.rank(), 1)}) return x;
  return ir::emit(Op::Slice, {x}, range);
}

Value pad(const Value& x, const ValueOrNumber& fill, const Shape& low, const Shape& high, const Shape& interior) {
  const Dims zeros(x.rank(), 0);
  const ir::PadAttributes amounts{low, high, interior.empty() ? zeros : interior};
  if (amounts == ir::PadAttributes{zeros, zeros, zeros}) return x;
  return ir::emit(Op::Pad, {x, ir::value_like(x, fill)}, amounts);
}

Value concatenate(const std::vector<Value>& parts, int64_t axis) {
  return ir::emit(Op::Concatenate, parts,
                  ir::DimensionAttributes{from_start({axis}, parts.empty() ? 0 : parts[0].rank())});
}

Value dynamic_slice(const Value& x, const std::vector<Value>& starts, const Shape& sizes) {
  return ir::emit(Op::DynamicSlice, ir::concatenated({x}, starts), {}, {x.dtype(), sizes});
}

Value dynamic_update_slice(const Value& x, const Value& update, const std::vector<Value>& starts) {
  return ir::emit(Op::DynamicUpdateSlice, ir::concatenated({x, update}, starts));
}

Value take(const Value& x, const Value& indices, int64_t axis) {
  return ir::emit(Op::Gather, {x, indices}, ir::DimensionAttributes{from_start({axis}, x.rank())});
}

Value scatter(const Value& x, const Value& indices, const Value& updates) {
  // A nibble is cleared and then set, so two writers could leave a mix of their values.
  const bool could_mix = ir::is_sub_byte(x.dtype()) && ir::is_integer(indices.dtype());
  return ir::emit(Op::Scatter, {x, updates, could_mix ? without_repeats(indices) : indices});
}

Value ir::reduce(Op combiner, const Value& x, const Value& initial, const Axes& axes, bool keep_axes) {
  const Dims dimensions = from_start(axes, x.rank());
  Value reduced = emit(Op::Reduce, {x, initial}, ReduceAttributes{dimensions, combiner});
  if (!keep_axes) return reduced;
  Shape shape = x.shape();
  for (const int64_t dimension : dimensions) shape[dimension] = 1;
  return reshape(reduced, shape);
}

Value reduce_sum(const Value& x, const Axes& axes, bool keep_axes) {
  return reduce_from_identity(Op::Add, x, axes, keep_axes);
}
Value reduce_product(const Value& x, const Axes& axes, bool keep_axes) {
  return reduce_from_identity(Op::Multiply, x, axes, keep_axes);
}
Value reduce_max(const Value& x, const Axes& axes, bool keep_axes) {
  return reduce_from_identity(Op::Maximum, x, axes, keep_axes);
}
Value reduce_min(const Value& x, const Axes& axes, bool keep_axes) {
  return reduce_from_identity(Op::Minimum, x, axes, keep_axes);
}
Value reduce_and(const Value& x, const Axes& axes, bool keep_axes) {
  return reduce_from_identity(Op::And, x, axes, keep_axes);
}
Value reduce_or(const Value& x, const Axes& axes, bool keep_axes) {
  return reduce_from_identity(Op::Or, x, axes, keep_axes);
}
Value reduce_xor(const Value& x, const Axes& axes, bool keep_axes) {
  return reduce_from_identity(Op::Xor, x, axes, keep_axes);
}

Value dot_general(const Value& lhs, const Value& rhs, const DotOptions& options) {
  const ir::DotAttributes dot{
      .lhs_batch = from_start(options.lhs_batch, lhs.rank()),
      .lhs_contracting = from_start(options.lhs_contracting, lhs.rank()),
      .rhs_batch = from_start(options.rhs_batch, rhs.rank()),
      .rhs_contracting = from_start(options.rhs_contracting, rhs.rank()),
      .precision = options.precision,
  };
  const DType dtype = options.result_type.value_or(ir::promote(lhs.dtype(), rhs.dtype()));
  return ir::emit(Op::Dot, {lhs, rhs}, dot, {dtype, {}});
}

}  // namespace fusemm
