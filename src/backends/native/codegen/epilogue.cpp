#include "backends/native/codegen/epilogue.h"

#include <algorithm>
#include <numeric>

#include "backends/native/codegen/maxima.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using plan::ValueId;
using Kind = plan::Value::Kind;

/// Splits the expression into what is done for each row, for each column and for each element.
class Generator {
 public:
  Generator(Emitter& emitter, const plan::Matmul& matmul, const std::vector<int>& staged)
      : emitter_(emitter), matmul_(matmul), staged_(staged), maxima_(emitter, /*has_row_reductions=*/false) {
    for (const plan::Store& store : emitter.expression().stores) {
      if (!maxima_.is_late(store.value)) roots_.push_back(emitter.output(store).source);
    }
    for (const ValueId maximum : maxima_.values()) roots_.push_back(emitter[maximum].operands[0]);
    for (const ValueId id : emitter.needed_by(roots_, [&](ValueId each) { return is_hoisted(each); })) {
      if (is_hoisted(id)) {
        (varies(id, plan::Column) ? column_values_ : row_values_).push_back(id);
      } else if (emitter[id].kind == Kind::Load && emitter[id].operands.empty()) {
        matrices_.push_back(id);
      } else if (emitter[id].kind == Kind::Reduce) {
        block_maxima_.push_back(id);
      }
    }
  }

  EpilogueCode generate() {
    std::string text = format("using Accumulator = {};\n", register_type(matmul_.accumulator));
    text += format("static constexpr int kEvenColumns = {}, kParts = {}, kBlockMaxima = {};\n",
                   std::gcd(emitter_.extent()[plan::Column], 4), matmul_.paired_b ? 2 : 1, block_maxima_.size());
    text += vector("Row", "row", row_values_);
    text += vector("Column", "column", column_values_);
    if (!block_maxima_.empty()) text += measure();
    text += apply();
    text += maxima_.members(emitter_);
    return {text, bytes_of(row_values_), bytes_of(column_values_), maxima_.state_bytes(),
            static_cast<int>(block_maxima_.size())};
  }

 private:
  bool varies(ValueId id, plan::Axis axis) const { return (emitter_.variation(id) & plan::bit(axis)) != 0; }

  bool is_hoisted(ValueId id) const {
    return emitter_[id].kind != Kind::Constant && !(varies(id, plan::Row) && varies(id, plan::Column));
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

  std::string supplied(ValueId id) const {
    const plan::Value& value = emitter_[id];
    if (value.kind == Kind::Accumulator) return format("acc[{}][i]", value.accumulator);
    if (value.kind == Kind::Reduce)
      return format("blocks[{}]", std::ranges::find(block_maxima_, id) - block_maxima_.begin());
    if (is_hoisted(id))
      return format("{}.{}", varies(id, plan::Column) ? "columns[i]" : "row_values", Emitter::name(id));
    if (std::ranges::find(matrices_, id) == matrices_.end()) return "";
    const std::string element = format("in{}[i]", id);
    return pointwise(ir::Op::Convert, value.dtype, value.access.dtype, {&element, 1}, Accuracy::Exact);
  }

  std::string offset_by_column(const plan::Access& access) {
    return format("[&](int column) {{ return {}; }}", emitter_.offset(access));
  }

  std::string load(ValueId id) {
    const plan::Access& access = emitter_[id].access;
    const std::string buffer = emitter_.arguments().pointer(access.buffer);
    return format("{0} in{1}[Width];\nspan.template load<{2}, {3}>(in{1}, {4}, {5});\n", register_type(access.dtype),
                  id, format_name(access.dtype), emitter_.vector_width(access), buffer, offset_by_column(access));
  }

  std::string store(int index, const plan::Store& store, const std::string& type) {
    if (const auto slot = std::ranges::find(staged_, index); slot != staged_.end()) {
      return format("stage(Index<{}>{{}}, Run<{}, Width>::of(out{}));\n", slot - staged_.begin(), type, index);
    }
    const auto spans = [&](plan::Axis axis) { return (store.axes & plan::bit(axis)) != 0; };
    std::string guard;
    if (!spans(plan::Batch) && !matmul_.expert_rows) guard += "if (batch == 0) ";
    if (!spans(plan::Row)) guard += "if (row == 0) ";
    const std::string buffer = emitter_.arguments().pointer(store.access.buffer);
    const bool by_block = store.block != 0;
    const std::string end = by_block              ? format("span.end_for_block({})", store.block)
                            : spans(plan::Column) ? "p.columns"
                                                  : "1";
    return format("{}span.template store<{}, {}>(out{}, {}, {}, {});\n", guard, type,
                  by_block ? 1 : emitter_.vector_width(store.access), index, buffer, end,
                  offset_by_column(store.access));
  }

  std::string statements(std::span<const ValueId> roots) {
    return emitter_.statements(roots, [&](ValueId id) { return supplied(id); });
  }

  /// A function that goes over a span: `before`, then `each` for column `i`, then `after`.
  std::string span_function(std::string_view name, std::string_view parameters, std::string before,
                            const std::string& each, const std::string& after) {
    before += "const int batch = span.batch, row = span.row;\n";
    for (const ValueId id : matrices_) before += load(id);
    return format(
        "template <int Width>\n"
        "static DEVICE void {}(\n"
        "    const Arguments& p, const Span<Width>& span, const Row& row_values, const Column* columns,\n"
        "    const Accumulator (*acc)[Width], {}) {{\n"
        "{}  UNROLL\n  for (int i = 0; i < Width; ++i) {{\n    const int column = span.column(i);\n{}  }}\n{}}}\n",
        name, parameters, indent(before), indent(each, 2), indent(after));
  }

  std::string measure() {
    std::vector<ValueId> operands;
    std::string raises;
    for (const ValueId id : block_maxima_) {
      raises += format("blocks[{0}] = maximum(blocks[{0}], {1});\n", operands.size(),
                       Emitter::name(emitter_[id].operands[0]));
      operands.push_back(emitter_[id].operands[0]);
    }
    return span_function("measure", "float* blocks", "", statements(operands) + raises, "");
  }

  std::string apply() {
    std::string before;
    std::string each = statements(roots_);
    std::string after;
    const std::vector<plan::Store>& stores = emitter_.expression().stores;
    for (int index = 0; index < std::ssize(stores); ++index) {
      if (maxima_.is_late(stores[index].value)) continue;
      const Emitter::Output output = emitter_.output(stores[index]);
      before += format("{} out{}[Width];\n", register_type(stores[index].access.dtype), index);
      each += format("out{}[i] = {};\n", index, output.value);
      after += store(index, stores[index], output.format);
    }
    for (std::size_t n = 0; n < maxima_.values().size(); ++n) {
      each += format("maxima[{}][i] = {};\n", n, Emitter::name(emitter_[maxima_.values()[n]].operands[0]));
    }
    return span_function("apply", "const float* blocks, float (*maxima)[Width], auto stage", before, each, after);
  }

  Emitter& emitter_;
  const plan::Matmul& matmul_;
  const std::vector<int>& staged_;
  GridMaxima maxima_;
  std::vector<ValueId> roots_;
  std::vector<ValueId> row_values_, column_values_, matrices_, block_maxima_;
};

}  // namespace

EpilogueCode generate_epilogue(Emitter& emitter, const plan::Matmul& matmul, const std::vector<int>& staged) {
  return Generator(emitter, matmul, staged).generate();
}

std::string matmul_source(const ArgumentList& arguments, const EpilogueCode& epilogue, std::string_view rest) {
  return format("{}\nstruct Epilogue {{\n  using Arguments = ::Arguments;\n{}}};\n\n{}", arguments.declaration(),
                indent(epilogue.text), rest);
}

}  // namespace fusemm::native
