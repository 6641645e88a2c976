#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "host/scalar.h"
#include "ir/graph.h"

namespace fusemm::passes {

/// The operands of a concatenation after `expand`. One with this many is written out.
constexpr int64_t kMostConcatenated = 300;

/// What the graph alone says about an instruction.
struct Traits {
  /// The instruction itself, or what it is a reshape of. The two have the same indices, so they are kept as one.
  ir::NodeId origin = 0;
  /// The value of every element, if the graph spells it out.
  std::optional<host::Scalar> uniform;
  /// It depends on a parameter that is not constant, or only a run can compute it.
  bool varies = false;
  /// It does not vary, and depends on a constant parameter.
  bool is_constant = false;
  /// It is constant and has the size of a weight, whatever the token count, so it can be prepared.
  bool is_weight = false;
  /// It is a weight that takes more bits than the quantized one that it comes from.
  bool is_dequantized = false;
  /// It repeats something smaller.
  bool is_broadcast = false;
  /// It reaches a comparison or a bitcast, which would notice if one copy of it were rounded and another not.
  bool keeps_rounding = false;
  /// It ends a long chain. Its users read it from memory, which bounds both recursion and a kernel's length.
  bool is_deep = false;
  /// It is costly and needed at many different indices, so it is computed only once.
  bool is_shared = false;
  /// The size of the largest broadcast that it reaches without being reduced or multiplied.
  int64_t spreads_to = 0;
};

std::vector<Traits> analyze(const ir::Graph& graph, std::span<const int> constants);

/// Whether the instruction converts its operand without changing any value.
bool is_exact_conversion(const ir::Graph& graph, const ir::Node& node);

/// How many elements of its operand a reduce combines into each of its own.
int64_t reduced_count(const ir::Graph& graph, const ir::Node& reduce);

/// An instruction that `is_wanted`, and from which `id` is computed element by element. It looks only at the nearest
/// few.
std::optional<ir::NodeId> find_source(const ir::Graph& graph, ir::NodeId id,
                                      const std::function<bool(ir::NodeId)>& is_wanted);

/// Whether no step but its own can compute an element of the operation.
constexpr bool has_own_kernel(ir::Op op) {
  return op == ir::Op::Dot || op == ir::Op::Scatter || ir::is_routing(op) || ir::is_attention(op);
}

/// Whether the instruction has its own kernel or combines several elements, so that only one step can compute it.
bool is_contraction(const ir::Graph& graph, const ir::Node& node);

/// Whether a reduce can be had exactly from a maximum over F32.
bool fits_grid_maximum(const ir::Node& reduce);
/// Whether it is a maximum over S64, such as that of `argmax`. A matmul takes those too.
bool is_wide_maximum(const ir::Node& reduce);

/// Whether one block to a row would leave most of a GPU idle for long. Where the rows may not decide, few are assumed.
constexpr bool is_lopsided(int64_t rows, int64_t columns, bool batch_invariant = false) {
  return (rows < 64 || batch_invariant) && columns > 32768;
}

}  // namespace fusemm::passes
