#include "passes/steps/dequantization.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusemm::passes {
namespace {

using ir::Op;

constexpr std::size_t kMaxFactors = 16;

// Where the data starts at the latest: at a conversion to a shorter integer, or at any integer.
enum class Stop : std::uint8_t { Nowhere, AtNarrowing, AtInteger };

// From the outside in, an operand is factors, terms, factors and terms around its data.
class Parser {
 public:
  Parser(Walker& walker, const Point& extent, Stop stop)
      : walker_(walker), graph_(walker.graph), extent_(extent), stop_(stop) {}

  std::optional<Dequantization> parse(Piece piece) {
    while (const auto inner = step(piece)) piece = *inner;
    Dequantization parts{.data = piece, .fields = match_fields(walker_, piece)};
    if (parts.fields && !parts.fields->is_exact) parts.fields.reset();
    if (!sort_layers(parts)) return std::nullopt;
    parts.dtype = stored_type(parts);
    return is_exact(parts) && spares_memory(parts) ? std::optional(parts) : std::nullopt;
  }

 private:
  DType dtype_of(const Piece& piece) const { return graph_[piece.node].type.dtype; }
  bool varies_with_k(const Piece& piece) { return walker_.blocks(piece)[Column] != 0; }

  int64_t footprint(const Piece& piece) {
    const Point counts = count_blocks(extent_, walker_.blocks(piece));
    return counts[Batch] * counts[Row] * counts[Column];
  }

  bool enter_layer(bool of_terms) {
    if ((layer_ % 2 == 1) != of_terms) {
      if (layer_ + 1 == layers_.size()) return false;
      ++layer_;
    }
    return true;
  }

  // A product that varies with K is split, since some of its factors may not. That gains nothing if the step
  // that makes those factors can as well store their product.
  void add_factor(const Piece& factor) {
    std::vector<Piece>& factors = layers_[layer_];
    for (std::vector<Piece> stack{factor}; !stack.empty();) {
      const Piece piece = stack.back();
      stack.pop_back();
      const Op op = graph_[piece.node].op;
      const bool is_product = (op == Op::Multiply || op == Op::Divide) && ir::is_wide_float(dtype_of(piece));
      const bool is_free =
          walker_.planner.schedule.placements[piece.node].has_home() && !walker_.traits[piece.node].is_broadcast;
      if (!is_product || is_free || factors.size() + stack.size() >= kMaxFactors || !varies_with_k(piece)) {
        factors.push_back(piece);
        continue;
      }
      for (const int which : {1, 0}) {
        stack.push_back(walker_.operand(piece, which));
        stack.back().is_inverse = piece.is_inverse != (op == Op::Divide && which == 1);
      }
    }
  }

  bool negate() {
    if (!enter_layer(false)) return false;
    layers_[layer_].push_back({kMinusOne});
    return true;
  }

  std::optional<Piece> step_through_arithmetic(const Piece& piece, Op op, bool is_float) {
    Piece data = walker_.operand(piece, 0);
    Piece other = walker_.operand(piece, 1);
    if (footprint(data) == footprint(other)) return std::nullopt;
    if (footprint(data) < footprint(other)) {
      if (op == Op::Divide || (op == Op::Subtract && !(is_float && negate()))) return std::nullopt;
      std::swap(data, other);
    }
    const bool is_term = op == Op::Add || op == Op::Subtract;
    if (!enter_layer(is_term)) return std::nullopt;
    other.is_inverse = op == Op::Divide || op == Op::Subtract;
    is_term ? layers_[layer_].push_back(other) : add_factor(other);
    return data;
  }

  std::optional<Piece> step(const Piece& piece) {
    const ir::Node& node = graph_[piece.node];
    const DType dtype = node.type.dtype;
    const bool is_float = ir::is_wide_float(dtype);
    if (walker_.traits[piece.node].is_deep || !(is_float || ir::is_integer(dtype))) return std::nullopt;
    if (stop_ == Stop::AtInteger && !is_float) return std::nullopt;
    const std::set<NodeId> passed = walker_.passed;
    std::optional<Piece> inner;
    if (node.op == Op::Convert) {
      const DType from = graph_[node.operands[0]].type.dtype;
      if (stop_ == Stop::AtNarrowing && ir::is_integer(dtype) && bits_of(dtype) < bits_of(from)) return std::nullopt;
      if (ir::is_integer(from) || ir::is_half(dtype)) inner = walker_.operand(piece, 0);
    } else if (node.op == Op::Negate) {
      if (is_float && negate()) inner = walker_.operand(piece, 0);
    } else if (node.op == Op::Add || node.op == Op::Subtract ||
               (is_float && (node.op == Op::Multiply || node.op == Op::Divide))) {
      inner = step_through_arithmetic(piece, node.op, is_float);
    }
    if (inner) types_.push_back(dtype);
    if (!inner) walker_.passed = passed;  // The data is read from memory, so the step computes none of it.
    return inner;
  }

  bool sort_layers(Dequantization& parts) {
    auto& [outer, terms, inner, inner_terms] = layers_;
    const bool has_offset = !inner.empty();
    for (Piece& factor : outer) (varies_with_k(factor) ? parts.scales : parts.factors).push_back(factor);
    if (has_offset) {
      if (!parts.scales.empty()) return false;
      parts.scales = inner;
      parts.offsets = terms;
    }
    if (parts.fields) parts.constant_zero = parts.fields->zero;
    for (Piece zero : has_offset ? inner_terms : terms) {
      zero.is_inverse = !zero.is_inverse;
      if (const auto value = walker_.uniform(zero)) {
        parts.constant_zero += zero.is_inverse ? -*value : *value;
      } else {
        parts.zeros.push_back(zero);
      }
    }
    return std::isfinite(parts.constant_zero);
  }

  // Constant codes are packed as 4 or 8 bits if they fit, however the graph computes them. Bytes without block scales
  // stay bytes, which the tensor cores multiply as they are.
  DType stored_type(const Dequantization& parts) const {
    const DType own = dtype_of(parts.data);
    const bool gains = ir::is_integer(own) && (bits_of(own) > 8 || (bits_of(own) == 8 && !parts.scales.empty()));
    if (!gains || !walker_.traits[parts.data.node].is_constant) return own;
    for (const DType narrow : {DType::U4, DType::S4, DType::S8, DType::U8}) {
      const bool fits = range_of(narrow).contains(walker_.planner.ranges[parts.data.node]);
      if (fits && bits_of(narrow) < bits_of(own)) return narrow;
    }
    return own;
  }

  Range range_of_term(const Piece& piece) {
    if (const auto value = walker_.uniform(piece)) return {*value, *value};
    const auto fields = match_fields(walker_, piece);
    return fields ? fields->range() : walker_.planner.ranges[piece.node];
  }

  // Whether no integer on the way can wrap.
  bool is_exact(const Dequantization& parts) {
    Range range = parts.fields ? parts.fields->range() : range_of(parts.dtype);
    Range all = range;
    const std::vector<Piece>& terms = layers_[2].empty() ? layers_[1] : layers_[3];
    for (auto term = terms.rbegin(); term != terms.rend() && !ir::is_float(dtype_of(*term)); ++term) {
      range = range - (term->is_inverse ? range_of_term(*term) : Range{} - range_of_term(*term));
      all = hull(all, range);
    }
    return std::ranges::all_of(types_,
                               [&](DType dtype) { return ir::is_float(dtype) || range_of(dtype).contains(all); });
  }

  // Wide data is taken apart only where that leaves a plain operand, and no more of it to write or to read.
  bool spares_memory(const Dequantization& parts) const {
    const DType dtype = parts.dtype;
    if (parts.fields || bits_of(dtype) <= 8) return true;
    if (!parts.zeros.empty() || !parts.scales.empty() || !parts.offsets.empty() || parts.constant_zero != 0)
      return false;
    const Op source = graph_[parts.data.node].op;
    const bool is_given = source == Op::Parameter || source == Op::Gather;
    return std::ranges::all_of(types_, [&](DType type) { return holds(type, dtype) && (is_given || type != dtype); });
  }

  Walker& walker_;
  const ir::Graph& graph_;
  Point extent_;
  Stop stop_;
  std::array<std::vector<Piece>, 4> layers_;
  std::size_t layer_ = 0;
  std::vector<DType> types_;
};

}  // namespace

std::optional<Piece> Walker::source(const Piece& piece) const {
  const ir::Node& node = graph[piece.node];
  if (traits[piece.node].is_deep || (!is_view(node.op) && !is_exact_conversion(graph, node))) return std::nullopt;
  Index index = is_view(node.op) ? source_of(graph, piece.node, piece.index) : piece.index;
  if (!index.is_known()) return std::nullopt;
  return Piece{node.operands[0], std::move(index), piece.is_inverse};
}

Piece Walker::peel(Piece piece) {
  while (std::optional<Piece> next = source(piece)) {
    passed.insert(piece.node);
    piece = *std::move(next);
  }
  return piece;
}

Piece Walker::operand(const Piece& piece, int which) {
  passed.insert(piece.node);
  return peel({graph[piece.node].operands[which], piece.index});
}

std::optional<double> Walker::uniform(const Piece& piece) const {
  if (piece.node == kMinusOne) return -1;
  const auto& value = traits[piece.node].uniform;
  return value ? std::optional(host::to_double(*value)) : std::nullopt;
}

Point Walker::blocks(const Piece& piece) {
  if (uniform(piece)) return {};
  const ir::Node& node = graph[piece.node];
  const Traits& own = traits[piece.node];
  if (!ir::is_pointwise(node.op) || !own.is_broadcast || own.is_shared || own.is_deep) return piece.index.blocks();
  if (const auto found = blocks_.find(piece); found != blocks_.end()) return found->second;
  Point common{};
  for (const NodeId operand : node.operands) {
    const Point more = blocks(peel({operand, piece.index}));
    for (const Axis axis : plan::kAxes) common[axis] = std::gcd(common[axis], more[axis]);
  }
  return blocks_[piece] = common;
}

Point count_blocks(const Point& extent, const Point& blocks) {
  Point counts{};
  for (const Axis axis : plan::kAxes) counts[axis] = blocks[axis] == 0 ? 1 : ceil_div(extent[axis], blocks[axis]);
  return counts;
}

Dequantization take_apart(Walker& walker, const Piece& operand, const Point& extent) {
  const Piece peeled = walker.peel(operand);
  const std::set<NodeId> passed = walker.passed;
  // Behind a narrowing there may be codes to read where they lie. If not, or if it may wrap, it makes the codes.
  // So does the subtraction of a zero point that may wrap.
  for (const Stop stop : {Stop::Nowhere, Stop::AtNarrowing, Stop::AtInteger}) {
    if (auto parts = Parser(walker, extent, stop).parse(peeled)) return *std::move(parts);
    walker.passed = passed;
  }
  return {.data = peeled, .dtype = walker.graph[peeled.node].type.dtype};
}

}  // namespace fusemm::passes
