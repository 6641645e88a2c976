// Of fusemm/ops.h: finding the largest elements.

#include "ops/top_k.h"

#include <cmath>
#include <utility>

#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace {

// One warp searches a row, so longer ones are searched in pieces.
constexpr int64_t kPiece = 1024;

void check_ranked(std::string_view name, const Value& x) {
  if (!ir::holds(ir::is_float(x.dtype()) ? DType::F32 : DType::S32, x.dtype()))
    fail("{}({}): takes only types that f32 or s32 can hold", name, to_string(x.type()));
}

// Padding comes last, and so loses every tie. The pieces' winners stay in order, and so ties among them are right too.
Value best_of_pieces(const Value& x, int64_t k, int64_t piece) {
  const int64_t length = x.shape().back(), rows = x.type().elements() / length, pieces = ceil_div(length, piece);
  const bool is_float = ir::is_float(x.dtype());
  const Value wide = convert(reshape(x, {rows, length}), is_float ? DType::F32 : DType::S32);
  const Value padded = pad(wide, is_float ? -INFINITY : INT32_MIN, {0, 0}, {0, pieces * piece - length});
  const auto [values, places] = top_k(reshape(padded, {rows, pieces, piece}), k);
  const Value chosen = top_k(reshape(values, {rows, pieces * k}), k).indices;
  return chosen / static_cast<double>(k) * static_cast<double>(piece) +
         ops::take_along_rows(reshape(places, {rows, pieces * k}), chosen);
}

}  // namespace

// One maximum finds both: a key has the number's rank in its high half, and the index counted down in its low half.
Value argmax(const Value& x, int64_t axis) {
  check_ranked("argmax", x);
  const int64_t along = axis < 0 ? axis + x.rank() : axis;
  if (along < 0 || along >= x.rank() || x.shape()[along] < 1 || x.shape()[along] > INT32_MAX)
    fail("argmax({}): axis {} must exist, and have 1 to 2^31 - 1 elements", to_string(x.type()), axis);
  const Value index = ir::emit_beside(x, {ir::Op::Iota, {DType::S64, x.shape()}, {}, ir::DimensionAttributes{{along}}});
  Value rank = convert(x, DType::S32);
  if (ir::is_float(x.dtype())) {
    const Value wide = convert(x, DType::F32);
    const Value bits = bitcast(wide, DType::S32);
    rank = select(not_equal(wide, wide), INT32_MAX, select(bits < 0, -(bits & INT32_MAX), bits));
  }
  const Value key = shift_left(convert(rank, DType::S64), 32) | (INT32_MAX - index);
  return convert(INT32_MAX - (reduce_max(key, {axis}) & INT32_MAX), DType::S32);
}

TopK top_k(const Value& x, int64_t k) {
  Shape shape = x.shape();
  if (shape.empty() || k < 0 || k > shape.back())
    fail("top_k({}): k is {}, but must be from 0 to the size of the last dimension", to_string(x.type()), k);
  check_ranked("top_k", x);
  const int64_t length = std::exchange(shape.back(), k), piece = std::max(kPiece, 4 * k);
  const bool is_long = length > 2 * piece && length <= INT32_MAX && k > 0 && x.type().elements() > 0;
  const Value indices =
      is_long ? reshape(best_of_pieces(x, k, piece), shape) : ir::emit(ir::Op::TopK, {x}, {}, {DType::S32, shape});
  return {ops::take_along_rows(x, indices), indices};
}

Value ops::take_along_rows(const Value& x, const Value& indices) {
  const int64_t count = indices.type().elements();
  if (count == 0) return convert(indices, x.dtype());
  const int64_t k = indices.shape().back(), length = x.shape().back();
  const Value row = ir::emit_beside(x, {ir::Op::Iota, {DType::S64, {count / k, k}}, {}, ir::DimensionAttributes{{0}}});
  const Value places = reshape(row, indices.shape()) * static_cast<double>(length) + convert(indices, DType::S64);
  return take(reshape(x, {x.type().elements()}), places, 0);
}

}  // namespace fusemm
