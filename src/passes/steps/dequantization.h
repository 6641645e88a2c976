#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "passes/analysis/numbers.h"
#include "passes/fusion/planner.h"

namespace fusemm::passes {

/// An instruction as a function of a matmul's (batch, row, k).
struct Piece {
  NodeId node = 0;
  Index index;
  /// A factor that divides, or a term that is subtracted.
  bool is_inverse = false;

  auto operator<=>(const Piece&) const = default;
};

/// The node of the factor -1.
inline constexpr NodeId kMinusOne = -1;

/// Numbers of 4 or 8 bits that the graph takes out of integers, which may be wider or of another type.
struct Fields {
  Piece word;
  Index position;  ///< In fields, from the word's low end.
  DType dtype = DType::U4;
  double zero = 0;  ///< What the graph subtracts from each before it joins them.
  /// As in plan::Operand: its numbers, or the instruction that has them when the program runs.
  std::optional<std::variant<std::vector<double>, NodeId>> table;
  bool is_exact = true;  ///< Or else only as near as an exp in f32.

  bool are_integers() const { return ir::is_integer(dtype) && !table; }
  Range range() const {
    const auto* numbers = table ? std::get_if<std::vector<double>>(&*table) : nullptr;
    return numbers ? Range{std::ranges::min(*numbers), std::ranges::max(*numbers)}
                   : range_of(dtype) - Range{zero, zero};
  }
};

/// Walks from an instruction towards its inputs, keeping track of the index and of the instructions passed.
class Walker {
 public:
  explicit Walker(const Planner& owner) : planner(owner), graph(owner.graph), traits(owner.traits) {}

  const Planner& planner;
  const ir::Graph& graph;
  const std::vector<Traits>& traits;
  std::set<NodeId> passed;

  /// What a view or an exact conversion is made from, if the piece is one.
  std::optional<Piece> source(const Piece& piece) const;
  /// Goes through all views and exact conversions.
  Piece peel(Piece piece);
  /// Goes to an operand of a pointwise instruction, and peels it.
  Piece operand(const Piece& piece, int which);
  std::optional<double> uniform(const Piece& piece) const;
  /// As Index::blocks, for the values that a piece takes.
  Point blocks(const Piece& piece);

 private:
  std::map<Piece, Point> blocks_;
};

std::optional<Fields> match_fields(Walker& walker, const Piece& piece);

/// An operand as ((data - sum of zeros - constant_zero) * product of scales + sum of offsets) * product of factors,
/// where the factors are constant along K.
struct Dequantization {
  Piece data;
  DType dtype = DType::F32;      ///< In which `data` is written out, if it must be.
  std::optional<Fields> fields;  ///< What `data` is made of.
  std::vector<Piece> zeros, scales, offsets, factors;
  double constant_zero = 0;
};

/// Takes an operand apart as far as that spares memory. At the least it finds the data behind views and conversions.
Dequantization take_apart(Walker& walker, const Piece& operand, const Point& extent);

/// How many runs of each length an extent has.
Point count_blocks(const Point& extent, const Point& blocks);

}  // namespace fusemm::passes
