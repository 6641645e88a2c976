#pragma once

#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/native/codegen/arguments.h"
#include "backends/native/codegen/scalars.h"
#include "plan/backend.h"

namespace fusemm::native {

/// Writes an expression's values as straight-line CUDA, for epilogues and for maps. Value 7 is the variable `v7`.
/// The text expects the coordinates in `batch`, `row` and `column`, and the ArgumentList in `p`.
class Emitter {
 public:
  /// Gives the text of a value that the caller supplies, or nothing for one that should be computed.
  using Supplier = std::function<std::string(plan::ValueId)>;

  /// What a store really writes: the encoding does the last rounding, and the clamp before it if it can.
  struct Output {
    plan::ValueId source = 0;
    std::string format;  ///< A type of kernels/common/formats.cuh.
    std::string value;   ///< In terms of `source`.
  };

  Emitter(const plan::Expression& expression, const plan::Point& extent, const plan::Request& request);

  /// The expression as it is emitted: divisions by a value that varies less have become multiplications.
  const plan::Expression& expression() const { return expression_; }
  const plan::Value& operator[](plan::ValueId id) const { return expression_.values[id]; }
  plan::Axes variation(plan::ValueId id) const { return variation_[id]; }
  const plan::Point& extent() const { return extent_; }
  /// If so, a value has the same bits in any kernel: no product is fused into a sum, and every division stays one.
  bool is_batch_invariant() const { return is_batch_invariant_; }
  ArgumentList& arguments() { return arguments_; }

  static std::string name(plan::ValueId id);

  /// The values that `roots` need, in order, looking no further than those for which `is_leaf` holds.
  std::vector<plan::ValueId> needed_by(std::span<const plan::ValueId> roots,
                                       const std::function<bool(plan::ValueId)>& is_leaf) const;

  /// Declarations of `roots` and all that they need. Accumulators and reductions must be supplied.
  std::string statements(std::span<const plan::ValueId> roots, const Supplier& supplier = {});

  /// An access's offset in elements, as an int64.
  std::string offset(const plan::Access& access);

  /// The longest run along `axis`, up to 16 bytes, that can be moved at once and that divides the extent.
  int vector_width(const plan::Access& access, plan::Axis axis = plan::Column) const;

  /// The same along Column, for an access that a run-time offset moves. More than 1 only where whole rows move, by
  /// multiples of that many elements, as in a gather of rows.
  int shifted_width(const plan::Access& access, plan::ValueId shift) const;

  Output output(const plan::Store& store) const;

 private:
  std::string formula(plan::ValueId id);
  /// Whether it clamps an S64 that 32 bits hold, as a gather does its index. That takes a third of the instructions.
  bool is_narrow_clamp(const plan::Value& value) const;
  std::string operation(plan::ValueId id);
  std::string term(const plan::Term& term);

  plan::Expression expression_;
  plan::Point extent_;
  std::span<const plan::Buffer> buffers_;
  bool is_batch_invariant_;
  std::vector<plan::Axes> variation_;
  std::vector<Accuracy> accuracy_;
  std::vector<bool> is_bound_;
  ArgumentList arguments_;
  std::vector<std::pair<plan::Access, std::string>> offsets_;
};

/// "batch", "row" or "column".
std::string_view coordinate_name(plan::Axis axis);

/// Indents every line by two spaces for each level.
std::string indent(std::string_view text, int levels = 1);

/// The start of a source file whose kernel is in `header`.
std::string preamble(std::string_view header, const plan::Pdl& pdl);

}  // namespace fusemm::native
