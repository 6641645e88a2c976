#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/backend.h"

namespace fusemm::map_test {

/// Spells out a map step with its buffers, whatever fusion would have made.
class MapBuilder {
 public:
  using Terms = std::vector<plan::Term>;

  MapBuilder(int64_t rows, int64_t columns) : map_{.rows = rows, .columns = columns} {}

  int64_t rows() const { return map_.rows; }
  int64_t columns() const { return map_.columns; }
  Terms row_major() const { return {{plan::Row, columns()}, {plan::Column, 1}}; }
  Terms column_major() const { return {{plan::Row, 1}, {plan::Column, rows()}}; }
  static Terms by_row() { return {{plan::Row, 1}}; }
  static Terms by_column() { return {{plan::Column, 1}}; }

  plan::ValueId add(plan::Value value);
  plan::ValueId constant(double number, DType dtype = DType::F32);
  /// From a new buffer.
  plan::ValueId load(DType dtype, const Terms& terms, int64_t base = 0);
  plan::ValueId convert(plan::ValueId value, DType dtype);
  /// The same, widened to F32.
  plan::ValueId load_float(DType dtype, const Terms& terms) { return convert(load(dtype, terms), DType::F32); }
  /// In the type of the last operand.
  plan::ValueId apply(ir::Op op, std::vector<plan::ValueId> operands);
  plan::ValueId reduce(ir::Op op, plan::ValueId value, plan::Axes axes = plan::bit(plan::Column));
  /// To a new buffer, over the axes that the value's reductions and `terms` leave.
  void store(plan::ValueId value, DType dtype, const Terms& terms, int64_t base = 0);
  plan::ValueId reduce_blocks(ir::Op op, plan::ValueId value, int64_t block);
  /// One F32 for each block, row-major or column-major.
  void store_blocks(plan::ValueId value, int64_t block, bool is_row_major);
  /// Makes `load` read further on by `distance`, which is from 0 to `most`.
  plan::ValueId moved_load(DType dtype, const Terms& terms, plan::ValueId distance, int64_t most);

  plan::Step step() const { return {.work = map_}; }
  const std::vector<plan::Buffer>& buffers() const { return buffers_; }
  DType dtype_of(plan::BufferId buffer) const { return dtypes_[buffer]; }

 private:
  plan::Access access(plan::Buffer::Role role, DType dtype, Terms terms, int64_t base);

  plan::Map map_;
  std::vector<plan::Buffer> buffers_;
  std::vector<DType> dtypes_;
};

struct Sample {
  std::string name;
  int64_t rows = 1, columns = 1;
  std::function<void(MapBuilder&)> body;

  MapBuilder build(int64_t row_count) const;
  MapBuilder build() const { return build(rows); }
};

/// Maps that between them take every path of the generator, at sizes that leave partial tiles.
const std::vector<Sample>& samples();

}  // namespace fusemm::map_test
