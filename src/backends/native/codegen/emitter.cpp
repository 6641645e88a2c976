#include "backends/native/codegen/emitter.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "plan/algebra.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using ir::Op;
using plan::Value;
using plan::ValueId;
using Kind = plan::Value::Kind;

bool is_operation(const Value& value, Op op) { return value.kind == Kind::Pointwise && value.op == op; }

bool is_short_float(DType dtype) { return ir::is_float(dtype) && bits_of(dtype) <= 16; }

/// Whether the least change in an operand can make the result jump.
bool is_discontinuous(const Value& value) {
  if (value.kind != Kind::Pointwise) return false;
  const bool steps = (value.op >= Op::Floor && value.op <= Op::RoundAway) || value.op == Op::Sign ||
                     value.op == Op::Remainder || value.op == Op::Bitcast;
  return steps || !ir::is_float(value.dtype);
}

std::vector<Accuracy> accuracy_of(const plan::Expression& expression) {
  std::vector<Accuracy> needs(expression.values.size(), Accuracy::Coarse);
  const bool has_f32_accumulators = std::ranges::any_of(expression.values, [](const Value& value) {
    return value.kind == Kind::Accumulator && value.dtype == DType::F32;
  });
  const auto demand = [&](ValueId id, Accuracy accuracy) { needs[id] = std::max(needs[id], accuracy); };
  for (const plan::Store& store : expression.stores) {
    if (!is_short_float(store.access.dtype)) {
      demand(store.value, ir::is_float(store.access.dtype) ? Accuracy::Full : Accuracy::Exact);
    }
  }
  for (auto id = static_cast<ValueId>(needs.size()) - 1; id >= 0; --id) {
    const Value& value = expression.values[id];
    if (needs[id] == Accuracy::Full && is_short_float(value.dtype)) needs[id] = Accuracy::Coarse;
    // The f32 scale of a requantized block would otherwise slow every element, for digits that the accumulators do not
    // have.
    if (needs[id] == Accuracy::Full && value.block != 0 && has_f32_accumulators) needs[id] = Accuracy::Coarse;
    for (const ValueId operand : value.operands) demand(operand, is_discontinuous(value) ? Accuracy::Exact : needs[id]);
  }
  return needs;
}

/// A product with several users is rounded for all of them. Were it fused into one sum, x * s - max(x * s) could be
/// far from zero at the maximum.
void round_shared_products(const plan::Expression& expression, std::vector<Accuracy>& accuracy) {
  std::vector<int> users(expression.values.size());
  for (const Value& value : expression.values) {
    for (const ValueId operand : value.operands) {
      if (++users[operand] > 1 && is_operation(expression.values[operand], Op::Multiply)) {
        accuracy[operand] = Accuracy::Exact;
      }
    }
  }
}

/// The type in which an operation works. Its float operands and its result may all differ in width.
DType common_type(const plan::Expression& expression, const Value& value) {
  DType common = expression.values[value.operands.back()].dtype;
  if (value.op == Op::Convert || value.op == Op::Bitcast || !ir::is_float(common)) return common;
  const auto include = [&](DType dtype) {
    if (ir::is_float(dtype) && dtype != common) common = ir::promote(common, dtype, DType::F32);
  };
  include(value.dtype);
  for (const ValueId operand : value.operands) include(expression.values[operand].dtype);
  return common;
}

/// The x of an f32 1 / (1 + exp(-x)), which is how JAX spells the logistic function.
std::optional<ValueId> logistic_argument(const plan::Expression& expression, const Value& value) {
  const auto operand = [&](const Value& of, int i) -> const Value& { return expression.values[of.operands[i]]; };
  const auto is_one = [](const Value& each) {
    return each.kind == Kind::Constant && host::to_double(each.constant) == 1;
  };
  const auto is = [](const Value& each, Op op) { return is_operation(each, op) && each.dtype == DType::F32; };
  if (!is(value, Op::Divide) || !is_one(operand(value, 0)) || !is(operand(value, 1), Op::Add)) return std::nullopt;
  const Value& sum = operand(value, 1);
  const int other = is_one(operand(sum, 0)) ? 1 : 0;
  const Value& power = operand(sum, other);
  if (!is_one(operand(sum, 1 - other)) || !is(power, Op::Exp) || !is(operand(power, 0), Op::Negate))
    return std::nullopt;
  return operand(power, 0).operands[0];
}

/// Turns x / s into x * (1 / s) where s is the same along a row, a column or a block, and so is inverted once for it.
/// Also gathers a coarse logistic function into one operation.
plan::Expression with_fewer_divisions(const plan::Expression& expression, bool may_invert) {
  const std::vector<plan::Axes> variation = expression.variation();
  const std::vector<Accuracy> accuracy = accuracy_of(expression);
  const std::vector<bool> blockwise = plan::blockwise_values(expression);
  plan::Expression result{.stores = expression.stores};
  const auto append = [&](Value value) {
    result.values.push_back(std::move(value));
    return static_cast<ValueId>(result.values.size()) - 1;
  };
  std::vector<ValueId> moved;
  for (Value value : expression.values) {
    const std::size_t id = moved.size();
    if (const auto x = logistic_argument(expression, value); x && accuracy[id] == Accuracy::Coarse) {
      value = {.kind = Kind::Pointwise, .op = Op::Logistic, .operands = {*x}};
    }
    const bool inverts = may_invert && is_operation(value, Op::Divide) && value.dtype == DType::F32 &&
                         accuracy[id] != Accuracy::Exact && (variation[id] & plan::bit(plan::Column)) != 0 &&
                         !blockwise[id] &&
                         (variation[value.operands[1]] != variation[id] || blockwise[value.operands[1]]);
    for (ValueId& operand : value.operands) operand = moved[operand];
    if (inverts) {
      const ValueId one = append({.kind = Kind::Constant, .constant = 1.0});
      value.operands[1] = append({.kind = Kind::Pointwise, .op = Op::Divide, .operands = {one, value.operands[1]}});
      value.op = Op::Multiply;
    }
    moved.push_back(append(std::move(value)));
  }
  result.rename_stored(moved);
  return result;
}

/// The constants that only limit an index, as in a gather or a pad. They may follow from M, so they are arguments.
std::vector<bool> find_bounds(const plan::Expression& expression) {
  constexpr int kMostBounds = 32;
  std::vector<bool> is_bound;
  for (const Value& value : expression.values) {
    const auto* number = std::get_if<int64_t>(&value.constant);
    is_bound.push_back(value.kind == Kind::Constant && value.dtype == DType::S64 && number != nullptr && *number > 0 &&
                       *number <= INT32_MAX);
    if (value.kind == Kind::Pointwise && (value.op == Op::Clamp || ir::is_comparison(value.op))) continue;
    for (const ValueId operand : value.operands) is_bound[operand] = false;
  }
  if (std::ranges::count(is_bound, true) > kMostBounds) is_bound.assign(is_bound.size(), false);
  return is_bound;
}

}  // namespace

Emitter::Emitter(const plan::Expression& expression, const plan::Point& extent, const plan::Request& request)
    : expression_(with_fewer_divisions(expression, /*may_invert=*/!request.batch_invariant)),
      extent_(extent),
      buffers_(request.buffers),
      is_batch_invariant_(request.batch_invariant),
      variation_(expression_.variation()),
      accuracy_(accuracy_of(expression_)),
      is_bound_(find_bounds(expression_)),
      arguments_(extent) {
  round_shared_products(expression_, accuracy_);
}

std::string Emitter::name(ValueId id) { return format("v{}", id); }

std::vector<ValueId> Emitter::needed_by(std::span<const ValueId> roots,
                                        const std::function<bool(ValueId)>& is_leaf) const {
  std::vector<bool> wanted(expression_.values.size());
  for (const ValueId root : roots) wanted[root] = true;
  std::vector<ValueId> needed;
  for (auto id = static_cast<ValueId>(wanted.size()) - 1; id >= 0; --id) {
    if (!wanted[id]) continue;
    needed.push_back(id);
    if (is_leaf(id)) continue;
    for (const ValueId operand : (*this)[id].operands) wanted[operand] = true;
  }
  std::ranges::reverse(needed);
  return needed;
}

std::string Emitter::statements(std::span<const ValueId> roots, const Supplier& supplier) {
  std::map<ValueId, std::string> supplied;
  const auto is_supplied = [&](ValueId id) { return supplier && !(supplied[id] = supplier(id)).empty(); };
  std::string text;
  for (const ValueId id : needed_by(roots, is_supplied)) {
    text += format("const {} {} = {};\n", register_type((*this)[id].dtype), name(id),
                   supplied[id].empty() ? formula(id) : supplied[id]);
  }
  return text;
}

std::string Emitter::formula(ValueId id) {
  const Value& value = (*this)[id];
  switch (value.kind) {
    case Kind::Constant:
      if (!is_bound_[id]) return literal(value.constant, value.dtype);
      return format("int({})", arguments_.number(std::get<int64_t>(value.constant)));
    case Kind::Coordinate: return std::string(coordinate_name(plan::kAxes.at(std::countr_zero(value.axes))));
    case Kind::Load: {
      const std::string buffer = arguments_.pointer(value.access.buffer);
      const std::string moved = value.operands.empty() ? "" : " + " + name(value.operands[0]);
      const std::string element =
          format("load<{}>({}, {}{})", format_name(value.access.dtype), buffer, offset(value.access), moved);
      return pointwise(Op::Convert, value.dtype, value.access.dtype, {&element, 1}, accuracy_[id]);
    }
    case Kind::Pointwise: return operation(id);
    case Kind::Accumulator:
    case Kind::Reduce: break;
  }
  fail("the kernel generator was given no text for value {}", id);
}

bool Emitter::is_narrow_clamp(const Value& value) const {
  const auto is_narrow = [&](ValueId id) {
    const Value& operand = (*this)[id];
    if (is_operation(operand, Op::Convert)) return ir::holds(DType::S32, (*this)[operand.operands[0]].dtype);
    const auto* number = operand.kind == Kind::Constant ? std::get_if<int64_t>(&operand.constant) : nullptr;
    return number != nullptr && std::in_range<std::int32_t>(*number);
  };
  return is_operation(value, Op::Clamp) && value.dtype == DType::S64 && std::ranges::all_of(value.operands, is_narrow);
}

std::string Emitter::operation(ValueId id) {
  const Value& value = (*this)[id];
  if (is_narrow_clamp(value)) {
    return format("int64(minimum(maximum(int({1}), int({0})), int({2})))", name(value.operands[0]),
                  name(value.operands[1]), name(value.operands[2]));
  }
  const DType common = common_type(expression_, value);
  std::vector<std::string> operands;
  for (const ValueId operand : value.operands) {
    const DType dtype = (*this)[operand].dtype;
    operands.push_back(ir::is_float(dtype) ? coerce(name(operand), dtype, common) : name(operand));
  }
  // Which products the compiler fuses into sums depends on the code around them.
  const bool could_fuse = value.op == Op::Add || value.op == Op::Subtract || value.op == Op::Multiply;
  return pointwise(value.op, value.dtype, common, operands,
                   is_batch_invariant_ && could_fuse ? Accuracy::Unfused : accuracy_[id]);
}

std::string Emitter::term(const plan::Term& term) {
  // Sizes along rows may follow from M, so they are arguments, unless a shift or a mask will do.
  const auto size = [&](int64_t value) {
    if (term.axis == plan::Column || std::has_single_bit(static_cast<std::uint64_t>(value))) return format("{}", value);
    return format("{}({})", extent_[term.axis] <= INT32_MAX ? "uint32" : "uint64", arguments_.number(value));
  };
  std::string index = format("as_unsigned({})", coordinate_name(term.axis));
  if (term.divisor != 1) index += " / " + size(term.divisor);
  if (term.modulus != 0) index += " % " + size(term.modulus);
  index = format("int64({})", index);
  return term.stride == 1 ? index : format("{} * {}", index, arguments_.number(term.stride));
}

std::string Emitter::offset(const plan::Access& access) {
  const auto known = std::ranges::find(offsets_, access, &decltype(offsets_)::value_type::first);
  if (known != offsets_.end()) return known->second;
  std::vector<std::string> parts;
  if (access.base == 0) {
    for (const plan::Term& each : access.terms) parts.push_back(term(each));
  } else {
    // Slices of one buffer, such as a token's choices, then share their strides.
    if (!access.terms.empty()) parts.push_back(offset({access.buffer, access.dtype, 0, access.terms}));
    parts.push_back(arguments_.number(access.base));
  }
  return offsets_.emplace_back(access, parts.empty() ? "int64(0)" : join(parts, " + ")).second;
}

int Emitter::vector_width(const plan::Access& access, plan::Axis axis) const {
  int most = 128 / bits_of(access.dtype);
  while (extent_[axis] % most != 0) most /= 2;
  return access.vector_width(axis, buffers_[access.buffer].alignment, most);
}

int Emitter::shifted_width(const plan::Access& access, ValueId shift) const {
  const auto is_reduction = [&](ValueId id) { return (*this)[id].kind == Kind::Reduce; };
  if ((variation(shift) & plan::bit(plan::Column)) != 0 ||
      std::ranges::any_of(needed_by({&shift, 1}, is_reduction), is_reduction)) {
    return 1;
  }
  return static_cast<int>(plan::known_factor(expression_, shift, vector_width(access)));
}

Emitter::Output Emitter::output(const plan::Store& store) const {
  const DType dtype = store.access.dtype;
  Output output{.source = store.value, .format = std::string(format_name(dtype))};
  if (const Value& last = (*this)[output.source]; is_operation(last, Op::Convert) && last.dtype == dtype) {
    output.source = last.operands[0];
  }
  if (const Value& clamp = (*this)[output.source]; ir::is_fp8(dtype) && is_operation(clamp, Op::Clamp)) {
    const double largest = ir::largest(dtype);
    const auto is_constant = [&](ValueId id, double number) {
      return (*this)[id].kind == Kind::Constant && host::to_double((*this)[id].constant) == number;
    };
    if (is_constant(clamp.operands[0], -largest) && is_constant(clamp.operands[2], largest)) {
      output.source = clamp.operands[1];
      output.format += "_saturating";
    }
  }
  output.value = coerce(name(output.source), (*this)[output.source].dtype, dtype);
  return output;
}

std::string_view coordinate_name(plan::Axis axis) {
  constexpr std::array<std::string_view, 3> kNames{"batch", "row", "column"};
  return kNames.at(axis);
}

std::string indent(std::string_view text, int levels) {
  std::string indented;
  bool starts_line = true;
  for (const char letter : text) {
    if (starts_line && letter != '\n') indented.append(2 * static_cast<std::size_t>(levels), ' ');
    indented += letter;
    starts_line = letter == '\n';
  }
  return indented;
}

std::string preamble(std::string_view header, const plan::Pdl& pdl) {
  return format("{}#include \"{}\"\n\nusing namespace fusemm::device;\n\n",
                pdl.triggers_early ? "" : "#define FUSEMM_NO_PDL_TRIGGER\n", header);
}

}  // namespace fusemm::native
