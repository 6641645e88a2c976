#include <unordered_map>
#include <utility>

#include "compiler/explain/page.h"
#include "compiler/units.h"
#include "fusemm/explain.h"
#include "support/text.h"

namespace fusemm {
namespace {

/// For the inside of a quoted label, where a backslash and an ampersand both start escapes.
std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : compiler::printable(text)) {
    switch (c) {
      case '"': safe += "\\\""; break;
      case '\\': safe += "\\\\"; break;
      case '&': safe += "&amp;"; break;
      case '<': safe += "&lt;"; break;
      case '>': safe += "&gt;"; break;
      default: safe += c;
    }
  }
  return safe;
}

class Drawing {
 public:
  explicit Drawing(const Explanation& explanation) : instructions_(explanation.instructions) {
    for (int i = 0; i < instructions_.size(); ++i) undrawn_[instructions_[i].name].push_back(i);
  }

  /// An instruction that several steps compute is drawn in the first.
  std::string cluster(std::string_view id, std::string_view title, const Explanation::Step& step,
                      std::string_view colour) {
    std::string nodes;
    for (const std::string& name : step.fused) nodes += take(name, "    ");
    // Graphviz leaves out a cluster that is empty.
    if (nodes.empty()) nodes = format("    {} [label=\"copy\", style=dashed];\n", id);
    return format("  subgraph cluster_{} {{\n    label=\"{}: {}\\n{}: {}\";\n    fillcolor=\"{}\";\n{}  }}\n", id,
                  title, escaped(step.kind + " " + compiler::sizes_text(step.kind, step.batch, step.m, step.n, step.k)),
                  escaped(step.backend), escaped(step.kernel), colour, nodes);
  }

  std::string rest_and_edges() {
    std::string text;
    for (const Explanation::Instruction& instruction : instructions_) text += take(instruction.name, "  ");
    for (int i = 0; i < instructions_.size(); ++i) {
      for (const int operand : instructions_[i].operands) text += format("  n{} -> n{};\n", operand, i);
    }
    return text;
  }

 private:
  std::string take(std::string_view name, std::string_view indent) {
    std::string text;
    for (const int i : std::exchange(undrawn_[name], {})) {
      const Explanation::Instruction& instruction = instructions_[i];
      const bool is_heavy = instruction.operation == "dot" || instruction.operation == "decode-attention";
      const std::string_view look = is_heavy                       ? ", penwidth=2"
                                    : instruction.operands.empty() ? ", fillcolor=\"#f1f3f4\""
                                                                   : "";
      text += format("{}n{} [label=\"{}\\n{} {}\"{}];\n", indent, i, escaped(name), escaped(instruction.operation),
                     to_string(instruction.type), look);
    }
    return text;
  }

  const std::vector<Explanation::Instruction>& instructions_;
  std::unordered_map<std::string_view, std::vector<int>> undrawn_;
};

}  // namespace

std::string Explanation::dot() const {
  std::string text = format(
      "digraph fusemm {{\n"
      "  label=\"{} on {}\";\n"
      "  graph [fontname=Helvetica, labelloc=t, style=\"rounded,filled\", color=\"#9aa0a6\", fillcolor=white];\n"
      "  node [fontname=Helvetica, fontsize=10, shape=box, style=\"rounded,filled\", fillcolor=white];\n",
      escaped(name), escaped(card));
  Drawing drawing(*this);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const std::string_view colour = steps[i].kind == "map" ? "#fef7e0" : "#e6f4ea";
    text += drawing.cluster(format("step{}", i + 1), format("Step {}", i + 1), steps[i], colour);
  }
  for (std::size_t i = 0; i < prepare.size(); ++i) {
    text += drawing.cluster(format("packing{}", i + 1), format("Packing step {}", i + 1), prepare[i], "#e8f0fe");
  }
  text += drawing.rest_and_edges();
  for (std::size_t i = 0; i < results.size(); ++i) {
    text += format("  out{0} [shape=ellipse];\n  n{1} -> out{0};\n", i, results[i]);
  }
  return text + "}\n";
}

}  // namespace fusemm
