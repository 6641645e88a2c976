#include "backends/native/codegen/epilogue.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "backends/native/codegen/maxima.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using plan::ValueId;
using Kind = plan::Value::Kind;

/// Splits the expression into what is done for each row, for each column and for each element.
class Generator {
 public:
  Generator(Emitter& emitter, DType accumulator, bool has_experts, const std::vector<int>& staged)
      : emitter_(emitter),
        accumulator_(accumulator),
        has_experts_(has_experts),
        staged_(staged),
        maxima_(emitter, /*has_row_reductions=*/false) {
    // Attention's log-sum-exp is the same along a row, but comes as late as any accumulator.
    plan::Expression by_element = emitter.expression();
    for (plan::Value& value : by_element.values) {
      if (value.kind == Kind::Accumulator) value.axes = 0;
    }
    variation_ = by_element.variation();

    std::vector<ValueId> roots;
    for (int index = 0; const plan::Store& store : emitter.expression().stores) {
      if (!maxima_.is_late(store.value)) {
        sections_[store.section].push_back(index);
        roots.push_back(emitter.output(store).source);
        for (const std::optional<ValueId>& id : {store.shift, store.mask}) {
          if (id) roots.push_back(*id);
        }
      }
      ++index;
    }
    for (const ValueId maximum : maxima_.values()) roots.push_back(emitter[maximum].operands[0]);
    if (!maxima_.values().empty()) sections_.try_emplace(std::nullopt);
    for (const ValueId id : emitter.needed_by(roots, [&](ValueId each) { return is_hoisted(each); })) {
      if (is_hoisted(id)) {
        (varies(id, plan::Column) ? column_values_ : row_values_).push_back(id);
      } else if (is_matrix(id)) {
        matrices_.push_back(id);
      } else if (emitter[id].kind == Kind::Reduce) {
        blocks_.push_back(id);
      } else if (emitter[id].kind == Kind::Accumulator) {
        inputs_.push_back(id);
      }
    }
  }

  EpilogueCode generate() {
    const auto reach = static_cast<int>(plan::reach_of(emitter_.expression()));
    const bool rearranges = plan::rearranges(emitter_.expression());
    std::string text = format("using Accumulator = {};\n", register_type(accumulator_));
    text += format("static constexpr int kEvenColumns = {}, kReach = {};\nstatic constexpr bool kRearranges = {};\n",
                   std::gcd(emitter_.extent()[plan::Column], 4), reach, rearranges);
    text += inputs();
    text += vector("Row", "row", row_values_);
    text += vector("Column", "column", column_values_);
    text += measure();
    text += apply();
    text += prefetch();
    text += maxima_.members(emitter_);
    const bool has_block_sums = std::ranges::any_of(blocks_, [&](auto id) { return emitter_[id].op == ir::Op::Add; });
    return {text,       bytes_of(row_values_), bytes_of(column_values_), maxima_.state_bytes(), reach,
            rearranges, has_block_sums};
  }

 private:
  bool varies(ValueId id, plan::Axis axis) const { return (variation_[id] & plan::bit(axis)) != 0; }

  bool is_hoisted(ValueId id) const {
    return emitter_[id].kind != Kind::Constant && !(varies(id, plan::Row) && varies(id, plan::Column));
  }

  /// A load that takes a span at a time. Those that a shift moves from column to column are left to the emitter.
  bool is_matrix(ValueId id) const {
    const std::optional<ValueId> shift = shift_of(id);
    return emitter_[id].kind == Kind::Load && !is_hoisted(id) && !(shift && varies(*shift, plan::Column));
  }

  int64_t bytes_of(const std::vector<ValueId>& values) const {
    const bool wide =
        std::ranges::any_of(values, [&](ValueId id) { return bits_of(register_dtype(emitter_[id].dtype)) == 64; });
    return std::max<int64_t>(std::ssize(values) * (wide ? 8 : 4), 1);
  }

  std::string vector(std::string_view type, std::string_view coordinate, const std::vector<ValueId>& values) {
    std::string fields;
    std::vector<std::string> names;
    for (const ValueId id : values) {
      names.push_back(Emitter::name(id));
      fields += format("  {} {};\n", register_type(emitter_[id].dtype), names.back());
    }
    return format(
        "struct {0} {{\n{1}}};\n"
        "static DEVICE {0} {2}(const Arguments& p, int batch, int {2}) {{\n{3}  return {{{4}}};\n}}\n",
        type, fields, coordinate, indent(emitter_.statements(values)), join(names));
  }

  std::string inputs() const {
    std::string cases;
    for (std::size_t n = 0; n < inputs_.size(); ++n) {
      const plan::Value& value = emitter_[inputs_[n]];
      cases +=
          format("  if (n == {}) return {{{}, {}, {}}};\n", n, value.accumulator, value.move.mask, value.move.bits);
    }
    return format(
        "static constexpr int kInputs = {};\nstatic DEVICE constexpr AccumulatorInput input(int n) {{\n{}  return "
        "{{}};\n}}\n",
        std::max<std::size_t>(inputs_.size(), 1), cases);
  }

  std::string supplied(ValueId id) const {
    const plan::Value& value = emitter_[id];
    if (value.kind == Kind::Accumulator) return format("acc[{}][i]", std::ranges::find(inputs_, id) - inputs_.begin());
    if (value.kind == Kind::Reduce) return format("blocks[{}]", std::ranges::find(blocks_, id) - blocks_.begin());
    if (is_hoisted(id))
      return format("{}.{}", varies(id, plan::Column) ? "columns[i]" : "row_values", Emitter::name(id));
    if (!is_matrix(id)) return "";
    const std::string element = format("in{}[i]", id);
    return pointwise(ir::Op::Convert, value.dtype, value.access.dtype, {&element, 1}, Accuracy::Exact);
  }

  /// A shift or a mask.
  std::string of_row(ValueId id) const {
    return is_hoisted(id) ? supplied(id) : literal(emitter_[id].constant, emitter_[id].dtype);
  }

  std::string offset_by_column(const plan::Access& access, std::optional<ValueId> shift) {
    return format("[&](int column) {{ return {}{}; }}", emitter_.offset(access), shift ? " + " + of_row(*shift) : "");
  }

  int width_of(const plan::Access& access, std::optional<ValueId> shift) const {
    return shift ? emitter_.shifted_width(access, *shift) : emitter_.vector_width(access);
  }

  std::optional<ValueId> shift_of(ValueId load) const {
    return emitter_[load].operands.empty() ? std::nullopt : std::optional(emitter_[load].operands[0]);
  }

  std::string load(ValueId id) {
    const plan::Access& access = emitter_[id].access;
    const std::string buffer = emitter_.arguments().pointer(access.buffer);
    return format("{0} in{1}[Width];\nspan.template load<{2}, {3}>(in{1}, {4}, {5});\n", register_type(access.dtype),
                  id, format_name(access.dtype), width_of(access, shift_of(id)), buffer,
                  offset_by_column(access, shift_of(id)));
  }

  std::string store(int index, const plan::Store& store, const std::string& type) {
    if (const auto slot = std::ranges::find(staged_, index); slot != staged_.end()) {
      return format("stage(Index<{}>{{}}, Run<{}, Width>::of(out{}));\n", slot - staged_.begin(), type, index);
    }
    const auto spans = [&](plan::Axis axis) { return (store.axes & plan::bit(axis)) != 0; };
    std::string guard;
    if (!spans(plan::Batch) && !has_experts_) guard += "if (batch == 0) ";
    if (!spans(plan::Row)) guard += "if (row == 0) ";
    if (store.mask) guard += format("if ({}) ", of_row(*store.mask));
    const std::string buffer = emitter_.arguments().pointer(store.access.buffer);
    const bool by_block = store.block != 0;
    const std::string end = by_block              ? format("span.end_for_block({})", store.block)
                            : spans(plan::Column) ? "p.columns"
                                                  : "1";
    return format("{}span.template store<{}, {}>(out{}, {}, {}, {});\n", guard, type,
                  by_block ? 1 : width_of(store.access, store.shift), index, buffer, end,
                  offset_by_column(store.access, store.shift));
  }

  /// Goes over a span: loads what `roots` need, computes them for each column `i`, and follows that with `each`.
  std::string loop(const std::vector<ValueId>& roots, const std::string& each) {
    std::string text;
    for (const ValueId id : emitter_.needed_by(roots, [&](ValueId value) { return !supplied(value).empty(); })) {
      if (is_matrix(id)) text += load(id);
    }
    const std::string statements = emitter_.statements(roots, [&](ValueId id) { return supplied(id); });
    return text + format("UNROLL\nfor (int i = 0; i < Width; ++i) {{\n  const int column = span.column(i);\n{}}}\n",
                         indent(statements + each));
  }

  static std::string span_function(std::string_view name, std::string_view parameters, const std::string& body) {
    return format(
        "template <int Width>\n"
        "static DEVICE void {}(const Arguments& p, const Span<Width>& span, const Row& row_values{}) {{\n"
        "  const int batch = span.batch, row = span.row;\n{}}}\n",
        name,
        parameters.empty() ? ""
                           : format(",\n    const Column* columns, const Accumulator (*acc)[Width], {}", parameters),
        indent(body));
  }

  std::string measure() {
    std::vector<ValueId> operands;
    std::string sums, updates;
    for (const ValueId id : blocks_) {
      const bool is_sum = emitter_[id].op == ir::Op::Add;
      const std::string block = format("blocks[{}]", operands.size()), part = Emitter::name(emitter_[id].operands[0]);
      if (is_sum) sums += format("n == {} || ", operands.size());
      updates += is_sum ? format("{} += {};\n", block, part) : format("{0} = maximum({0}, {1});\n", block, part);
      operands.push_back(emitter_[id].operands[0]);
    }
    const std::string count = format("static constexpr int kBlocks = {};\n", blocks_.size());
    if (blocks_.empty()) return count;
    return count + format("static DEVICE constexpr bool is_sum(int n) {{ return {}false; }}\n", sums) +
           span_function("measure", "float* blocks", loop(operands, updates));
  }

  std::string write(const std::vector<int>& indices, bool has_maxima) {
    std::vector<ValueId> roots;
    std::string before, each, after;
    for (const int index : indices) {
      const plan::Store& own = emitter_.expression().stores[index];
      const Emitter::Output output = emitter_.output(own);
      roots.push_back(output.source);
      before += format("{} out{}[Width];\n", register_type(own.access.dtype), index);
      each += format("out{}[i] = {};\n", index, output.value);
      after += store(index, own, output.format);
    }
    for (std::size_t n = 0; has_maxima && n < maxima_.values().size(); ++n) {
      each += format("maxima[{}][i] = {};\n", n,
                     Emitter::name(roots.emplace_back(emitter_[maxima_.values()[n]].operands[0])));
    }
    return before + loop(roots, each) + after;
  }

  std::string apply() {
    std::string body;
    for (const auto& [section, indices] : sections_) {
      const std::string guard = section ? format("if (span.lies_in({}, {})) ", section->begin, section->end) : "";
      body += format("{}{{\n{}}}\n", guard, indent(write(indices, !section)));
    }
    return span_function("apply", "const float* blocks, auto* maxima, auto stage", body);
  }

  std::string prefetch() {
    std::string body;
    for (const ValueId id : matrices_) {
      const plan::Access& access = emitter_[id].access;
      body += format("span.template prefetch<{}>({}, {});\n", format_name(access.dtype),
                     emitter_.arguments().pointer(access.buffer), offset_by_column(access, shift_of(id)));
    }
    const std::string flag = format("static constexpr bool kPrefetches = {};\n", !body.empty());
    return body.empty() ? flag : flag + span_function("prefetch", "", body);
  }

  Emitter& emitter_;
  DType accumulator_;
  bool has_experts_;
  const std::vector<int>& staged_;
  GridMaxima maxima_;
  std::vector<plan::Axes> variation_;
  std::map<std::optional<plan::Section>, std::vector<int>> sections_;  // The stores of each, by position.
  std::vector<ValueId> row_values_, column_values_, matrices_, blocks_, inputs_;
};

}  // namespace

EpilogueCode generate_epilogue(Emitter& emitter, const plan::Matmul& matmul, const std::vector<int>& staged) {
  return Generator(emitter, matmul.accumulator, matmul.expert_rows.has_value(), staged).generate();
}

EpilogueCode generate_attention_epilogue(Emitter& emitter) {
  return Generator(emitter, DType::F32, /*has_experts=*/false, {}).generate();
}

std::string source_with_epilogue(const ArgumentList& arguments, const EpilogueCode& epilogue, std::string_view rest) {
  return format("{}\nstruct Epilogue {{\n  using Arguments = ::Arguments;\n{}}};\n\n{}", arguments.declaration(),
                indent(epilogue.text), rest);
}

}  // namespace fusemm::native
