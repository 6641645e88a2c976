#include "passes/steps/trial.h"

#include <algorithm>
#include <cmath>

namespace fusemm::passes {
namespace {

using host::Scalar;
using ir::Op;
using plan::kTableSize;
using Scalars = std::vector<Scalar>;
/// A function's results, by the bits of its argument.
using Outputs = std::vector<double>;

// Room for NumPy's signed `//` and `%`, which take a dozen instructions each.
constexpr std::size_t kLongestChain = 12;
constexpr int kMostInstructions = 64;
// Entry i of a table that only a run knows stands in as kUnknown * (i + 1), which is beyond f32.
constexpr double kUnknown = 0x1p200;

Scalar from_bits(int bits, DType dtype) {
  const auto byte = static_cast<std::byte>(bits);
  return host::read_element(&byte, dtype, 0);
}

double number_of(int bits, DType dtype) { return host::to_double(from_bits(bits, dtype)); }

bool are_same(double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); }

bool is_unknown(double number) { return std::isfinite(number) && number >= kUnknown; }

bool is_lookup(const ir::Graph& graph, const ir::Node& node) {
  if (node.op != Op::Gather) return false;
  const TensorType& table = graph[node.operands[0]].type;
  return table.shape.size() == 1 && table.elements() > 0;
}

// An entry of a constant, which may have been converted since.
std::optional<Scalar> entry_of(const ir::Graph& graph, NodeId table, int64_t place) {
  const ir::Node& node = graph[table];
  if (node.op == Op::Constant) return host::element_of(node.literal(), place);
  const auto entry =
      node.op == Op::Convert || node.op == Op::Reshape ? entry_of(graph, node.operands[0], place) : std::nullopt;
  return entry ? std::optional(host::convert(*entry, node.type.dtype)) : std::nullopt;
}

// Whether each element depends only on those at the same place in the operands.
bool is_elementwise(const Walker& walker, const Piece& piece) {
  const ir::Node& node = walker.graph[piece.node];
  const bool reduces_one = node.op == Op::Reduce && reduced_count(walker.graph, node) == 1;
  const bool is_f64 = node.type.dtype == DType::F64;
  return !walker.traits[piece.node].is_deep && !is_f64 &&
         (ir::is_pointwise(node.op) || reduces_one || is_lookup(walker.graph, node));
}

// Evaluates pieces for each of a source's values.
class Trial {
 public:
  Trial(Walker& walker, const Piece& source, Scalars inputs)
      : walker_(walker), graph_(walker.graph), source_(source), inputs_(std::move(inputs)) {}

  bool has_looked_up() const { return has_looked_up_; }
  std::optional<NodeId> unknown_table() const { return unknown_table_; }

  std::optional<Scalars> evaluate(const Piece& piece) {
    if (piece.node == source_.node && piece.index == source_.index) return inputs_;
    if (const auto& value = walker_.traits[piece.node].uniform) return Scalars(inputs_.size(), *value);
    if (!is_elementwise(walker_, piece) || ++instructions_ > kMostInstructions) return std::nullopt;
    const ir::Node& node = graph_[piece.node];
    if (node.op == Op::Gather) return look_up(node.operands[0], operand(piece, 1));
    std::vector<Scalars> operands;
    for (int which = 0; which < std::ssize(node.operands); ++which) {
      std::optional<Scalars> values = operand(piece, which);
      if (!values) return std::nullopt;
      operands.push_back(*std::move(values));
    }
    const Op op = node.op == Op::Reduce ? node.get<ir::ReduceAttributes>().combiner : node.op;
    Scalars results, each(operands.size());
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      std::ranges::transform(operands, each.begin(), [&](const Scalars& all) { return all[i]; });
      if (!std::ranges::any_of(each, is_unknown, host::to_double)) {
        results.push_back(host::apply(op, node.type.dtype, graph_[node.operands.back()].type.dtype, each));
      } else if (op == Op::Select) {
        results.push_back(each[std::get<int64_t>(each[0]) != 0 ? 1 : 2]);
      } else if (op == Op::Convert && ir::is_wide_float(node.type.dtype)) {
        results.push_back(each[0]);
      } else {
        return std::nullopt;
      }
    }
    return results;
  }

 private:
  // In the type that the instruction takes, since the walk passes over exact conversions.
  std::optional<Scalars> operand(const Piece& piece, int which) {
    const NodeId node = graph_[piece.node].operands[which];
    const std::optional<Scalar>& uniform = walker_.traits[node].uniform;
    std::optional<Scalars> values =
        uniform ? Scalars(inputs_.size(), *uniform) : evaluate(walker_.operand(piece, which));
    if (!values) return std::nullopt;
    for (Scalar& value : *values) {
      if (!is_unknown(host::to_double(value))) value = host::convert(value, graph_[node].type.dtype);
    }
    return values;
  }

  std::optional<Scalars> look_up(NodeId table, std::optional<Scalars> places) {
    if (!places) return std::nullopt;
    has_looked_up_ = true;
    if (!entry_of(graph_, table, 0)) {
      // The matmul converts what it reads, which skips at most a rounding to 16 bits.
      const auto is_readable = [&](NodeId id) { return ir::is_half_or_single(graph_[id].type.dtype); };
      while (graph_[table].op == Op::Convert && is_readable(table) && is_readable(graph_[table].operands[0]))
        table = graph_[table].operands[0];
      if (!is_readable(table) || unknown_table_.value_or(table) != table) return std::nullopt;
      unknown_table_ = table;
    }
    for (Scalar& value : *places) {
      const int64_t place = std::clamp<int64_t>(std::get<int64_t>(value), 0, graph_[table].type.elements() - 1);
      value = entry_of(graph_, table, place).value_or(kUnknown * static_cast<double>(place + 1));
    }
    return places;
  }

  Walker& walker_;
  const ir::Graph& graph_;
  const Piece& source_;
  Scalars inputs_;
  int instructions_ = 0;
  bool has_looked_up_ = false;
  std::optional<NodeId> unknown_table_;
};

bool follow(const Outputs& outputs, const auto& expected) {
  for (int bits = 0; bits < std::ssize(outputs); ++bits) {
    if (!are_same(outputs[bits], expected(bits))) return false;
  }
  return true;
}

// The table, if the outputs are its entries at `place_of` their bits. Its own entries lie `step` apart among them.
decltype(Fields::table) table_of(const Trial& trial, const Outputs& outputs, int step, const auto& place_of) {
  // Other arithmetic is better left as it is written, since a table is the slowest to decode.
  if (!trial.has_looked_up()) return std::nullopt;
  if (const std::optional<NodeId> node = trial.unknown_table()) {
    if (!follow(outputs, [&](int bits) { return kUnknown * (place_of(bits) + 1); })) return std::nullopt;
    return *node;
  }
  std::vector<double> numbers;
  for (std::size_t i = 0; i < kTableSize; ++i) numbers.push_back(outputs[i * step]);
  // An integer matmul converts them back to s32.
  const auto is_f32 = [](double x) {
    return std::abs(x) < 0x1p31 && x == host::to_double(host::convert(x, DType::F32));
  };
  if (!std::ranges::all_of(numbers, is_f32) || !follow(outputs, [&](int bits) { return numbers[place_of(bits)]; }))
    return std::nullopt;
  return numbers;
}

std::optional<Fields> as_nibble(const Trial& trial, const Outputs& outputs, const Fields& from, int which) {
  Fields nibble{from.word, from.position * (bits_of(from.dtype) / 4) + which};
  const bool is_small_integer = outputs[0] == std::floor(outputs[0]) && std::abs(outputs[0]) < 128;
  for (const DType dtype : {DType::U4, DType::S4, DType::E2M1}) {
    const double zero = is_small_integer && ir::is_integer(dtype) ? 0 - outputs[0] : 0;
    if (trial.has_looked_up() && !range_of(dtype).contains({zero, zero})) continue;  // Only a table is decoded then.
    if (follow(outputs, [&](int bits) { return number_of(bits >> 4 * which, dtype) - zero; }))
      return Fields{nibble.word, nibble.position, dtype, zero};
  }
  nibble.table = table_of(trial, outputs, 1 << 4 * which, [&](int bits) { return bits >> 4 * which & 15; });
  return nibble.table ? std::optional(nibble) : std::nullopt;
}

// 2^(byte - 127), as an exp gives it, or the byte's bits in an f32. Those differ from e8m0 at its two ends.
bool is_nearly_e8m0(const Outputs& outputs) {
  for (int bits = 0; bits < 255; ++bits) {
    const bool is_near = std::abs(outputs[bits] / number_of(bits, DType::E8M0) - 1) < 0x1p-16;
    if (!is_near && (bits > 0 || outputs[0] != 0)) return false;
  }
  return std::isnan(outputs[255]) || outputs[255] == INFINITY;
}

std::optional<Fields> as_byte(const Trial& trial, const Outputs& outputs, const Fields& from) {
  Fields byte{from.word, from.position, DType::U8};
  for (const DType dtype : {DType::S8, DType::U8, DType::E4M3, DType::E5M2, DType::E8M0}) {
    if (follow(outputs, [&](int bits) { return number_of(bits, dtype); }))
      return Fields{byte.word, byte.position, dtype};
  }
  if (is_nearly_e8m0(outputs)) return Fields{byte.word, byte.position, DType::E8M0, 0, {}, /*is_exact=*/false};
  byte.table = table_of(trial, outputs, 1, [](int bits) { return std::min(bits, kTableSize - 1); });
  return byte.table ? std::optional(byte) : std::nullopt;
}

}  // namespace

bool is_integer_arithmetic(const Walker& walker, const Piece& piece) {
  const ir::Node& node = walker.graph[piece.node];
  return ir::is_pointwise(node.op) && !walker.traits[piece.node].is_deep && !has_floats(walker.graph, node);
}

std::vector<Piece> sources_of(const Walker& walker, Piece piece) {
  Walker scout(walker.planner);
  std::vector<Piece> sources;
  while (is_elementwise(walker, piece) && sources.size() < kLongestChain) {
    const std::vector<NodeId>& operands = walker.graph[piece.node].operands;
    int which = static_cast<int>(operands.size()) - 1;
    while (which > 0 && (walker.traits[operands[which]].uniform || scout.uniform(scout.operand(piece, which)))) --which;
    piece = sources.emplace_back(scout.operand(piece, which));
    if (ir::is_int4(walker.graph[piece.node].type.dtype)) break;
  }
  return sources;
}

std::optional<Fields> try_source(Walker& walker, const Piece& piece, const Piece& source, const Fields& from) {
  Scalars inputs;
  for (int bits = 0; bits < 1 << bits_of(from.dtype); ++bits)
    inputs.emplace_back(static_cast<int64_t>(number_of(bits, from.dtype) - from.zero));
  Trial trial(walker, source, std::move(inputs));
  const std::optional<Scalars> results = trial.evaluate(piece);
  if (!results) return std::nullopt;
  Outputs outputs(results->size());
  std::ranges::transform(*results, outputs.begin(), host::to_double);
  for (int which = 0; 4 * which < bits_of(from.dtype); ++which) {
    if (auto nibble = as_nibble(trial, outputs, from, which)) return nibble;
  }
  return bits_of(from.dtype) == 8 ? as_byte(trial, outputs, from) : std::nullopt;
}

}  // namespace fusemm::passes
