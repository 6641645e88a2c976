#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fusemm/graph.h"
#include "ir/graph.h"
#include "readers/scanner.h"

// A program as it was written, with its calls and tuples. Both parsers make one, in HLO's vocabulary, so that all of
// its meaning is given in one place, by `lower`.

namespace fusemm::readers {

/// A tensor or a tuple.
struct Type {
  std::optional<TensorType> tensor;
  ir::Dims major_to_minor;  ///< Of a tensor. Empty means row-major.
  std::vector<Type> elements;
};

struct Operand {
  int instruction = 0;  ///< An earlier one of the same computation.
  std::optional<Type> type;
};

struct Instruction {
  Position position = 0;
  std::string name;
  std::string opcode;
  std::optional<Type> type;
  std::vector<Operand> operands;
  /// The attributes that bear on the result. A single integer is a list of one; a called computation is "callee".
  std::map<std::string_view, ir::Dims> lists;
  std::map<std::string_view, std::string> words;
  /// Of a constant, one for each tensor in its type. A scalar stands for a tensor filled with it.
  std::vector<std::shared_ptr<const Tensor>> literals;

  /// These throw if the attribute is missing.
  const ir::Dims& list(std::string_view key) const;
  int64_t integer(std::string_view key) const;
  const std::string& word(std::string_view key) const;

  ir::Dims list_or(std::string_view key, ir::Dims otherwise) const;
  std::string word_or_empty(std::string_view key) const;
};

struct Signature {
  Position position = 0;
  std::vector<Type> parameters;
  Type result;
};

struct Computation {
  Position position = 0;
  std::optional<Signature> signature;
  std::vector<Instruction> instructions;
  int root = 0;
};

struct Module {
  Source source;
  std::string name = "main";
  std::map<std::string, Computation> computations;
  std::string entry;
  /// If present, its layouts are those of the parameters and results, whatever their instructions say.
  std::optional<Signature> entry_layout;
  /// What HLO's layouts cannot say, by "arg0" or "out0". Empty strides leave the layout's in place.
  std::map<std::string, Layout> explicit_layouts;

  int64_t instruction_count = 0;

  /// Appends an instruction to a computation that is being read, and returns its index.
  int append(Computation& computation, Instruction instruction);
  /// Refuses a second computation of the same name.
  void add(const std::string& computation_name, Computation computation);
  /// Gives a computation that has no name one that no program can spell.
  std::string add_region(Computation region);
};

/// As HLO writes it, without layouts.
std::string describe(const Type& type);

/// A tensor type, after checking its size and that its layout is a permutation. `position` is for errors.
Type tensor_type(const Source& source, Position position, TensorType tensor, ir::Dims minor_to_major = {});
[[noreturn]] void fail_unknown_type(const Source& source, Position position, std::string_view name);
[[noreturn]] void fail_dynamic_size(const Source& source, Position position);
/// Refuses an operation that `lower` does not know. `spelling` is its name in the text.
void check_opcode(const Source& source, Position position, std::string_view opcode, std::string_view spelling);

/// Reads start:limit or start:limit:step, as both formats write one dimension of a slice.
void read_slice_range(Scanner& scanner, Instruction& slice);

Module parse_hlo(Source source);
Module parse_stablehlo(Source source);

/// Inlines calls, flattens tuples and expands the operations that the graph lacks.
Graph lower(const Module& module);

}  // namespace fusemm::readers
