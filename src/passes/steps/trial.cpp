#include "passes/steps/trial.h"

namespace fusemm::passes {
namespace {

using Values = std::vector<int64_t>;

// Room for NumPy's signed `//` and `%`, which take a dozen instructions each.
constexpr std::size_t kLongestChain = 12;
constexpr int kMostInstructions = 64;

int64_t as_type(int64_t bits, DType dtype) { return std::get<int64_t>(host::convert(bits, dtype)); }

// Evaluates pieces for each of a source's values.
class Trial {
 public:
  Trial(Walker& walker, const Piece& source, Values inputs)
      : walker_(walker), source_(source), inputs_(std::move(inputs)) {}

  std::optional<Values> evaluate(const Piece& piece) {
    if (piece == source_) return inputs_;
    if (const auto& value = walker_.traits[piece.node].uniform)
      return Values(inputs_.size(), std::get<int64_t>(*value));
    if (!is_integer_arithmetic(walker_, piece) || ++instructions_ > kMostInstructions) return std::nullopt;
    const ir::Node& node = walker_.graph[piece.node];
    std::vector<Values> operands;
    for (int which = 0; which < std::ssize(node.operands); ++which) {
      std::optional<Values> operand = evaluate(walker_.operand(piece, which));
      if (!operand) return std::nullopt;
      operands.push_back(*std::move(operand));
    }
    return apply_to_each(walker_.graph, node, operands);
  }

 private:
  Walker& walker_;
  const Piece& source_;
  Values inputs_;
  int instructions_ = 0;
};

// The number by which the outputs fall short of one nibble of their own position, if it is always the same.
std::optional<int64_t> zero_of(const Values& outputs, int position, DType dtype) {
  const int64_t zero = -as_type(outputs[0], DType::S8);
  for (int64_t bits = 0; bits < std::ssize(outputs); ++bits) {
    if (outputs[bits] != as_type(bits >> (4 * position), dtype) - zero) return std::nullopt;
  }
  return zero;
}

}  // namespace

bool is_integer_arithmetic(const Walker& walker, const Piece& piece) {
  const ir::Node& node = walker.graph[piece.node];
  return ir::is_pointwise(node.op) && !walker.traits[piece.node].is_deep && !has_floats(walker.graph, node);
}

std::vector<Piece> sources_of(const Walker& walker, Piece piece) {
  Walker scout(walker.planner);
  std::vector<Piece> sources;
  while (is_integer_arithmetic(walker, piece) && sources.size() < kLongestChain) {
    int which = static_cast<int>(walker.graph[piece.node].operands.size()) - 1;
    while (which > 0 && scout.uniform(scout.operand(piece, which))) --which;
    piece = sources.emplace_back(scout.operand(piece, which));
  }
  return sources;
}

std::optional<Nibbles> try_source(Walker& walker, const Piece& piece, const Piece& source,
                                  const std::optional<Nibbles>& given) {
  const DType own = walker.graph[source.node].type.dtype;
  if (!given && own != DType::S8 && own != DType::U8) return std::nullopt;
  const Nibbles from = given.value_or(Nibbles{source, 0, own});
  Values inputs(1 << bits_of(from.dtype));
  for (int64_t bits = 0; int64_t& input : inputs) input = as_type(bits++, from.dtype) - static_cast<int64_t>(from.zero);
  const std::optional<Values> outputs = Trial(walker, source, std::move(inputs)).evaluate(piece);
  for (int position = 0; outputs && 4 * position < bits_of(from.dtype); ++position) {
    for (const DType dtype : {DType::U4, DType::S4}) {
      if (const auto zero = zero_of(*outputs, position, dtype))
        return Nibbles{from.word, from.position + position, dtype, static_cast<double>(*zero)};
    }
  }
  return std::nullopt;
}

}  // namespace fusemm::passes
