// Recognizes numbers of 4 or 8 bits that are taken out of integers, so that a matmul can read them where they lie.

#include <algorithm>
#include <cmath>
#include <ranges>

#include "ir/layout.h"
#include "passes/analysis/tables.h"
#include "passes/steps/dequantization.h"
#include "passes/steps/trial.h"

namespace fusemm::passes {
namespace {

using ir::Op;

class Matcher {
 public:
  explicit Matcher(Walker& walker) : walker_(walker), graph_(walker.graph) {}

  std::optional<Fields> match(const Piece& piece, bool may_join) {
    if (walker_.traits[piece.node].is_deep) return std::nullopt;
    const Op op = graph_[piece.node].op;
    const auto plain = op == Op::Convert || op == Op::Subtract ? adjusted(piece, may_join) : extracted(piece, may_join);
    // A narrowing conversion is left to make the codes. As a nibble it would be unpacked without the rest of its byte.
    if (op == Op::Convert && (plain || ir::is_integer(dtype_of(piece)))) return plain;
    if (plain && !is_integer_arithmetic(walker_, plain->word)) return plain;
    const auto roundabout = by_trial(piece, may_join);
    return roundabout ? roundabout : plain;
  }

 private:
  std::optional<Fields> extracted(const Piece& piece, bool may_join) {
    if (walker_.traits[piece.node].is_deep) return std::nullopt;
    switch (graph_[piece.node].op) {
      case Op::And: return masked(piece);
      case Op::ShiftRightLogical:
      case Op::ShiftRightArithmetic: return top_of_word(piece);
      case Op::Concatenate: return may_join ? joined(piece) : std::nullopt;
      default: return std::nullopt;
    }
  }

  // The integers that a trial can start from.
  std::optional<Fields> origin(const Piece& source, bool may_join) {
    const DType dtype = dtype_of(source);
    if (!ir::is_integer(dtype)) return std::nullopt;
    const bool is_converted = ir::is_int4(dtype) && graph_[source.node].op == Op::Convert;
    const auto fields = is_converted ? adjusted(source, may_join) : extracted(source, may_join);
    if (fields && fields->are_integers()) return fields;
    return bits_of(dtype) <= 8 ? std::optional(Fields{source, 0, dtype}) : std::nullopt;
  }

  // Other functions of one byte or one nibble, such as `% 16`, a bitcast or a table. The earliest source is the best.
  std::optional<Fields> by_trial(const Piece& piece, bool may_join) {
    const std::vector<Piece> sources = sources_of(walker_, piece);
    for (const Piece& source : std::views::reverse(sources)) {
      Walker attempt(walker_.planner);
      const std::optional<Fields> from = Matcher(attempt).origin(source, may_join);
      auto fields = from ? try_source(attempt, piece, source, *from) : std::nullopt;
      if (!fields) continue;
      walker_.passed.merge(attempt.passed);
      return fields;
    }
    return std::nullopt;
  }

  DType dtype_of(const Piece& piece) const { return graph_[piece.node].type.dtype; }

  // A shift count as an index: a constant, a multiple of an iota, or a table such as AWQ's order.
  Index amount(const Piece& piece) {
    const ir::Node& node = graph_[piece.node];
    if (bits_of(node.type.dtype) < 8 || walker_.traits[piece.node].is_deep) return Index::unknown();
    if (const auto value = walker_.uniform(piece)) {
      return *value >= 0 && *value <= 64 ? Index(static_cast<int64_t>(*value)) : Index::unknown();
    }
    if (node.op == Op::Iota) return project(node.type.shape, node.dimensions(), piece.index);
    for (int which = 0; which < 2 && node.op == Op::Multiply; ++which) {
      const auto width =
          static_cast<int64_t>(std::clamp(walker_.uniform(walker_.operand(piece, which)).value_or(0), 0., 9.));
      if (width != 4 && width != 8) continue;
      const Index count = amount(walker_.operand(piece, 1 - which));
      return count.most() < 64 / width ? count * width : Index::unknown();
    }
    return substitute(tabulate(graph_, piece.node), {0, 0, piece.index});
  }

  std::optional<Fields> at_bit(Piece word, const Index& bit, DType dtype) {
    const ir::Node& cast = graph_[word.node];
    if (cast.op == Op::Bitcast && !has_floats(graph_, cast) && !walker_.traits[word.node].is_deep &&
        graph_[cast.operands[0]].op != Op::Convert) {
      word = walker_.operand(word, 0);
    }
    const auto [position, rest] = divide(bit, bits_of(dtype));
    const bool is_inside = bit.least() >= 0 && bit.most() + bits_of(dtype) <= bits_of(dtype_of(word));
    if (rest != 0 || !is_inside || !ir::is_integer(dtype_of(word))) return std::nullopt;
    return Fields{word, position, dtype};
  }

  std::optional<Fields> masked(const Piece& piece) {
    for (const int which : {0, 1}) {
      const std::optional<double> mask = walker_.uniform(walker_.operand(piece, which));
      if (mask != 15 && mask != 255) continue;
      const DType dtype = mask == 15 ? DType::U4 : DType::U8;
      const Piece source = walker_.operand(piece, 1 - which);
      const Op op = graph_[source.node].op;
      if (op != Op::ShiftRightLogical && op != Op::ShiftRightArithmetic) return at_bit(source, 0, dtype);
      return at_bit(walker_.operand(source, 0), amount(walker_.operand(source, 1)), dtype);
    }
    return std::nullopt;
  }

  std::optional<Fields> top_of_word(const Piece& piece) {
    const DType dtype = dtype_of(piece);
    const Piece source = walker_.operand(piece, 0);
    const DType word = dtype_of(source);
    const Index shift = amount(walker_.operand(piece, 1));
    const bool is_byte = bits_of(word) > 8 && shift == bits_of(word) - 8;
    const int top = bits_of(word) - (is_byte ? 8 : 4);
    if (shift != top) return std::nullopt;
    const DType natural = is_byte ? DType::U8 : DType::U4, with_sign = is_byte ? DType::S8 : DType::S4;
    // Widening has put zeros above an unsigned word, and copies of the sign above a signed one.
    if (graph_[piece.node].op == Op::ShiftRightLogical) {
      return word == dtype || ir::is_unsigned(word) ? at_bit(source, top, natural) : std::nullopt;
    }
    if (ir::is_unsigned(dtype)) return std::nullopt;
    if (ir::is_unsigned(word)) return at_bit(source, top, natural);
    if (graph_[source.node].op != Op::ShiftLeft) return at_bit(source, top, with_sign);
    return at_bit(walker_.operand(source, 0), top - amount(walker_.operand(source, 1)), with_sign);
  }

  std::optional<Fields> adjusted(const Piece& piece, bool may_join) {
    const bool subtracts = graph_[piece.node].op == Op::Subtract;
    const std::optional<double> zero = subtracts ? walker_.uniform(walker_.operand(piece, 1)) : 0.0;
    if (!zero || *zero != std::floor(*zero)) return std::nullopt;
    auto fields = match(walker_.operand(piece, 0), may_join);
    if (!fields || !fields->are_integers()) return std::nullopt;
    fields->zero += *zero;
    return range_of(dtype_of(piece)).contains(fields->range()) ? fields : std::nullopt;
  }

  // Equal pieces that differ only in which field of the same words they take.
  std::optional<Fields> joined(const Piece& piece) {
    const ir::Node& node = graph_[piece.node];
    const int64_t dimension = node.dimensions()[0];
    const Dims others = ir::other_dimensions(std::ssize(node.type.shape), {dimension});
    const Shape& shape = graph_[node.operands[0]].type.shape;
    if (shape[dimension] == 0) return std::nullopt;
    const auto [which, within] = divide(project(node.type.shape, {dimension}, piece.index), shape[dimension]);
    const Index index =
        embed(shape, others, project(node.type.shape, others, piece.index)) + embed(shape, {dimension}, within);
    if (!which.is_known() || !index.is_known()) return std::nullopt;
    std::optional<Fields> first;
    Index step;
    for (int64_t i = 0; i < std::ssize(node.operands); ++i) {
      if (graph_[node.operands[i]].type.shape != shape) return std::nullopt;
      const auto next = match(walker_.peel({node.operands[i], index}), false);
      if (!next) return std::nullopt;
      if (i == 0) first = next;
      if (i == 1) step = next->position - first->position;
      const bool is_alike = next->word == first->word && next->dtype == first->dtype && next->zero == first->zero &&
                            next->table == first->table && next->is_exact == first->is_exact;
      if (!is_alike || !step.is_constant() || next->position != first->position + step * i) return std::nullopt;
    }
    walker_.passed.insert(piece.node);
    first->position = first->position + which * step.base();
    return first;
  }

  Walker& walker_;
  const ir::Graph& graph_;
};

}  // namespace

std::optional<Fields> match_fields(Walker& walker, const Piece& piece) {
  Walker trial(walker.planner);
  auto fields = Matcher(trial).match(piece, true);
  if (fields) walker.passed.merge(trial.passed);
  return fields;
}

}  // namespace fusemm::passes
