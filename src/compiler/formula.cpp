#include "compiler/formula.h"

#include "support/text.h"

namespace fusemm::compiler {
namespace {

using ir::Op;
using Kind = plan::Value::Kind;

constexpr std::size_t kLongestInlined = 64;

/// How tightly a text holds together.
enum Binding : std::uint8_t { Comparison, Sum, Product, Atom };

struct Text {
  std::string text;
  Binding binding = Atom;

  std::string at_least(int needed) const { return binding >= needed ? text : "(" + text + ")"; }
};

std::optional<Text> infix_of(Op op) {
  switch (op) {
    case Op::Add: return Text{"+", Sum};
    case Op::Subtract: return Text{"-", Sum};
    case Op::Multiply: return Text{"*", Product};
    case Op::Divide: return Text{"/", Product};
    case Op::Equal: return Text{"==", Comparison};
    case Op::NotEqual: return Text{"!=", Comparison};
    case Op::Less: return Text{"<", Comparison};
    case Op::LessEqual: return Text{"<=", Comparison};
    case Op::Greater: return Text{">", Comparison};
    case Op::GreaterEqual: return Text{">=", Comparison};
    default: return std::nullopt;
  }
}

std::string_view function_name(Op op) {
  switch (op) {
    case Op::Add: return "sum";
    case Op::Multiply: return "product";
    case Op::Maximum: return "max";
    case Op::Minimum: return "min";
    case Op::Exp: return "exp";
    default: return ir::name_of(op);
  }
}

std::string letters_of(plan::Axes axes) {
  std::vector<char> letters;
  for (const plan::Axis axis : plan::kAxes) {
    if ((axes & plan::bit(axis)) != 0) letters.push_back("bmn"[axis]);
  }
  return join(letters, ",");
}

std::string buffer_name(plan::BufferId id, const plan::Plan& plan) {
  const plan::Buffer& buffer = plan.buffers[id];
  if (buffer.role == plan::Buffer::Role::Parameter) return format("arg{}", buffer.index);
  if (buffer.role == plan::Buffer::Role::Result) return format("out{}", buffer.index);
  return buffer.name.empty() ? format("buffer{}", id) : buffer.name;
}

std::string element_text(const plan::Access& access, const plan::Plan& plan, std::string index = "") {
  if (access.axes() != 0) index = letters_of(access.axes()) + (index.empty() ? "" : " + ") + index;
  return buffer_name(access.buffer, plan) + (index.empty() ? "" : "[" + index + "]");
}

class FormulaWriter {
 public:
  FormulaWriter(const plan::Expression& expression, const plan::Plan& plan) : expression_(expression), plan_(plan) {}

  std::vector<std::string> write() && {
    const std::vector<int> uses = count_uses();
    for (const plan::Value& value : expression_.values) {
      Text text = text_of(value);
      const bool is_name = text.text.find_first_of(" (") == std::string::npos;
      if (!is_name && (uses[texts_.size()] > 1 || text.text.size() > kLongestInlined)) {
        const std::string name = format("t{}", lines_.size() + 1);
        lines_.push_back(format("{} = {}", name, text.text));
        text = {name};
      }
      texts_.push_back(std::move(text));
    }
    for (const auto& [value, access, axes] : expression_.stores) {
      const bool shows_type = expression_.values[value].dtype != access.dtype || is_hidden(expression_.values[value]);
      const std::string& text = texts_[value].text;
      lines_.push_back(format("{} = {}", element_text(access, plan_),
                              shows_type ? format("{}({})", name_of(access.dtype), text) : text));
    }
    return std::move(lines_);
  }

 private:
  std::vector<int> count_uses() const {
    std::vector<int> uses(expression_.values.size());
    for (const plan::Value& value : expression_.values) {
      for (const plan::ValueId operand : value.operands) ++uses[operand];
    }
    for (const plan::Store& store : expression_.stores) ++uses[store.value];
    return uses;
  }

  static bool is_hidden(const plan::Value& value) {
    return value.kind == Kind::Pointwise && value.op == Op::Convert && ir::is_float(value.dtype) &&
           !ir::is_fp8(value.dtype);
  }

  Text text_of(const plan::Value& value) const {
    const std::string first = value.operands.empty() ? "" : texts_[value.operands[0]].text;
    switch (value.kind) {
      case Kind::Constant: return {format("{:.6g}", ir::to_double(value.constant))};
      case Kind::Accumulator: return {"acc"};
      case Kind::Coordinate: return {letters_of(value.axes)};
      case Kind::Load: return {element_text(value.access, plan_, first)};
      case Kind::Reduce: return {format("{}({} over {})", function_name(value.op), first, letters_of(value.axes))};
      case Kind::Pointwise: break;
    }
    if (is_hidden(value)) return texts_[value.operands[0]];
    if (value.op == Op::Convert) return {format("{}({})", name_of(value.dtype), first)};
    if (value.op == Op::Negate) return {"-" + texts_[value.operands[0]].at_least(Atom)};
    if (const std::optional<Text> infix = infix_of(value.op)) {
      return {format("{} {} {}", texts_[value.operands[0]].at_least(infix->binding), infix->text,
                     texts_[value.operands[1]].at_least(infix->binding + 1)),
              infix->binding};
    }
    std::vector<std::string_view> arguments;
    for (const plan::ValueId operand : value.operands) arguments.push_back(texts_[operand].text);
    return {format("{}({})", function_name(value.op), join(arguments))};
  }

  const plan::Expression& expression_;
  const plan::Plan& plan_;
  std::vector<Text> texts_;
  std::vector<std::string> lines_;
};

std::string operand_text(const plan::Operand& operand, const plan::Plan& plan) {
  std::vector<std::string> parts;
  const auto add_part = [&](std::string_view name, const std::optional<plan::Access>& part) {
    if (!part) return;
    const auto size = [&](plan::Axis axis) { return part->block(axis) == 0 ? "all" : format("{}", part->block(axis)); };
    parts.push_back(format("{} per {} x {}", name, size(plan::Row), size(plan::Column)));
  };
  add_part("scale", operand.scale);
  add_part("zero point", operand.zero);
  add_part("offset", operand.offset);
  if (operand.constant_zero != 0) parts.push_back(format("zero point {}", operand.constant_zero));
  return format("{} {}{}", name_of(operand.data.dtype), buffer_name(operand.data.buffer, plan),
                parts.empty() ? "" : format(" ({})", join(parts)));
}

std::string_view manner_of(const plan::Matmul& matmul) {
  if (matmul.compute == DType::E4M3) return matmul.precision == Precision::Fast ? " (fast)" : " (precise)";
  return matmul.compute == DType::F32 && matmul.precision != Precision::Highest ? " (tf32 allowed)" : "";
}

}  // namespace

std::vector<std::string> formulas_of(const plan::Expression& expression, const plan::Plan& plan) {
  return FormulaWriter(expression, plan).write();
}

std::string operands_of(const plan::Matmul& matmul, const plan::Plan& plan) {
  return format("{} times {}, summed in {}{}", operand_text(matmul.a, plan), operand_text(matmul.b, plan),
                name_of(matmul.accumulator), manner_of(matmul));
}

}  // namespace fusemm::compiler
