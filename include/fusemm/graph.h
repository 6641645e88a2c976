#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "fusemm/error.h"
#include "fusemm/tensor.h"
#include "fusemm/types.h"

namespace fusemm {
namespace detail {
struct GraphState;
struct GraphAccess;
}  // namespace detail

/// Positions of dimensions. A negative one counts from the end.
using Axes = std::vector<std::int64_t>;

/// A tensor that a graph computes. Each function below that takes values appends to their graph, with the meaning
/// that the operation has in XLA, and throws an Error at once if shapes or types do not fit.
class Value {
 public:
  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  std::int64_t rank() const { return static_cast<std::int64_t>(type_.shape.size()); }

  /// Sets the name that explanations and printed graphs show.
  Value named(std::string name) const;

 private:
  friend detail::GraphAccess;
  Value() = default;

  std::shared_ptr<detail::GraphState> state_;
  int node_ = 0;
  TensorType type_;
};

/// A program of static shapes, from parameters to outputs.
///
///     Graph graph;
///     Value x = graph.parameter({DType::BF16, {16, 4096}});
///     graph.output(maximum(x * 2, 0));
///
/// A copy costs next to nothing, may go to another thread, and does not change when the original grows. Values belong
/// to the graph that made them, not to its copies.
class Graph {
 public:
  Graph();
  Graph(const Graph& other);
  Graph& operator=(const Graph& other);
  Graph(Graph&&) noexcept = default;
  Graph& operator=(Graph&&) noexcept = default;
  ~Graph() = default;

  /// Reads HLO or StableHLO text, whichever it is. `file_name` only labels errors.
  static Graph parse(std::string_view text, std::string_view file_name = "");
  static Graph read(const std::string& path);

  /// Parameters and outputs are numbered in the order of these calls.
  Value parameter(TensorType type, Layout layout = {});
  void output(const Value& value, Layout layout = {});

  Value constant(Tensor tensor);
  Value scalar(DType dtype, double number);
  /// Each element is its own position along `axis`.
  Value iota(TensorType type, std::int64_t axis);

  std::vector<TensorType> parameter_types() const;
  std::vector<TensorType> result_types() const;
  /// With their strides spelled out.
  std::vector<Layout> parameter_layouts() const;
  std::vector<Layout> result_layouts() const;

 private:
  friend detail::GraphAccess;
  std::shared_ptr<detail::GraphState> state_;
};

/// HLO text that `Graph::parse` reads back.
std::string to_string(const Graph& graph);

// Pointwise operations. Shapes broadcast as in NumPy, but element types are never promoted: use `convert`.

/// A value, or a plain number that takes the element type of the value beside it.
struct ValueOrNumber {
  ValueOrNumber(Value value) : content(std::move(value)) {}  // NOLINT(google-explicit-constructor)
  ValueOrNumber(double number) : content(number) {}          // NOLINT(google-explicit-constructor)
  std::variant<Value, double> content;
};

/// Overflow gives NaN in E4M3 and infinity in the other floats. Floats become integers by truncating and saturating.
Value convert(const Value& x, DType dtype);
/// The same bits as another type. A narrower type adds a last dimension, low bits first; a wider one consumes it.
Value bitcast(const Value& x, DType dtype);

Value operator-(const Value& x);
Value operator~(const Value& x);
Value abs(const Value& x);
Value sign(const Value& x);
Value floor(const Value& x);
Value ceil(const Value& x);
Value round_even(const Value& x);
Value round_away(const Value& x);
Value is_finite(const Value& x);
Value exp(const Value& x);
Value expm1(const Value& x);
Value log(const Value& x);
Value log1p(const Value& x);
Value logistic(const Value& x);
Value tanh(const Value& x);
Value erf(const Value& x);
Value erfc(const Value& x);
Value sqrt(const Value& x);
Value rsqrt(const Value& x);
Value cbrt(const Value& x);
Value sin(const Value& x);
Value cos(const Value& x);
Value tan(const Value& x);

Value operator+(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator-(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator*(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator/(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator%(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator&(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator|(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator^(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator<(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator<=(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator>(const ValueOrNumber& x, const ValueOrNumber& y);
Value operator>=(const ValueOrNumber& x, const ValueOrNumber& y);
Value equal(const ValueOrNumber& x, const ValueOrNumber& y);
Value not_equal(const ValueOrNumber& x, const ValueOrNumber& y);
Value maximum(const ValueOrNumber& x, const ValueOrNumber& y);
Value minimum(const ValueOrNumber& x, const ValueOrNumber& y);
Value power(const ValueOrNumber& x, const ValueOrNumber& y);
Value atan2(const ValueOrNumber& x, const ValueOrNumber& y);
Value shift_left(const ValueOrNumber& x, const ValueOrNumber& y);
Value shift_right_logical(const ValueOrNumber& x, const ValueOrNumber& y);
Value shift_right_arithmetic(const ValueOrNumber& x, const ValueOrNumber& y);

Value select(const Value& condition, const ValueOrNumber& yes, const ValueOrNumber& no);
Value clamp(const Value& x, const ValueOrNumber& low, const ValueOrNumber& high);
/// `number` in the element type and shape of `x`.
Value full_like(const Value& x, double number);

// Data movement.

/// As in NumPy: shapes line up at their ends, and a size of 1 stretches.
Value broadcast_to(const Value& x, const Shape& shape);
/// Dimension i of `x` becomes dimension axes[i] of the result. A size of 1 stretches.
Value broadcast_in_dim(const Value& x, const Shape& shape, const Axes& axes);
/// One size may be -1, for whatever is left.
Value reshape(const Value& x, Shape shape);
/// Dimension i of the result is dimension permutation[i] of `x`.
Value transpose(const Value& x, const Axes& permutation);
/// Swaps the last two dimensions.
Value transpose(const Value& x);
Value reverse(const Value& x, const Axes& axes);
/// An empty `step` means all ones.
Value slice(const Value& x, const Shape& start, const Shape& limit, const Shape& step = {});
/// `low` and `high` may be negative. An empty `interior` means all zeros.
Value pad(const Value& x, const ValueOrNumber& fill, const Shape& low, const Shape& high, const Shape& interior = {});
Value concatenate(const std::vector<Value>& parts, std::int64_t axis);
/// `starts` are scalar integers, one for each dimension, and are clamped so that the window fits.
Value dynamic_slice(const Value& x, const std::vector<Value>& starts, const Shape& sizes);
Value dynamic_update_slice(const Value& x, const Value& update, const std::vector<Value>& starts);
/// As in NumPy: the dimensions of `indices` take the place of `axis`. An index out of range is clamped, so -1 means 0.
Value take(const Value& x, const Value& indices, std::int64_t axis);
/// `x` with row `indices[i]` replaced by `updates[i]`. An index out of range, such as -1, writes nothing. Where indices
/// repeat, each element comes from any one of their rows. See BufferSpec::updates for how to spare the copy of `x`.
Value scatter(const Value& x, const Value& indices, const Value& updates);

// Contractions.

/// With `keep_axes` the reduced dimensions stay, with size 1.
Value reduce_sum(const Value& x, const Axes& axes, bool keep_axes = false);
Value reduce_product(const Value& x, const Axes& axes, bool keep_axes = false);
Value reduce_max(const Value& x, const Axes& axes, bool keep_axes = false);
Value reduce_min(const Value& x, const Axes& axes, bool keep_axes = false);
Value reduce_and(const Value& x, const Axes& axes, bool keep_axes = false);
Value reduce_or(const Value& x, const Axes& axes, bool keep_axes = false);
Value reduce_xor(const Value& x, const Axes& axes, bool keep_axes = false);

struct DotOptions {
  Axes lhs_batch;
  Axes rhs_batch;
  Axes lhs_contracting;
  Axes rhs_contracting;
  std::optional<DType> result_type;  ///< By default that of the operand with the wider range.
  Precision precision = Precision::Precise;
};

/// The result's dimensions are the batch ones, then those left of `lhs`, then those left of `rhs`.
Value dot_general(const Value& lhs, const Value& rhs, const DotOptions& options);

}  // namespace fusemm
