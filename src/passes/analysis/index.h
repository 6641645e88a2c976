#pragma once

#include <array>
#include <compare>
#include <functional>
#include <vector>

#include "ir/graph.h"
#include "plan/access.h"

namespace fusemm::passes {

using ir::Dims;
using ir::NodeId;
using plan::Axis;
using plan::Batch;
using plan::Column;
using plan::Point;
using plan::Row;

/// (variable / divisor % modulus) * stride.
struct Digit {
  int variable = 0;  ///< An Axis, or above them a value that the step computes.
  int64_t divisor = 1;
  int64_t modulus = 0;  ///< 0 means none.
  int64_t extent = 1;   ///< The variable lies in [0, extent).
  int64_t stride = 1;

  int64_t count() const { return modulus != 0 ? modulus : ceil_div(extent, divisor); }
  auto operator<=>(const Digit&) const = default;
};

/// Which element of a tensor a point of a step means: its row-major position, as a canonical sum of digits. A reshape
/// therefore changes nothing. An index that cannot be written so is *unknown*, and so is all that is made from it.
class Index {
 public:
  Index(int64_t constant = 0) : base_(constant) {}  // NOLINT(google-explicit-constructor)
  Index(int64_t base, std::vector<Digit> digits);
  static Index variable(int variable, int64_t extent) { return {0, {{.variable = variable, .extent = extent}}}; }
  static Index unknown();

  bool is_known() const { return known_; }
  bool is_constant() const { return known_ && digits_.empty(); }
  int64_t base() const { return base_; }
  const std::vector<Digit>& digits() const { return digits_; }
  /// Bounds, which need not be reached.
  int64_t least() const;
  int64_t most() const;
  plan::Axes axes() const;
  /// For each axis, the length of the aligned runs over which the index is constant; 0 where it does not vary.
  Point blocks() const;

  friend Index operator+(const Index& left, const Index& right);
  friend Index operator*(const Index& index, int64_t factor);
  friend Index operator-(const Index& left, const Index& right) { return left + right * -1; }
  auto operator<=>(const Index&) const = default;

 private:
  int64_t base_ = 0;
  std::vector<Digit> digits_;
  bool known_ = true;
};

/// Turns a non-negative index into a variable of its own, which any number divides. Without one, such a division is
/// unknown.
using Namer = std::function<Index(const Index&)>;

struct Division {
  Index quotient, remainder;
};
Division divide(const Index& index, int64_t divisor, const Namer& namer = {});

/// What each axis stands for.
using Frame = std::array<Index, 3>;
Frame frame_of(const Point& extent);
Index substitute(const Index& index, const Frame& frame, const Namer& namer = {});

/// Gives each element of a shape an offset.
struct View {
  Shape shape;
  Dims strides;
  int64_t base = 0;

  static View dense(const Shape& shape);
  Index offset(const Index& index, const Namer& namer = {}) const;
};

int64_t product_of(const Shape& shape);
/// The position within `dimensions`, taken in that order, of an element of `shape`.
Index project(const Shape& shape, const Dims& dimensions, const Index& index, const Namer& namer = {});
/// The inverse of project: the element of `shape` that is at `index` within `dimensions` and at 0 in the others.
Index embed(const Shape& shape, const Dims& dimensions, const Index& index, const Namer& namer = {});

/// Whether each element of the operation's result is one fixed element of its only operand.
constexpr bool is_view(ir::Op op) { return op >= ir::Op::Broadcast && op <= ir::Op::Reverse; }
/// The element of a view's operand that is at `index` in the view.
Index source_of(const ir::Graph& graph, NodeId view, const Index& index, const Namer& namer = {});

/// The digits of `offset` that belong to axes, as an access.
plan::Access to_access(plan::BufferId buffer, DType dtype, const Index& offset);
Index to_index(const plan::Access& access, const Point& extent);

/// The dimensions of one operand of a matmul, by the axis that they make up.
std::array<Dims, 3> operand_dimensions(const ir::Graph& graph, const ir::Node& dot, int side);

/// An operand over (batch, row, k). An empty one has no index.
struct OperandSpace {
  Point extent{};
  Index index;
};
OperandSpace operand_space(const Shape& shape, const std::array<Dims, 3>& dimensions);

}  // namespace fusemm::passes
