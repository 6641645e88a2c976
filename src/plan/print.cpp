#include "plan/print.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <tuple>

#include "plan/footprint.h"
#include "support/text.h"

namespace fusemm::plan {
namespace {

using ir::Op;
using Kind = Value::Kind;

constexpr std::size_t kLongestUnnamed = 80;

std::string_view short_name(DType dtype) { return ir::info(dtype).device; }

std::string buffer_name(std::span<const Buffer> buffers, BufferId id) {
  if (id < 0 || id >= std::ssize(buffers)) return format("buffer{}", id);
  const Buffer& buffer = buffers[id];
  if (buffer.role == Buffer::Role::Result) return format("out{}", buffer.index);
  if (!buffer.name.empty()) return buffer.name;
  return buffer.role == Buffer::Role::Parameter ? format("arg{}", buffer.index) : format("buffer{}", id);
}

// The space that accesses range over, with a letter for each axis.
struct Space {
  Point extent;
  std::string_view letters;
  std::span<const Buffer> buffers;

  std::string text_of(const Access& access, const std::string& shift = "") const {
    std::vector<Term> terms = access.terms;
    std::ranges::sort(terms, {},
                      [](const Term& term) { return std::tuple(std::abs(term.stride), term.axis, term.divisor); });
    std::vector<std::string> parts;
    int64_t dense = 1;
    for (const Term& term : terms) {
      std::string part(1, letters[term.axis]);
      if (term.divisor != 1) part += format("/{}", term.divisor);
      if (term.modulus != 0) part += format("%{}", term.modulus);
      if (term.stride != dense) part += format("*{}", term.stride);
      parts.insert(parts.begin(), part);
      dense = std::abs(term.stride) * count_of(term, extent[term.axis]);
    }
    if (access.base != 0) parts.push_back(format("{:+}", access.base));
    if (!shift.empty()) parts.push_back("+" + shift);
    return buffer_name(buffers, access.buffer) + (parts.empty() ? "" : format("[{}]", join(parts, ",")));
  }

  std::string typed(const Access& access) const { return format("{} {}", short_name(access.dtype), text_of(access)); }
};

enum class Binding : std::uint8_t { Logic, Comparison, Sum, Product, Atom };

struct Formula {
  std::string text;
  Binding binding = Binding::Atom;

  std::string enclosed_if(bool needed) const { return needed ? format("({})", text) : text; }
};

// The symbol of an operation that is written between its operands; else no text.
Formula infix_of(Op op) {
  switch (op) {
    case Op::Add: return {"+", Binding::Sum};
    case Op::Subtract: return {"-", Binding::Sum};
    case Op::Multiply: return {"*", Binding::Product};
    case Op::Divide: return {"/", Binding::Product};
    case Op::Remainder: return {"%", Binding::Product};
    case Op::And: return {"&", Binding::Logic};
    case Op::Or: return {"|", Binding::Logic};
    case Op::Xor: return {"^", Binding::Logic};
    case Op::Equal: return {"==", Binding::Comparison};
    case Op::NotEqual: return {"!=", Binding::Comparison};
    case Op::Less: return {"<", Binding::Comparison};
    case Op::LessEqual: return {"<=", Binding::Comparison};
    case Op::Greater: return {">", Binding::Comparison};
    case Op::GreaterEqual: return {">=", Binding::Comparison};
    default: return {};
  }
}

std::string function_name(Op op) {
  switch (op) {
    case Op::Maximum: return "max";
    case Op::Minimum: return "min";
    case Op::Add: return "sum";
    case Op::Multiply: return "product";
    case Op::Exp: return "exp";
    case Op::Expm1: return "expm1";
    case Op::Log1p: return "log1p";
    case Op::Sin: return "sin";
    case Op::Cos: return "cos";
    case Op::RoundEven: return "round_even";
    case Op::RoundAway: return "round_away";
    default: break;
  }
  std::string name(ir::name_of(op));
  std::ranges::replace(name, '-', '_');
  return name;
}

Formula converted(const Formula& formula, DType dtype) { return {format("{}({})", short_name(dtype), formula.text)}; }

std::string constant_text(const Value& value) {
  if (const auto* whole = std::get_if<int64_t>(&value.constant)) return format("{}", *whole);
  const double real = std::get<double>(value.constant);
  return value.dtype == DType::F64 ? format("{}", real) : format("{}", static_cast<float>(real));
}

using AccumulatorNames = std::array<std::string_view, 2>;

std::string accumulator_text(const Value& value, const AccumulatorNames& names) {
  const std::string_view name = names.at(value.accumulator);
  if (value.move.mask == 0) return std::string(name);
  return format("{}[n&~{}|{}]", name, value.move.mask, value.move.bits);
}

class Printer {
 public:
  Printer(const Expression& expression, const Space& space, AccumulatorNames accumulators = {"acc", "acc2"})
      : expression_(expression), space_(space), accumulators_(accumulators) {}

  std::vector<std::string> lines() {
    std::vector<int> uses(expression_.values.size());
    for (const Value& value : expression_.values) {
      for (const ValueId operand : value.operands) ++uses[operand];
    }
    for (const Store& store : expression_.stores) ++uses[store.value];

    std::vector<std::string> lines;
    for (const Value& value : expression_.values) {
      Formula formula = formula_of(value);
      if (!value.operands.empty() && (uses[formulas_.size()] > 1 || formula.text.size() > kLongestUnnamed)) {
        const std::string name = format("t{}", lines.size());
        lines.push_back(format("{} = {}", name, formula.text));
        formula = {name};
      }
      formulas_.push_back(std::move(formula));
    }
    for (const Store& store : expression_.stores) {
      Formula formula = formulas_[store.value];
      if (expression_.values[store.value].dtype != store.access.dtype) formula = converted(formula, store.access.dtype);
      const std::string shift = store.shift ? formulas_[*store.shift].text : "";
      lines.push_back(format("{} = {}", space_.text_of(store.access, shift), formula.text));
      if (store.mask) lines.back() += " if " + formulas_[*store.mask].text;
      if (store.section) lines.back() += format(" for n in {}..{}", store.section->begin, store.section->end - 1);
    }
    return lines;
  }

 private:
  const Formula& operand(const Value& value, std::size_t i) const { return formulas_[value.operands[i]]; }

  Formula formula_of(const Value& value) const {
    switch (value.kind) {
      case Kind::Constant: return {constant_text(value)};
      case Kind::Accumulator: return {accumulator_text(value, accumulators_)};
      case Kind::Coordinate: return {std::string(1, space_.letters[std::countr_zero(value.axes)])};
      case Kind::Load: {
        const Formula element{space_.text_of(value.access, value.operands.empty() ? "" : operand(value, 0).text)};
        return value.dtype == value.access.dtype ? element : converted(element, value.dtype);
      }
      case Kind::Reduce:
        return {format("{}_{}{}({})", function_name(value.op), letters_of(value.axes),
                       value.block == 0 ? "" : std::to_string(value.block), operand(value, 0).text)};
      case Kind::Pointwise: break;
    }
    if (value.op == Op::Convert) return converted(operand(value, 0), value.dtype);
    if (value.op == Op::Bitcast) return {format("bitcast_{}({})", short_name(value.dtype), operand(value, 0).text)};
    const bool rounds = ir::is_float(value.dtype) && bits_of(value.dtype) <= 16;
    return rounds ? converted(operation(value), value.dtype) : operation(value);
  }

  Formula operation(const Value& value) const {
    const Formula& first = operand(value, 0);
    if (const Formula infix = infix_of(value.op); !infix.text.empty()) {
      const Formula& second = operand(value, 1);
      const bool chains = first.binding == infix.binding && infix.binding >= Binding::Sum;
      return {format("{} {} {}", first.enclosed_if(first.binding <= infix.binding && !chains), infix.text,
                     second.enclosed_if(second.binding <= infix.binding)),
              infix.binding};
    }
    if (value.op == Op::Negate)
      return {"-" + first.enclosed_if(first.binding != Binding::Atom || first.text[0] == '-')};
    std::vector<std::string_view> arguments;
    for (const ValueId id : value.operands) arguments.push_back(formulas_[id].text);
    return {format("{}({})", function_name(value.op), join(arguments))};
  }

  std::string letters_of(Axes axes) const {
    std::string letters;
    for (const Axis axis : kAxes) {
      if ((axes & bit(axis)) != 0 && (axis != Batch || space_.extent[Batch] > 1)) letters += space_.letters[axis];
    }
    return letters;
  }

  const Expression& expression_;
  Space space_;
  AccumulatorNames accumulators_;
  std::vector<Formula> formulas_;
};

std::string operand_text(const Operand& operand, const Space& space) {
  std::string text = space.typed(operand.data);
  if (operand.table) text = format("table({}, {})", space.typed(*operand.table), text);
  if (operand.zero) text += " - " + space.typed(*operand.zero);
  if (operand.constant_zero != 0) text += format(" - {}", operand.constant_zero);
  if (operand.scale && (operand.zero || operand.constant_zero != 0)) text = format("({})", text);
  if (operand.scale) text += " * " + space.typed(*operand.scale);
  if (operand.offset) text += " + " + space.typed(*operand.offset);
  return text;
}

std::string groups_text(const Matmul& matmul, std::span<const Buffer> buffers) {
  if (!matmul.expert_rows) return "";
  const Space space{matmul.extent(), "bmn", buffers};
  return format("  rows = {}, {}\n{}", space.text_of(matmul.expert_rows->counts),
                matmul.expert_rows->masked ? "masked" : "contiguous",
                matmul.a_rows ? format("  lhs rows = {}\n", space.text_of(matmul.a_rows->rows)) : "");
}

std::string heading(const Matmul& matmul, std::span<const Buffer> buffers) {
  const Space weights{{matmul.batch, matmul.n, matmul.k}, "bnk", buffers};
  const std::string second = matmul.paired_b ? format("  rhs2 = {}\n", operand_text(*matmul.paired_b, weights)) : "";
  return format("matmul {}m={} n={} k={}, {} into {}, {}\n  lhs = {}\n  rhs = {}\n{}",
                matmul.batch > 1 ? format("b={} ", matmul.batch) : "", matmul.m, matmul.n, matmul.k,
                short_name(matmul.compute), short_name(matmul.accumulator), precision_text(matmul.precision),
                operand_text(matmul.a, {matmul.a_extent(), "bmk", buffers}), operand_text(matmul.b, weights), second);
}

std::string heading(const Map& map, std::span<const Buffer> /*buffers*/) {
  return format("map m={} n={}\n", map.rows, map.columns);
}

std::string heading(const Attention& attention, std::span<const Buffer> buffers) {
  const auto cache = [&](const Access& access, int64_t size) {
    return Space{attention.cache_extent(size), "pkd", buffers}.typed(access);
  };
  std::string text = format(
      "attention requests={} tokens={} kv_heads={} group={} head_size={}{} keys={}\n  query = {}\n  keys = {}\n"
      "  values = {}\n",
      attention.requests, attention.tokens, attention.kv_heads, attention.group, attention.qk_size,
      attention.v_size == attention.qk_size ? "" : format(" value_size={}", attention.v_size), attention.capacity(),
      Space{attention.query_extent(), "bqd", buffers}.typed(attention.query), cache(attention.keys, attention.qk_size),
      cache(attention.values, attention.v_size));
  const auto add = [&](std::string_view name, const std::optional<Access>& indices, int64_t count) {
    const Space table{{count, 1, attention.pages_per_request}, "b_i", buffers};
    if (indices) text += format("  {} = {}\n", name, table.text_of(*indices));
  };
  add("lengths", attention.lengths, attention.requests);
  add("starts", attention.starts, attention.requests);
  add("pages", attention.page_table, attention.requests);
  add("query_starts", attention.query_starts, attention.requests + 1);
  return text;
}

std::string heading(const Route& route, std::span<const Buffer> /*buffers*/) {
  return format("route m={} n={}\n", route.extent()[Row], route.extent()[Column]);
}

using Lines = std::vector<std::string>;

void append(Lines& lines, std::string_view prefix, const Lines& more) {
  for (const std::string& line : more) lines.push_back(format("{}{}", prefix, line));
}

Lines formulas_of(const Map& map, std::span<const Buffer> buffers) {
  return plan::formulas_of(map.body, map.extent(), buffers);
}

Lines formulas_of(const Matmul& matmul, std::span<const Buffer> buffers) {
  Lines lines;
  if (matmul.prologue) append(lines, "first ", formulas_of(*matmul.prologue, buffers));
  append(lines, "", plan::formulas_of(matmul.epilogue, matmul.extent(), buffers));
  if (matmul.combine) append(lines, "last ", formulas_of(*matmul.combine, buffers));
  return lines;
}

Lines formulas_of(const TopK& top_k, std::span<const Buffer> buffers) {
  return {format("{} = top_k({}, {})", Space{top_k.result_extent(), "bmn", buffers}.text_of(top_k.indices),
                 Space{top_k.extent(), "bmn", buffers}.text_of(top_k.scores), top_k.k)};
}

Lines formulas_of(const Sort& sort, std::span<const Buffer> buffers) {
  return {format("{} = sort_by_expert({}, {})", Space{sort.result_extent(), "bmn", buffers}.text_of(sort.tables),
                 Space{sort.extent(), "bmn", buffers}.text_of(sort.indices), sort.experts)};
}

Lines formulas_of(const Route& route, std::span<const Buffer> buffers) {
  Lines lines;
  for_each_stage(route, [&](const auto& stage) { append(lines, "", formulas_of(stage, buffers)); });
  return lines;
}

Lines formulas_of(const Attention& attention, std::span<const Buffer> buffers) {
  const auto& [scale, soft_cap, window, is_ring] = attention.params;
  Lines lines{format("scores = query . keys * {}", static_cast<float>(scale))};
  const Space heads{{attention.requests, attention.kv_heads, 1}, "bh_", buffers};
  for (const Access& factor : attention.score_factors) lines[0] += " * " + heads.text_of(factor);
  if (is_ring) lines[0] += format(", over a ring of {}", attention.capacity());
  if (soft_cap != 0) lines.push_back(format("scores = {0} * tanh(scores / {0})", soft_cap));
  if (window != 0) lines.push_back(format("scores = the last {} of scores", window));
  const Space space{attention.result_extent(), "bqd", buffers};
  append(lines, "", Printer(attention.epilogue, space, {"softmax(scores) . values", "log(sum(exp(scores)))"}).lines());
  return lines;
}

}  // namespace

std::vector<std::string> formulas_of(const Expression& expression, const Point& extent,
                                     std::span<const Buffer> buffers) {
  return Printer(expression, {extent, "bmn", buffers}).lines();
}

std::vector<std::string> formulas_of(const Step& step, std::span<const Buffer> buffers) {
  return std::visit([&](const auto& work) { return formulas_of(work, buffers); }, step.work);
}

std::string to_string(const Step& step, std::span<const Buffer> buffers) {
  std::string text = std::visit([&](const auto& work) { return heading(work, buffers); }, step.work);
  if (const auto* matmul = std::get_if<Matmul>(&step.work)) text += groups_text(*matmul, buffers);
  for (const std::string& line : formulas_of(step, buffers)) text += format("  {}\n", line);
  return text;
}

std::string to_string(const Plan& plan) {
  std::string text;
  for (const Step& step : plan.prepare) text += "prepare " + to_string(step, plan.buffers);
  for (const Step& step : plan.steps) text += to_string(step, plan.buffers);
  return text;
}

}  // namespace fusemm::plan
