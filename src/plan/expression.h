#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "host/scalar.h"
#include "ir/op.h"
#include "plan/access.h"

namespace fusemm::plan {

using ValueId = int;

/// Moves a column within its aligned run, by setting the bits of `mask` to those of `bits`. So both columns of a pair
/// that RoPE rotates can name the first, or the second.
struct ColumnMove {
  int64_t mask = 0, bits = 0;

  int64_t operator()(int64_t column) const { return (column & ~mask) | bits; }
  bool operator==(const ColumnMove&) const = default;
};

/// The columns from `begin` up to `end`.
struct Section {
  int64_t begin = 0, end = 0;

  bool contains(int64_t column) const { return column >= begin && column < end; }
  auto operator<=>(const Section&) const = default;
};

/// One scalar of an expression, as a function of the point. It is always rounded or wrapped to its `dtype`:
/// where fusion skips a rounding it says so by giving the value a wider type. A back end that cannot round a
/// loaded value to a 16-bit float may use it as it is, and has no other say.
struct Value {
  enum class Kind : std::uint8_t {
    Constant,     ///< `constant`.
    Accumulator,  ///< The step's sum in this row, at the column that `move` gives. With `axes`, it varies only so.
    Coordinate,   ///< The point's coordinate along the one axis in `axes`, as S64.
    Load,         ///< The element at `access`, moved by the S64 operand if there is one. Always in bounds.
    Pointwise,    ///< `op` of the operands.
    Reduce,       ///< The operand combined by `op` over `axes`, starting from the identity.
  };

  Kind kind = Kind::Constant;
  DType dtype = DType::F32;
  ir::Op op = ir::Op::Add;
  std::vector<ValueId> operands;
  host::Scalar constant;
  Access access;
  Axes axes = 0;
  int accumulator = 0;  ///< Which of the step's two.
  int64_t block = 0;    ///< Unless 0, a reduction spans only each aligned run of this many columns.
  ColumnMove move;

  bool operator==(const Value&) const = default;
};

/// Writes a value, converted to the access's type, once for each point of `axes`. The other coordinates are 0, and the
/// value does not vary with them. No two points write the same element, and no step reads what it writes.
struct Store {
  ValueId value = 0;
  Access access;
  Axes axes = kAllAxes;
  /// An S64 that moves the element, in a map without reductions or by rows in a matmul. Points may then share one.
  std::optional<ValueId> shift;
  int64_t block = 0;  ///< Unless 0, only the first of each aligned run of this many columns writes.
  /// With a shift: a Pred, without which a point writes nothing.
  std::optional<ValueId> mask;
  /// In a matmul: the only columns that write, such as the keys' among those of QKV. It starts at a multiple of its
  /// size.
  std::optional<Section> section;

  /// Its value, shift and mask.
  std::vector<ValueId> operands() const;
  bool operator==(const Store&) const = default;
};

/// A matmul's epilogue or the body of a map. Operands come before their users, and every value reaches a store.
///
/// Reductions are of three sorts.
/// - A *block reduction* has a `block`, which divides the columns, and is over exactly Column. Any later value may use
///   it, and it varies along every axis. In a matmul it is a Maximum or an Add over F32, of a value that uses no other
///   reduction, and its block is the epilogue's reach (plan/features.h).
/// - A *row reduction* is a map's reduction over exactly Column. Any later value may use it.
/// - Every other one is a *grid maximum*: Maximum over F32 or S64, known only once all blocks are done. Its users, and
///   their stores, span exactly the axes that it keeps, and use no accumulator and no row reduction.
struct Expression {
  std::vector<Value> values;
  std::vector<Store> stores;

  /// For each value, the axes along which it may vary.
  std::vector<Axes> variation() const;
  /// Without the values that reach no store.
  Expression pruned() const;
  /// Makes the stores follow their values to new ids.
  void rename_stored(const std::vector<ValueId>& renamed);

  bool operator==(const Expression&) const = default;
};

/// A loop over rows and columns. There is at least one row; only a reduction has no columns.
struct Map {
  int64_t rows = 1, columns = 1;
  Expression body;

  Point extent() const { return {1, rows, columns}; }
  bool operator==(const Map&) const = default;
};

}  // namespace fusemm::plan
