#include <algorithm>
#include <array>

#include "readers/literal.h"
#include "readers/module.h"

namespace fusemm::readers {
namespace {

constexpr auto kListAttributes = std::to_array<std::string_view>({"dimensions",
                                                                  "lhs_batch_dims",
                                                                  "rhs_batch_dims",
                                                                  "lhs_contracting_dims",
                                                                  "rhs_contracting_dims",
                                                                  "dynamic_slice_sizes",
                                                                  "iota_dimension",
                                                                  "index",
                                                                  "exponent_bits",
                                                                  "mantissa_bits",
                                                                  "offset_dims",
                                                                  "collapsed_slice_dims",
                                                                  "start_index_map",
                                                                  "index_vector_dim",
                                                                  "slice_sizes",
                                                                  "operand_batching_dims",
                                                                  "lhs_ragged_dims",
                                                                  "rhs_group_dims",
                                                                  "sliding_window",
                                                                  "score_factors",
                                                                  "packed_tokens",
                                                                  "k",
                                                                  "update_window_dims",
                                                                  "inserted_window_dims",
                                                                  "scatter_dims_to_operand_dims",
                                                                  "input_batching_dims"});
constexpr auto kWordAttributes =
    std::to_array<std::string_view>({"direction", "type", "algorithm", "custom_call_target", "score_scale", "soft_cap",
                                     "is_ring", "has_lengths", "has_starts", "has_page_table", "largest"});
constexpr auto kDebugTables =
    std::to_array<std::string_view>({"FileNames", "FunctionNames", "FileLocations", "StackFrames"});

bool is_among(std::string_view word, const auto& words) { return std::ranges::find(words, word) != words.end(); }

class HloParser {
 public:
  explicit HloParser(Source source) : scanner_(source), module_{.source = source} {}

  Module run() {
    if (scanner_.accept_word("HloModule")) header();
    bool has_entry = false;
    do {
      skip_debug_tables();
      const Position start = scanner_.position();
      const bool is_entry = scanner_.accept_word("ENTRY");
      if (is_entry && has_entry) scanner_.fail_at(start, "this is a second ENTRY");
      const std::string computation_name(name("a computation"));
      module_.add(computation_name, computation(start, 0));
      if (!has_entry) module_.entry = computation_name;
      has_entry |= is_entry;
    } while (!scanner_.at_end());
    return std::move(module_);
  }

 private:
  using Scope = std::map<std::string_view, int>;

  std::string_view name(std::string_view what) {
    scanner_.accept("%");
    return scanner_.word(what);
  }

  std::string_view key() {
    const std::string_view word = scanner_.word_or_string("an attribute");
    scanner_.expect("=");
    return word;
  }

  void header() {
    module_.name = shown_name(name("the module's name"));
    while (scanner_.accept(",")) {
      const std::string_view attribute = key();
      if (attribute == "entry_computation_layout") {
        scanner_.expect("{");
        module_.entry_layout = signature(false);
        scanner_.expect("}");
      } else if (attribute == "frontend_attributes") {
        scanner_.list("{", "}", [&] { frontend_attribute(); });
      } else {
        scanner_.skip_run(false);
      }
    }
  }

  // Ours are arg0_strides="129,1" and out0_alignment="2".
  void frontend_attribute() {
    const std::string_view attribute = key();
    const std::string buffer(attribute.substr(0, attribute.find('_')));
    const bool names_buffer = (buffer.starts_with("arg") || buffer.starts_with("out")) && buffer.size() > 3 &&
                              buffer.find_first_not_of("0123456789", 3) == std::string::npos;
    if (names_buffer && attribute.substr(buffer.size()) == "_strides") {
      module_.explicit_layouts[buffer].strides = scanner_.integers("\"", "\"");
    } else if (names_buffer && attribute.substr(buffer.size()) == "_alignment") {
      scanner_.expect("\"");
      module_.explicit_layouts[buffer].alignment = scanner_.integer();
      scanner_.expect("\"");
    } else {
      scanner_.skip_run(false);
    }
  }

  void skip_debug_tables() {
    while (is_among(scanner_.peek_word(), kDebugTables)) {
      scanner_.word("a table");
      while (scanner_.at_digit()) {
        scanner_.integer();
        scanner_.skip_run(false);
      }
    }
  }

  bool at_type() const {
    Scanner ahead = scanner_;
    return ahead.sees("(") || (ahead.accept(ahead.peek_word()) && ahead.sees("["));
  }

  Type type(int depth = 0) {
    scanner_.enter(depth);
    if (scanner_.sees("(")) {
      Type tuple;
      scanner_.list("(", ")", [&] { tuple.elements.push_back(type(depth + 1)); });
      return tuple;
    }
    const Position start = scanner_.position();
    const std::string_view element = scanner_.word("a type");
    Shape shape;
    scanner_.list("[", "]", [&] {
      if (scanner_.sees("<=") || scanner_.sees("?")) fail_dynamic_size(module_.source, scanner_.position());
      shape.push_back(scanner_.integer());
    });
    const std::optional<DType> dtype = ir::dtype_named(element);
    if (!dtype) fail_unknown_type(module_.source, start, element);
    return tensor_type(module_.source, start, {*dtype, std::move(shape)}, layout());
  }

  // A brace after a shape may also open a computation's body.
  ir::Dims layout() {
    Scanner ahead = scanner_;
    if (!ahead.accept("{") || !(ahead.at_digit() || ahead.sees(":") || ahead.sees("}"))) return {};
    ir::Dims minor_to_major;
    while (ahead.at_digit()) {
      minor_to_major.push_back(ahead.integer());
      if (!ahead.accept(",")) break;
    }
    if (!ahead.sees(":")) ahead.expect("}");
    scanner_.skip_group();  // Element sizes, tiles and memory spaces follow the colon.
    return minor_to_major;
  }

  Signature signature(bool has_names) {
    Signature parsed{scanner_.position()};
    scanner_.list("(", ")", [&] {
      if (has_names) {
        name("a parameter");
        scanner_.expect(":");
      }
      parsed.parameters.push_back(type());
    });
    scanner_.expect("->");
    parsed.result = type();
    return parsed;
  }

  Computation computation(Position start, int depth) {
    scanner_.enter(depth);
    Computation parsed{start};
    if (scanner_.sees("(")) parsed.signature = signature(true);
    scanner_.expect("{");
    Scope scope;
    std::optional<int> root;
    do {
      const int index = static_cast<int>(parsed.instructions.size());
      if (scanner_.peek_word() == "ROOT" && root) scanner_.fail("this is a second ROOT");
      if (scanner_.accept_word("ROOT")) root = index;
      const Position position = scanner_.position();
      const std::string_view defined = name(index == 0 ? "an instruction" : "an instruction or '}'");
      if (scope.contains(defined)) scanner_.fail_at(position, format("{} is defined twice", quote(defined)));
      scope.emplace(defined, module_.append(parsed, instruction({position, shown_name(defined)}, scope, depth)));
      parsed.root = root.value_or(index);
    } while (!scanner_.accept("}"));
    while (depth == 0 && scanner_.accept(",")) {
      key();
      scanner_.skip_run(false);
    }
    return parsed;
  }

  Instruction instruction(Instruction parsed, const Scope& scope, int depth) {
    scanner_.expect("=");
    if (at_type()) parsed.type = type();
    const Position opcode_position = scanner_.position();
    parsed.opcode = scanner_.word("an operation");
    if (!scanner_.sees("(")) scanner_.fail_expected("'('");
    check_opcode(module_.source, opcode_position, parsed.opcode, parsed.opcode);
    if (!parsed.type && (parsed.opcode == "parameter" || parsed.opcode == "constant")) {
      scanner_.fail_at(opcode_position, format("a {} needs its type", parsed.opcode));
    }
    if (parsed.opcode == "parameter") {
      parsed.lists["index"] = scanner_.integers("(", ")");
    } else if (parsed.opcode == "constant") {
      scanner_.expect("(");
      literal(*parsed.type, parsed);
      scanner_.expect(")");
    } else {
      scanner_.list("(", ")", [&] { parsed.operands.push_back(operand(scope)); });
    }
    while (scanner_.accept(",")) attribute(parsed, depth);
    return parsed;
  }

  void literal(const Type& declared, Instruction& constant) {
    if (declared.tensor) {
      if (at_type()) type();  // Old dumps repeat it.
      constant.literals.push_back(std::make_shared<Tensor>(read_hlo_literal(scanner_, *declared.tensor)));
      return;
    }
    scanner_.expect("(");
    for (const Type& element : declared.elements) {
      if (&element != declared.elements.data()) scanner_.expect(",");
      literal(element, constant);
    }
    scanner_.expect(")");
  }

  Operand operand(const Scope& scope) {
    Operand parsed;
    if (at_type()) parsed.type = type();
    const Position start = scanner_.position();
    const std::string_view used = name("an operand");
    const auto found = scope.find(used);
    if (found == scope.end()) {
      if (scanner_.at_end()) scanner_.fail_expected("',' or ')'");
      scanner_.fail_at(start, format("{} is not defined before this use", quote(used)));
    }
    parsed.instruction = found->second;
    return parsed;
  }

  void attribute(Instruction& target, int depth) {
    const std::string_view attribute = key();
    if (is_among(attribute, kListAttributes)) {
      target.lists[attribute] = scanner_.sees("{") ? scanner_.integers("{", "}") : ir::Dims{scanner_.integer()};
    } else if (is_among(attribute, kWordAttributes)) {
      target.words[attribute] = scanner_.word_or_string("a name");
    } else if (attribute == "operand_precision") {
      target.words[attribute] = scanner_.skip_group();
    } else if (attribute == "to_apply" || attribute == "calls") {
      target.words["callee"] = scanner_.sees("{") ? module_.add_region(computation(scanner_.position(), depth + 1))
                                                  : std::string(name("a computation"));
    } else if (attribute == "slice") {
      scanner_.list("{", "}", [&] {
        scanner_.expect("[");
        read_slice_range(scanner_, target);
        scanner_.expect("]");
      });
    } else if (attribute == "padding") {
      padding(target);
    } else if (attribute == "window") {
      window(target);
    } else {
      if (attribute == "literal" && !scanner_.sees("(")) type();  // The one value with a space in it: s32[2]{0} {1, 2}.
      scanner_.skip_run(false);
    }
  }

  // low_high or low_high_interior for each dimension, with x between.
  void padding(Instruction& target) {
    do {
      target.lists["low"].push_back(scanner_.integer());
      scanner_.expect("_");
      target.lists["high"].push_back(scanner_.integer());
      target.lists["interior"].push_back(accept_attached("_") ? scanner_.integer() : 0);
    } while (accept_attached("x"));
  }

  void window(Instruction& target) {
    scanner_.expect("{");
    while (!scanner_.accept("}")) {
      const std::string_view field = key();
      if (field == "pad") {
        padding(target);
        continue;
      }
      do {
        target.lists[field].push_back(scanner_.integer());
      } while (accept_attached("x"));
    }
  }

  // Tells the x of 0_3x0_15 from a next instruction named x or x1, which has space before it.
  bool accept_attached(std::string_view separator) {
    const char before = module_.source.text[scanner_.position() - 1];
    return before >= '0' && before <= '9' && scanner_.accept(separator);
  }

  Scanner scanner_;
  Module module_;
};

}  // namespace

Module parse_hlo(Source source) { return HloParser(source).run(); }

}  // namespace fusemm::readers
