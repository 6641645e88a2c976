#include "plan/scale_table.h"

#include "plan/matrix.h"

namespace fusemm::plan {
namespace {

constexpr int64_t kBlock = ScaleTable::kBlock;

ScaleTable table_of(bool has_tiles, int64_t rows, int64_t k) {
  const int64_t blocks = ceil_div(k, kBlock);
  const int64_t block_rows = has_tiles ? kBlock : 1;
  const int64_t row_stride = has_tiles ? round_up(blocks, 4) : 1;
  ScaleTable table{.block_rows = block_rows,
                   .elements = has_tiles ? ceil_div(rows, kBlock) * row_stride : blocks * rows};
  if (rows > block_rows) table.terms.push_back({.axis = Row, .stride = row_stride, .divisor = block_rows});
  if (blocks > 1) table.terms.push_back({.axis = Column, .stride = has_tiles ? 1 : rows, .divisor = kBlock});
  return table;
}

}  // namespace

bool ScaleTable::holds(const Access& scale, std::span<const Buffer> buffers) const {
  return scale.dtype == DType::F32 && scale.terms == terms && address_of(scale, buffers).alignment >= 16 &&
         ir::bytes_of(DType::F32, scale.base + elements) <= buffers[scale.buffer].bytes;
}

std::optional<std::array<ScaleTable, 2>> scale_tables_for(const Matmul& matmul) {
  const auto fits = [](const Operand& operand) {
    return ir::is_fp8(operand.data.dtype) && operand.scale && operand.scale->block(Column) % kBlock == 0 &&
           !operand.zero && !operand.offset && operand.constant_zero == 0;
  };
  if (matmul.batch != 1 || matmul.compute != DType::E4M3 || !fits(matmul.a) || !fits(matmul.b)) return std::nullopt;
  const bool b_has_tiles = matmul.b.scale->block(Row) % kBlock == 0;
  const bool a_has_tiles = matmul.a.scale->block(Row) % kBlock == 0 && !b_has_tiles;
  return std::array{table_of(a_has_tiles, matmul.m, matmul.k), table_of(b_has_tiles, matmul.n, matmul.k)};
}

}  // namespace fusemm::plan
