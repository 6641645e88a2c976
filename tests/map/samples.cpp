#include "tests/map/samples.h"

#include <algorithm>

namespace fusemm::map_test {

using ir::Op;
using plan::Column;
using plan::Row;
using plan::ValueId;
using Kind = plan::Value::Kind;
using enum DType;

ValueId MapBuilder::add(plan::Value value) {
  map_.body.values.push_back(std::move(value));
  return static_cast<ValueId>(map_.body.values.size()) - 1;
}

ValueId MapBuilder::constant(double number, DType dtype) {
  return add({.kind = Kind::Constant, .dtype = dtype, .constant = host::convert(number, dtype)});
}

ValueId MapBuilder::load(DType dtype, const Terms& terms, int64_t base) {
  return add({.kind = Kind::Load, .dtype = dtype, .access = access(plan::Buffer::Role::Parameter, dtype, terms, base)});
}

ValueId MapBuilder::moved_load(DType dtype, const Terms& terms, ValueId distance, int64_t most) {
  const ValueId value = load(dtype, terms);
  map_.body.values[value].operands = {distance};
  buffers_.back().bytes += ir::bytes_of(dtype, most);
  return value;
}

ValueId MapBuilder::convert(ValueId value, DType dtype) {
  if (map_.body.values[value].dtype == dtype) return value;
  return add({.kind = Kind::Pointwise, .dtype = dtype, .op = Op::Convert, .operands = {value}});
}

ValueId MapBuilder::apply(Op op, std::vector<ValueId> operands) {
  const DType dtype = map_.body.values[operands.back()].dtype;
  return add({.kind = Kind::Pointwise, .dtype = dtype, .op = op, .operands = std::move(operands)});
}

ValueId MapBuilder::reduce(Op op, ValueId value, plan::Axes axes) {
  return add(
      {.kind = Kind::Reduce, .dtype = map_.body.values[value].dtype, .op = op, .operands = {value}, .axes = axes});
}

void MapBuilder::store(ValueId value, DType dtype, const Terms& terms, int64_t base) {
  plan::Axes axes = plan::bit(plan::Batch);
  for (const plan::Term& term : terms) axes |= plan::bit(term.axis);
  map_.body.stores.push_back({value, access(plan::Buffer::Role::Result, dtype, terms, base), axes});
}

ValueId MapBuilder::reduce_blocks(Op op, ValueId value, int64_t block) {
  const ValueId total = reduce(op, value);
  map_.body.values[total].block = block;
  return total;
}

void MapBuilder::store_blocks(ValueId value, int64_t block, bool is_row_major) {
  store(value, F32, {{Row, is_row_major ? columns() / block : 1}, {Column, is_row_major ? 1 : rows(), block}});
  map_.body.stores.back().block = block;
}

plan::Access MapBuilder::access(plan::Buffer::Role role, DType dtype, Terms terms, int64_t base) {
  std::erase_if(terms, [&](const plan::Term& term) { return map_.extent()[term.axis] <= 1 || term.stride == 0; });
  int64_t last = base;
  for (const plan::Term& term : terms) {
    const int64_t steps = term.modulus != 0 ? term.modulus : ceil_div(map_.extent()[term.axis], term.divisor);
    last += (steps - 1) * std::max<int64_t>(term.stride, 0);
  }
  buffers_.push_back({.role = role, .bytes = ir::bytes_of(dtype, last + 1), .alignment = 16});
  dtypes_.push_back(dtype);
  return {.buffer = static_cast<plan::BufferId>(buffers_.size()) - 1, .dtype = dtype, .base = base, .terms = terms};
}

MapBuilder Sample::build(int64_t row_count) const {
  MapBuilder builder(row_count, columns);
  body(builder);
  return builder;
}

namespace {

using Body = std::function<void(MapBuilder&)>;

Body copy(DType from, DType to) {
  return [=](MapBuilder& m) { m.store(m.load(from, m.row_major()), to, m.row_major()); };
}

Body transpose(DType from, DType to) {
  return [=](MapBuilder& m) { m.store(m.load(from, m.column_major()), to, m.row_major()); };
}

Body row_total(Op combiner, DType dtype) {
  return [=](MapBuilder& m) { m.store(m.reduce(combiner, m.load(dtype, m.row_major())), dtype, m.by_row()); };
}

void column_sums(MapBuilder& m) { m.store(m.reduce(Op::Add, m.load_float(BF16, m.column_major())), F32, m.by_row()); }

void gated_silu(MapBuilder& m) {
  const ValueId gate = m.load_float(BF16, m.row_major());
  const ValueId silu = m.apply(Op::Multiply, {gate, m.apply(Op::Logistic, {gate})});
  m.store(m.apply(Op::Multiply, {silu, m.load_float(BF16, m.row_major())}), BF16, m.row_major());
}

void stores_of_every_rank(MapBuilder& m) {
  const ValueId whole = m.apply(Op::Abs, {m.load(F32, {})});
  const ValueId by_row = m.apply(Op::Add, {m.load(F32, m.by_row()), whole});
  const ValueId by_column = m.apply(Op::Negate, {m.load_float(F16, m.by_column())});
  m.store(whole, F32, {});
  m.store(by_row, F32, m.by_row());
  m.store(by_column, F16, m.by_column());
  m.store(m.apply(Op::Multiply, {by_row, by_column}), BF16, m.row_major());
}

void dequantize_groups(MapBuilder& m) {
  const ValueId scale = m.load_float(F16, {{Row, ceil_div(m.columns(), 128)}, {Column, 1, 128}});
  m.store(m.apply(Op::Multiply, {m.load_float(S4, m.row_major()), scale}), BF16, m.row_major());
}

void pack_fragments(MapBuilder& m) {
  m.store(m.load(U4, m.row_major()), U4,
          {{Row, 8, 1, 8},
           {Row, 1, 8, 2},
           {Row, 16 * m.columns(), 16},
           {Column, 4, 1, 2},
           {Column, 64, 2, 4},
           {Column, 2, 8, 2},
           {Column, 256, 16}});
}

void misaligned_and_reversed(MapBuilder& m) {
  const ValueId reversed = m.load(BF16, {{Row, m.columns()}, {Column, -1}}, m.columns() - 1);
  m.store(m.apply(Op::Add, {reversed, m.load(BF16, m.row_major(), 1)}), BF16, m.row_major(), 2);
}

void gather_rows(MapBuilder& m) {
  const ValueId distance = m.convert(m.load(U8, m.by_row()), S64);
  const ValueId column = m.add({.kind = Kind::Coordinate, .dtype = S64, .axes = plan::bit(Column)});
  m.store(m.apply(Op::Add, {m.convert(m.moved_load(S4, m.by_column(), distance, 256), S64), column}), S32,
          m.row_major());
}

void softmax(MapBuilder& m) {
  const ValueId x = m.load_float(BF16, m.row_major());
  const ValueId weight = m.apply(Op::Exp, {m.apply(Op::Subtract, {x, m.reduce(Op::Maximum, x)})});
  m.store(m.apply(Op::Divide, {weight, m.reduce(Op::Add, weight)}), BF16, m.row_major());
}

// By rows if `block` is 0.
void quantize_rows(MapBuilder& m, ValueId x, int64_t block = 0) {
  const ValueId largest = m.reduce_blocks(Op::Maximum, m.apply(Op::Abs, {x}), block);
  const ValueId scale = m.apply(Op::Divide, {largest, m.constant(448)});
  const ValueId scaled = m.apply(Op::Divide, {x, scale});
  m.store(m.convert(m.apply(Op::Clamp, {m.constant(-448), scaled, m.constant(448)}), E4M3), E4M3, m.row_major());
  block == 0 ? m.store(scale, F32, m.by_row()) : m.store_blocks(scale, block, /*is_row_major=*/true);
}

void quantize(MapBuilder& m) { quantize_rows(m, m.load_float(BF16, m.row_major())); }

ValueId normalized(MapBuilder& m) {
  const ValueId x = m.load_float(BF16, m.row_major());
  const ValueId squares = m.reduce(Op::Add, m.apply(Op::Multiply, {x, x}));
  const ValueId mean = m.apply(Op::Divide, {squares, m.constant(static_cast<double>(m.columns()))});
  const ValueId normal = m.apply(Op::Multiply, {x, m.apply(Op::Rsqrt, {mean})});
  return m.apply(Op::Multiply, {normal, m.load_float(BF16, m.by_column())});
}

void normalize_and_quantize(MapBuilder& m) { quantize_rows(m, normalized(m)); }
void normalize_into_blocks(MapBuilder& m) { quantize_rows(m, normalized(m), 128); }

void whole_maximum_of(MapBuilder& m, ValueId x) {
  const ValueId amax = m.reduce(Op::Maximum, m.apply(Op::Abs, {x}), plan::bit(Row) | plan::bit(Column));
  m.store(m.apply(Op::Divide, {amax, m.constant(448)}), F32, {});
}

void cast_with_maximum(MapBuilder& m) {
  const ValueId x = m.load_float(BF16, m.row_major());
  m.store(x, E5M2, m.row_major());
  whole_maximum_of(m, x);
}

void column_maxima(MapBuilder& m) {
  m.store(m.reduce(Op::Maximum, m.load_float(BF16, m.row_major()), plan::bit(Row)), F32, m.by_column());
}

void cast_and_transpose(MapBuilder& m) {
  const ValueId x = m.load_float(BF16, m.row_major());
  m.store(x, E4M3, m.row_major());
  m.store(x, E4M3, m.column_major());
  whole_maximum_of(m, x);
}

void all_reductions(MapBuilder& m) {
  const ValueId x = m.load(F32, m.row_major());
  const ValueId centred = m.apply(Op::Subtract, {x, m.reduce(Op::Minimum, x)});
  m.store(m.reduce(Op::Maximum, centred, plan::bit(Row)), F32, m.by_column());
  whole_maximum_of(m, centred);
}

void transposed_blocks_and_maximum(MapBuilder& m) {
  const ValueId x = m.load(F32, m.column_major());
  const ValueId least = m.reduce_blocks(Op::Minimum, x, 64);
  m.store_blocks(least, 64, /*is_row_major=*/false);
  m.store(m.reduce(Op::Maximum, least, plan::bit(Row) | plan::bit(Column)), F32, {});
}

}  // namespace

const std::vector<Sample>& samples() {
  static const std::vector<Sample> all{
      {"one_element", 1, 1, copy(F64, F16)},
      {"one_long_row", 1, 70000, copy(BF16, E4M3)},
      {"one_column", 1500, 1, copy(S8, F32)},
      {"short_rows", 700, 3, copy(F32, BF16)},
      {"whole_bytes_of_nibbles", 37, 66, copy(S8, S4)},
      {"single_nibbles", 24, 33, copy(U4, U4)},
      {"gated_silu", 19, 2056, gated_silu},
      {"stores_of_every_rank", 70, 2312, stores_of_every_rank},
      {"dequantize_groups", 21, 384, dequantize_groups},
      {"pack_fragments", 48, 160, pack_fragments},
      {"misaligned_and_reversed", 13, 200, misaligned_and_reversed},
      {"gather_rows", 45, 72, gather_rows},
      {"transpose_bytes", 528, 208, transpose(E4M3, E4M3)},
      {"transpose_ragged_bytes", 131, 77, transpose(S8, S8)},
      {"transpose_nibbles", 288, 96, transpose(S4, S4)},
      {"transpose_halves", 136, 200, transpose(BF16, BF16)},
      {"transpose_and_narrow", 68, 88, transpose(F32, F16)},
      {"cast_and_transpose", 272, 144, cast_and_transpose},
      {"quantize_blocks", 83, 128, quantize},
      {"quantize_4096", 5, 4096, quantize},
      {"quantize_28672", 3, 28672, quantize},
      {"normalize_7168", 3, 7168, normalize_and_quantize},
      {"normalize_16384", 2, 16384, normalize_and_quantize},
      {"normalize_into_blocks", 3, 7040, normalize_into_blocks},
      {"normalize_into_few_blocks", 21, 384, normalize_into_blocks},
      {"normalize_into_swept_blocks", 2, 40064, normalize_into_blocks},
      {"transposed_blocks_and_maximum", 20, 192, transposed_blocks_and_maximum},
      {"softmax_ragged", 9, 1001, softmax},
      {"softmax_32768", 2, 32768, softmax},
      {"softmax_swept", 3, 50264, softmax},
      {"sum_of_nothing", 40, 0, row_total(Op::Add, F32)},
      {"sum_of_doubles", 7, 777, row_total(Op::Add, F64)},
      {"wrapping_product", 300, 5, row_total(Op::Multiply, S8)},
      {"parity", 11, 2000, row_total(Op::Xor, Pred)},
      {"least_integer", 6, 300, row_total(Op::Minimum, S64)},
      {"column_sums", 72, 1100, column_sums},
      {"ragged_column_sums", 35, 90, column_sums},
      {"cast_with_maximum", 1200, 1032, cast_with_maximum},
      {"column_maxima", 333, 200, column_maxima},
      {"all_reductions", 50, 100, all_reductions},
      {"all_reductions_swept", 5, 20001, all_reductions},
  };
  return all;
}

}  // namespace fusemm::map_test
