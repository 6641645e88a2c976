#include "readers/stablehlo_syntax.h"

#include "host/scalar.h"
#include "ir/layout.h"
#include "readers/literal.h"

namespace fusemm::readers {
namespace {

using Names = std::map<std::string_view, std::string_view>;

// clang-format off
const Names kListAttributes = {
    {"dims", "dimensions"}, {"dim", "dimensions"}, {"dimension", "dimensions"}, {"dimensions", "dimensions"},
    {"broadcast_dimensions", "dimensions"}, {"permutation", "dimensions"},
    {"iota_dimension", "iota_dimension"}, {"index", "index"}, {"k", "k"},
    {"start_indices", "start"}, {"limit_indices", "limit"}, {"strides", "step"},
    {"low", "low"}, {"high", "high"}, {"interior", "interior"},
    {"edge_padding_low", "low"}, {"edge_padding_high", "high"}, {"interior_padding", "interior"},
    {"sizes", "slice_sizes"}, {"slice_sizes", "slice_sizes"},
    {"offset_dims", "offset_dims"}, {"collapsed_slice_dims", "collapsed_slice_dims"},
    {"start_index_map", "start_index_map"}, {"index_vector_dim", "index_vector_dim"},
    {"operand_batching_dims", "operand_batching_dims"},
    {"update_window_dims", "update_window_dims"}, {"inserted_window_dims", "inserted_window_dims"},
    {"scatter_dims_to_operand_dims", "scatter_dims_to_operand_dims"}, {"input_batching_dims", "input_batching_dims"},
    {"lhs_batching_dimensions", "lhs_batch_dims"}, {"lhs_contracting_dimensions", "lhs_contracting_dims"},
    {"rhs_batching_dimensions", "rhs_batch_dims"}, {"rhs_contracting_dimensions", "rhs_contracting_dims"},
    {"lhs_ragged_dimensions", "lhs_ragged_dims"}, {"rhs_group_dimensions", "rhs_group_dims"},
    {"window_dimensions", "size"}, {"window_strides", "stride"}, {"padding", "padding"},
    {"base_dilations", "lhs_dilate"}, {"window_dilations", "rhs_dilate"},
    {"exponent_bits", "exponent_bits"}, {"mantissa_bits", "mantissa_bits"},
    {"num_primitive_operations", "passes"},
};

const Names kWordAttributes = {
    {"comparison_direction", "direction"}, {"compare_type", "type"},
    {"callee", "callee"}, {"decomposition", "callee"}, {"call_target_name", "custom_call_target"},
    {"lhs_precision_type", "operand_type"}, {"allow_imprecise_accumulation", "imprecise"},
    {"mhlo.layout_mode", "layout"},
};
// clang-format on

void skip_value(Scanner& scanner) {
  do {
    scanner.skip_run(true);
  } while (scanner.accept(":") || scanner.accept("->"));
}

Tensor read_typed_literal(Scanner& scanner, TensorType& type) {
  Scanner literal = defer_dense_literal(scanner);
  scanner.expect(":");
  const Position start = scanner.position();
  const Type declared = read_mlir_type(scanner);
  if (!declared.tensor) scanner.fail_at(start, "expected a tensor type");
  type = *declared.tensor;
  return read_dense_literal(literal, type);
}

ir::Dims read_dense_integers(Scanner& scanner) {
  const Position start = scanner.position();
  TensorType type;
  const Tensor tensor = read_typed_literal(scanner, type);
  if (type.dtype != DType::S64 || type.elements() > 2 * ir::kMaxRank)
    scanner.fail_at(start, "expected a short list of i64");
  ir::Dims values;
  for (int64_t i = 0; i < type.elements(); ++i) {
    values.push_back(
        std::get<int64_t>(host::read_element(tensor.bytes().data(), DType::S64, i % tensor.type().elements())));
  }
  return values;
}

// [1, 2], array<i64: 1, 2>, dense<[1, 2]> : tensor<2xi64>, 1, or 1 : i64.
ir::Dims read_integers(Scanner& scanner) {
  if (scanner.sees("[")) return scanner.integers("[", "]");
  if (scanner.sees("dense")) return read_dense_integers(scanner);
  if (scanner.accept_word("array")) {
    scanner.expect("<");
    scanner.word("an integer type");
    return scanner.accept(">") ? ir::Dims{} : scanner.integers(":", ">");
  }
  const int64_t value = scanner.integer();
  if (Scanner ahead = scanner; ahead.accept(":") && (ahead.accept_word("i64") || ahead.accept_word("i32")))
    scanner = ahead;
  return {value};
}

// word, "word", @word, or #stablehlo<kind word>.
std::string_view read_word(Scanner& scanner) {
  if (!scanner.accept("#")) {
    scanner.accept("@");
    return scanner.word_or_string("a name");
  }
  scanner.word("a dialect");
  scanner.expect("<");
  scanner.word("a kind of attribute");
  const std::string_view word = scanner.word("a name");
  scanner.expect(">");
  return word;
}

void read_pair(Scanner& scanner, ir::Dims& lhs, ir::Dims& rhs) {
  lhs = scanner.integers("[", "]");
  scanner.expect("x");
  rhs = scanner.integers("[", "]");
}

// The parts of HLO's name for an algorithm that decide its precision.
std::string algorithm_name(const Instruction& dot) {
  const bool has_passes = dot.list_or("passes", {1}) != ir::Dims{1};
  return format("dot_{}{}{}", dot.word_or_empty("operand_type"), has_passes ? "_x" : "",
                dot.word_or_empty("imprecise") == "true" ? "_fast_accum" : "");
}

}  // namespace

Type read_mlir_type(Scanner& scanner, int depth) {
  scanner.enter(depth);
  const Position start = scanner.position();
  if (scanner.accept_word("tuple")) {
    Type tuple;
    scanner.list("<", ">", [&] { tuple.elements.push_back(read_mlir_type(scanner, depth + 1)); });
    return tuple;
  }
  if (!scanner.accept_word("tensor")) scanner.fail_expected("a tensor type");
  scanner.expect("<");
  Shape shape;
  while (scanner.at_digit()) {
    shape.push_back(scanner.integer());
    scanner.expect("x");
  }
  if (scanner.sees("?") || scanner.sees("*")) fail_dynamic_size(scanner.source(), scanner.position());
  const Position element_position = scanner.position();
  scanner.accept("!");
  const std::string_view element = scanner.word("an element type");
  const bool names_sign = element.starts_with("si") && element != "si1";
  const auto dtype = ir::dtype_named(element.substr(names_sign ? 1 : 0), &ir::TypeInfo::mlir);
  if (!dtype && !scanner.at_end()) fail_unknown_type(scanner.source(), element_position, element);
  scanner.expect(">");
  return tensor_type(scanner.source(), start, {*dtype, std::move(shape)});
}

Scanner defer_dense_literal(Scanner& scanner) {
  const Scanner start = scanner;
  scanner.word("a dense literal");
  scanner.skip_group();
  return start;
}

void read_mlir_attribute(Scanner& scanner, std::string_view key, Instruction& target, int depth) {
  if (const auto list = kListAttributes.find(key); list != kListAttributes.end()) {
    target.lists[list->second] = read_integers(scanner);
  } else if (const auto word = kWordAttributes.find(key); word != kWordAttributes.end()) {
    target.words[word->second] = read_word(scanner);
  } else if (key == "batching_dims") {
    read_pair(scanner, target.lists["lhs_batch_dims"], target.lists["rhs_batch_dims"]);
  } else if (key == "contracting_dims") {
    read_pair(scanner, target.lists["lhs_contracting_dims"], target.lists["rhs_contracting_dims"]);
  } else if (key == "precision" || key == "precision_config") {
    target.words["operand_precision"] = scanner.skip_group();
  } else if (key == "dot_dimension_numbers" || key == "ragged_dot_dimension_numbers" || key == "dimension_numbers" ||
             key == "scatter_dimension_numbers" || key == "algorithm") {
    if (scanner.accept("#")) scanner.word("a kind of attribute");
    read_mlir_dictionary(scanner, target, depth + 1);
    if (key == "algorithm") target.words["algorithm"] = algorithm_name(target);
  } else if (key == "format") {
    scanner.expect("e");
    target.lists["exponent_bits"] = {scanner.integer()};
    scanner.expect("m");
    target.lists["mantissa_bits"] = {scanner.integer()};
  } else if (key == "value" && target.opcode == "constant") {
    TensorType type;
    target.literals = {std::make_shared<Tensor>(read_typed_literal(scanner, type))};
  } else {
    skip_value(scanner);
  }
}

void read_mlir_dictionary(Scanner& scanner, Instruction& target, int depth) {
  scanner.enter(depth);
  const bool has_angles = scanner.sees("<");
  scanner.list(has_angles ? "<" : "{", has_angles ? ">" : "}", [&] {
    const std::string_view key = scanner.word_or_string("an attribute");
    if (!scanner.accept("=")) return;
    // A custom call's attributes are its own, whatever they are named.
    if (target.opcode == "custom-call" && key != "call_target_name") return skip_value(scanner);
    read_mlir_attribute(scanner, key, target, depth);
  });
}

}  // namespace fusemm::readers
