#include "compiler/tokens.h"

#include <algorithm>
#include <optional>

#include "plan/algebra.h"

namespace fusemm::compiler {
namespace {

using plan::Access;
using Kind = plan::Value::Kind;
using Role = plan::Buffer::Role;

/// The bits from a token's part of a buffer to the next token's, or else kWhole.
using Pitch = int64_t;
constexpr Pitch kWhole = 0;

/// How many elements an access moves on for every `rows` rows, if that is the same everywhere.
std::optional<int64_t> advance_of(const Access& access, int64_t rows) {
  int64_t advance = 0;
  for (const plan::Term& term : access.terms) {
    if (term.axis != plan::Row) continue;
    if (rows % (term.divisor * std::max<int64_t>(term.modulus, 1)) != 0) return std::nullopt;
    if (term.modulus == 0) advance += rows / term.divisor * term.stride;
  }
  return advance;
}

/// For each value, whether it may differ between tokens that have `rows` rows each.
std::vector<bool> varies_by_token(const plan::Expression& expression, int64_t rows) {
  const auto is_row = [](const plan::Value& value) {
    return value.kind == Kind::Coordinate && value.axes == plan::bit(plan::Row);
  };
  const auto repeats = [&](const plan::Value& value) {
    if (!plan::is_op(value, ir::Op::Remainder) || !is_row(expression.values[value.operands[0]])) return false;
    const auto period = static_cast<int64_t>(plan::constant_of(expression, value.operands[1]).value_or(0));
    return period > 0 && rows % period == 0;
  };
  std::vector<bool> varies;
  for (const plan::Value& value : expression.values) {
    const bool is_source = is_row(value) || value.kind == Kind::Accumulator ||
                           (value.kind == Kind::Load && advance_of(value.access, rows) != 0);
    const bool follows = std::ranges::any_of(value.operands, [&](plan::ValueId id) { return varies[id]; });
    varies.push_back(is_source || (follows && !repeats(value)));
  }
  return varies;
}

/// Goes from the results back to the parameters, and finds how much of each buffer the first tokens need.
class Demand {
 public:
  Demand(std::span<const plan::Buffer> buffers, int64_t tokens)
      : buffers_(buffers), tokens_(tokens), needs_(buffers.size()) {}

  /// Nothing for a buffer that no later step uses.
  std::optional<Pitch> of(plan::BufferId buffer) const { return needs_[buffer]; }

  /// Users that disagree on which token an element belongs to need it all.
  void add(plan::BufferId buffer, Pitch pitch) {
    needs_[buffer] = needs_[buffer].value_or(pitch) == pitch ? pitch : kWhole;
  }

  /// That of a caller's buffer.
  Pitch pitch_of(plan::BufferId buffer, const TensorType& type, const Layout& layout) const {
    if (type.shape.empty() || type.shape[0] != tokens_) return kWhole;
    return pitch_in(buffer, layout.strides[0] * bits_of(type.dtype));
  }

  // Each returns the step's rows for each token and adds what it reads, or returns 0 if it must run whole.

  int64_t operator()(const plan::Matmul& matmul) {
    if (matmul.batch != 1 || matmul.expert_rows || matmul.m != tokens_) return 0;
    const auto is_local = [](const plan::Value& value) { return value.kind != Kind::Reduce || value.block != 0; };
    if (!std::ranges::all_of(matmul.epilogue.values, is_local) || !take(matmul.epilogue, 1)) return 0;
    const auto add_whole = [&](const Access& access) { add(access.buffer, kWhole); };
    plan::for_each_part(matmul.a, [&](const Access& access) { add(access.buffer, pitch_of(access, 1)); });
    plan::for_each_part(matmul.b, add_whole);
    if (matmul.paired_b) plan::for_each_part(*matmul.paired_b, add_whole);
    return !matmul.prologue || (*this)(*matmul.prologue) != 0 ? 1 : 0;
  }

  int64_t operator()(const plan::Map& map) {
    const auto is_local = [](const plan::Value& value) {
      return value.kind != Kind::Reduce || value.axes == plan::bit(plan::Column);
    };
    if (map.rows % tokens_ != 0 || !std::ranges::all_of(map.body.values, is_local)) return 0;
    return take(map.body, map.rows / tokens_) ? map.rows / tokens_ : 0;
  }

  int64_t operator()(const plan::Attention& /*attention*/) const { return 0; }
  int64_t operator()(const plan::Route& /*route*/) const { return 0; }

 private:
  /// An access is in bounds for the first token and for the last. So if the buffer has no more than a pitch for each
  /// token, whatever else moves the access keeps it within its token's part.
  Pitch pitch_in(plan::BufferId buffer, int64_t bits) const {
    return bits > 0 && bits % 8 == 0 && ceil_div(buffers_[buffer].bytes, tokens_) <= bits / 8 ? bits : kWhole;
  }

  Pitch pitch_of(const Access& access, int64_t rows) const {
    return pitch_in(access.buffer, advance_of(access, rows).value_or(0) * bits_of(access.dtype));
  }

  /// Adds the loads, if each token stores just what later steps need of that token.
  bool take(const plan::Expression& expression, int64_t rows) {
    const auto fits = [&](const plan::Store& store) {
      if (buffers_[store.access.buffer].updates) return rows == 1 && !of(store.access.buffer);
      const Pitch pitch = pitch_of(store.access, rows);
      return !store.shift && (store.axes & plan::bit(plan::Row)) != 0 && pitch != kWhole &&
             of(store.access.buffer) == pitch;
    };
    if (!std::ranges::all_of(expression.stores, fits)) return false;
    const std::vector<bool> varies = varies_by_token(expression, rows);
    for (const plan::Value& value : expression.values) {
      if (value.kind != Kind::Load) continue;
      const bool wanders = !value.operands.empty() && varies[value.operands[0]];
      add(value.access.buffer, wanders ? kWhole : pitch_of(value.access, rows));
    }
    return true;
  }

  std::span<const plan::Buffer> buffers_;
  int64_t tokens_;
  std::vector<std::optional<Pitch>> needs_;
};

}  // namespace

Tokens tokens_of(const Lowering& lowering) {
  const ir::Graph& graph = lowering.graph;
  const plan::Plan& plan = lowering.plan;
  std::vector<plan::BufferId> results;  // One that is updated in place has no rows of its own for the tokens.
  for (plan::BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    if (plan.buffers[id].role == Role::Result && !plan.buffers[id].updates) results.push_back(id);
  }
  if (results.empty()) return {};
  const Shape& shape = graph[graph.results()[plan.buffers[results[0]].index].node].type.shape;
  if (shape.empty() || shape[0] < 2) return {};

  Demand demand(plan.buffers, shape[0]);
  for (const plan::BufferId id : results) {
    const auto& [node, layout] = graph.results()[plan.buffers[id].index];
    demand.add(id, demand.pitch_of(id, graph[node].type, layout));
  }

  Tokens tokens{.count = shape[0], .rows_per_token = std::vector<int64_t>(plan.steps.size())};
  for (std::size_t i = plan.steps.size(); i-- > 0;) {
    const Call& call = lowering.steps[i];
    if (lowering.jobs[call.job].choice.best().candidate.takes_fewer_rows)
      tokens.rows_per_token[i] = std::visit(demand, plan.steps[i].work);
    if (tokens.rows_per_token[i] != 0) continue;
    for (const plan::BufferId id : call.buffers) demand.add(id, kWhole);
  }
  if (std::ranges::any_of(results, [&](plan::BufferId id) { return demand.of(id) == kWhole; })) return {};

  for (plan::BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    if (plan.buffers[id].role != Role::Parameter) continue;
    const ir::Node& node = graph[graph.parameters()[plan.buffers[id].index]];
    const Pitch pitch = demand.pitch_of(id, node.type, node.get<ir::ParameterAttributes>().layout);
    if (pitch != kWhole && demand.of(id) == pitch) tokens.parameters.push_back(plan.buffers[id].index);
  }
  return tokens.parameters.empty() ? Tokens() : tokens;
}

}  // namespace fusemm::compiler
