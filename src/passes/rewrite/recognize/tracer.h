#pragma once

#include <map>
#include <optional>
#include <vector>

#include "host/scalar.h"
#include "passes/analysis/index.h"

namespace fusemm::passes {

/// The variables of an attention's indices. A line is one head of one token of one request.
inline constexpr Axis kLine = Batch, kKey = Row, kDimension = Column;

/// The element of an instruction that a line, a key and a dimension read.
struct Place {
  NodeId node = 0;
  Index index;

  bool varies_with(Axis axis) const { return !index.is_known() || (index.axes() & bit(axis)) != 0; }
  auto operator<=>(const Place&) const = default;
};

struct Factor {
  Place place;
  bool divides = false;

  bool operator==(const Factor&) const = default;
};

/// A number times the factors.
struct Factors {
  double number = 1;
  std::vector<Factor> others;

  void include(const Factors& more);
  bool operator==(const Factors&) const = default;
};

/// A value that is one of two constants, by a predicate. Without a predicate the two are equal.
struct Switch {
  std::optional<Place> condition;
  host::Scalar yes, no;
};

/// Follows elements back through a graph.
class Tracer {
 public:
  explicit Tracer(const ir::Graph& source) : graph(source) {}

  const ir::Graph& graph;

  /// After many calls every instruction is a parameter, which is never wrong, and bounds both time and recursion.
  ir::Op op_of(const Place& place);
  DType dtype_of(const Place& place) const { return graph[place.node].type.dtype; }
  /// Of a pointwise instruction or a view.
  Place operand(const Place& place, int which) const;

  /// Behind reshapes, transposes and broadcasts. They leave no element of their operand out, as a slice does.
  Place behind_views(Place place);
  /// Also behind slices.
  Place behind_slices(Place place);
  /// Behind views and conversions from one float to a wide one. Also behind slices of what differs from key to key,
  /// and behind concatenations and pads of which it reads one part: that is how a sink joins the scores and leaves
  /// them.
  Place behind_roundings(Place place);

  std::optional<Switch> as_switch(Place place);
  std::optional<double> as_number(const Place& place);
  Factors as_factors(const Place& place, bool divides = false);

 private:
  std::optional<Place> in_one_part(const Place& place);
  std::optional<Switch> apply_to_switches(const Place& place);

  int calls_left_ = 4000;
  std::map<Place, std::optional<Switch>> applied_;  // Every level of a mask asks about all that lies below it.
};

}  // namespace fusemm::passes
