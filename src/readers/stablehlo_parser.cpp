#include <algorithm>

#include "readers/literal.h"
#include "readers/module.h"
#include "readers/stablehlo_syntax.h"

namespace fusemm::readers {
namespace {

// "stablehlo.dot_general" gives "dot_general".
std::string_view without_dialect(std::string_view spelling) {
  for (const std::string_view dialect : {"stablehlo.", "chlo.", "mhlo.", "func.", "sdy."}) {
    if (spelling.starts_with(dialect)) return spelling.substr(dialect.size());
  }
  return spelling == "call" || spelling == "return" ? spelling : "";
}

std::string hlo_opcode(std::string_view operation) {
  static const std::map<std::string_view, std::string_view> kRenamed = {
      {"broadcast_in_dim", "broadcast"},
      {"dot_general", "dot"},
      {"top_k", "topk"},
      {"composite", "call"},
      {"optimization_barrier", "opt-barrier"},
      {"sharding_constraint", "copy"},
      // These mean something else in HLO.
      {"broadcast", ""},
      {"parameter", ""},
  };
  const auto renamed = kRenamed.find(operation);
  std::string opcode(renamed == kRenamed.end() ? operation : renamed->second);
  std::ranges::replace(opcode, '_', '-');
  return opcode;
}

// HLO's way to say several results, or none.
Type one_or_tuple(std::vector<Type> types) { return types.size() == 1 ? types[0] : Type{.elements = std::move(types)}; }

// What a name stands for: instructions that follow one another, which are %name#0, %name#1 and so on.
struct Results {
  int first = 0;
  int64_t count = 1;
};

// A function or a region while it is being read.
struct Body {
  Module& module;
  Computation computation;
  // Every function numbers its values from 0, so names outside the entry start with the function's.
  std::string prefix;
  int depth = 0;
  int parameters = 0;
  std::map<std::string_view, Results> scope;

  int add(Instruction instruction) { return computation.root = module.append(computation, std::move(instruction)); }

  int add_parameter(Position position, std::string_view name, std::optional<Type> type) {
    return add({position, prefix + shown_name(name), "parameter", std::move(type), {}, {{"index", {parameters++}}}});
  }
};

class StableHloParser {
 public:
  explicit StableHloParser(Source source) : scanner_(source), module_{.source = source} {}

  Module run() {
    skip_aliases();
    const bool has_module = scanner_.accept_word("module");
    if (has_module) {
      if (scanner_.accept("@")) module_.name = shown_name(scanner_.word_or_string("the module's name"));
      if (scanner_.accept_word("attributes")) scanner_.skip_group();
      scanner_.expect("{");
    }
    while (has_module ? !scanner_.accept("}") : !scanner_.at_end()) {
      definition();
      skip_aliases();
    }
    skip_location();
    skip_aliases();
    if (!scanner_.at_end()) scanner_.fail_expected("the end of the text");
    if (module_.entry.empty()) scanner_.fail_at(0, "the module has no function @main and no public one");
    module_.entry_layout = module_.computations.at(module_.entry).signature;
    return std::move(module_);
  }

 private:
  struct Definition {
    Position position;
    std::string_view name;
    int64_t count;
  };

  void skip_location() {
    if (scanner_.accept_word("loc")) scanner_.skip_group();
  }

  // #loc1 = loc("x")
  void skip_aliases() {
    while (scanner_.accept("#")) {
      scanner_.word("a name");
      scanner_.expect("=");
      scanner_.skip_run(true);
    }
  }

  void definition() {
    if (scanner_.accept_word("sdy.mesh")) {
      scanner_.skip_run(true);
      scanner_.expect("=");
      scanner_.skip_group();
      if (scanner_.sees("{")) scanner_.skip_group();
    } else if (scanner_.accept_word("func.func")) {
      function();
    } else {
      scanner_.fail_expected("'func.func'");
    }
    skip_location();
  }

  void function() {
    const bool is_private = scanner_.accept_word("private");
    scanner_.accept_word("public");
    Body body{module_, {scanner_.position()}};
    scanner_.expect("@");
    const std::string name(scanner_.word_or_string("the function's name"));
    if (name == "main" || (!is_private && module_.entry.empty())) module_.entry = name;
    if (name != module_.entry) body.prefix = shown_name(name) + ".";

    Signature signature{scanner_.position()};
    scanner_.list("(", ")", [&] { signature.parameters.push_back(parameter(body)); });
    std::vector<Type> results;
    if (scanner_.accept("->")) {
      if (scanner_.sees("(")) {
        scanner_.list("(", ")", [&] { results.push_back(type_with_layout()); });
      } else {
        results.push_back(read_mlir_type(scanner_));
      }
    }
    signature.result = one_or_tuple(std::move(results));
    body.computation.signature = std::move(signature);
    if (scanner_.accept_word("attributes")) scanner_.skip_group();
    scanner_.expect("{");
    module_.add(name, operations(std::move(body)));
  }

  Type type_with_layout() {
    const Position start = scanner_.position();
    Type type = read_mlir_type(scanner_);
    Instruction attributes;
    if (scanner_.sees("{")) read_mlir_dictionary(scanner_, attributes);
    const std::string layout = attributes.word_or_empty("layout");
    if (!type.tensor || !layout.starts_with('{')) return type;
    try {
      const std::string order = layout.substr(0, layout.find_first_of(":}")) + "}";
      return tensor_type(module_.source, start, *type.tensor, Scanner({order, ""}).integers("{", "}"));
    } catch (const Error&) {
      scanner_.fail_at(start, format("{} is not a layout of {}", quote(layout), describe(type)));
    }
  }

  Type parameter(Body& body) {
    const Position start = scanner_.position();
    scanner_.expect("%");
    const std::string_view name = scanner_.word("a name");
    scanner_.expect(":");
    Type type = type_with_layout();
    skip_location();
    bind(body, start, name, {body.add_parameter(start, name, type)});
    return type;
  }

  void bind(Body& body, Position position, std::string_view name, Results results) const {
    if (!body.scope.emplace(name, results).second)
      scanner_.fail_at(position, format("{} is defined twice", quote(format("%{}", name))));
  }

  // From after the opening brace to after the closing one.
  Computation operations(Body body) {
    scanner_.enter(body.depth);
    while (scanner_.sees("%") || without_dialect(Scanner(scanner_).word_or_string("an operation")) != "return") {
      operation(body);
    }
    Instruction returned{scanner_.position(), "return", "tuple"};
    scanner_.word_or_string("'return'");
    if (scanner_.sees("%") || scanner_.sees("(")) {
      arguments(body, returned);
      result_types(returned);
    }
    if (returned.operands.size() == 1) returned.opcode = "copy";
    body.add(std::move(returned));
    skip_location();
    scanner_.expect("}");
    return std::move(body.computation);
  }

  void operation(Body& body) {
    Instruction parsed{scanner_.position()};
    const std::vector<Definition> defined = definitions();
    const Position opcode_position = scanner_.position();
    const std::string_view spelling = scanner_.word_or_string("an operation");
    const std::string_view operation = without_dialect(spelling);
    if (scanner_.at_end()) scanner_.fail_expected("the rest of the operation");
    parsed.opcode = hlo_opcode(operation);
    check_opcode(module_.source, opcode_position, parsed.opcode, spelling);
    const std::string_view name = defined.empty() ? operation : defined[0].name;
    const bool is_numbered = name.find_first_not_of("0123456789") == std::string_view::npos;
    parsed.name = body.prefix + shown_name(is_numbered ? format("{}.{}", operation, name) : name);

    std::optional<Scanner> literal = arguments(body, parsed);
    std::vector<Type> types = result_types(parsed);
    const std::size_t results = types.size();
    parsed.type = one_or_tuple(std::move(types));
    if (literal && parsed.type->tensor) {
      parsed.literals = {std::make_shared<Tensor>(read_dense_literal(*literal, *parsed.type->tensor))};
    }
    if (scanner_.accept_word("reducer")) reducer(body, parsed);
    skip_location();
    match_hlo(operation, parsed);
    define(body, defined, results, body.add(std::move(parsed)));
  }

  // %a =, %a:2 =, or %a, %b =.
  std::vector<Definition> definitions() {
    std::vector<Definition> defined;
    if (!scanner_.sees("%")) return defined;
    do {
      const Position start = scanner_.position();
      scanner_.expect("%");
      const std::string_view name = scanner_.word("a name");
      defined.push_back({start, name, scanner_.accept(":") ? scanner_.integer() : 1});
    } while (scanner_.accept(","));
    scanner_.expect("=");
    return defined;
  }

  void define(Body& body, const std::vector<Definition>& defined, std::size_t results, int instruction) const {
    int64_t index = 0;
    for (const auto& [position, name, count] : defined) {
      if (count < 1 || count > static_cast<int64_t>(results) - index)
        scanner_.fail_at(position, format("the operation has {} results", results));
      bind(body, position, name, {results == 1 ? instruction : body.computation.root + 1, count});
      for (int64_t i = 0; i < count; ++i, ++index) {
        if (results > 1)
          body.add({position, shown_name(name), "get-tuple-element", {}, {{instruction}}, {{"index", {index}}}});
      }
    }
  }

  Operand operand(const Body& body) {
    const Position start = scanner_.position();
    scanner_.expect("%");
    const std::string_view name = scanner_.word("a name");
    const int64_t result = scanner_.accept("#") ? scanner_.integer() : 0;
    const auto found = body.scope.find(name);
    if (scanner_.at_end()) scanner_.fail_expected("':'");
    if (found == body.scope.end() || result < 0 || result >= found->second.count) {
      const std::string spelling = result == 0 ? format("%{}", name) : format("%{}#{}", name, result);
      scanner_.fail_at(start, format("{} is not defined before this use", quote(spelling)));
    }
    return {found->second.first + static_cast<int>(result)};
  }

  // All up to the colon before the types. Every operation has a syntax of its own, but from few parts, so one loop
  // takes them all, and the generic form too. Returns the place of a constant's literal.
  std::optional<Scanner> arguments(const Body& body, Instruction& parsed) {
    std::optional<Scanner> literal;
    // The text pairs each tensor of a reduction with its initial value; HLO lists all the tensors first.
    std::vector<Operand> initial_values;
    while (!scanner_.accept(":")) {
      if (scanner_.accept(",") || scanner_.accept(")")) continue;
      if (scanner_.accept("(")) {
        if (scanner_.accept("{")) region(body, parsed);
      } else if (scanner_.sees("%")) {
        parsed.operands.push_back(operand(body));
      } else if (accept_init()) {
        initial_values.push_back(operand(body));
      } else if (scanner_.accept("@")) {
        parsed.words[parsed.opcode == "call" ? "callee" : "custom_call_target"] = scanner_.word_or_string("a name");
      } else if (scanner_.sees("[") && parsed.opcode == "slice") {
        scanner_.list("[", "]", [&] { read_slice_range(scanner_, parsed); });
      } else if (scanner_.sees("[")) {
        parsed.lists["index"] = scanner_.integers("[", "]");
      } else if (scanner_.sees("{")) {
        read_mlir_dictionary(scanner_, parsed);
      } else if (scanner_.sees("<{")) {
        scanner_.expect("<");
        read_mlir_dictionary(scanner_, parsed);
        scanner_.expect(">");
      } else if (scanner_.sees("<") || scanner_.sees("\"")) {
        scanner_.skip_run(true);  // A sharding, or the name of a composite.
      } else if (scanner_.sees("dense")) {
        literal = defer_dense_literal(scanner_);
      } else {
        keyword(body, parsed);
      }
    }
    parsed.operands.insert(parsed.operands.end(), initial_values.begin(), initial_values.end());
    return literal;
  }

  bool accept_init() {
    if (!scanner_.accept_word("init")) return false;
    scanner_.expect(":");
    return true;
  }

  void keyword(const Body& body, Instruction& parsed) {
    Scanner at_word = scanner_;
    constexpr std::string_view kWanted = "an operand, an attribute or ':'";
    const std::string_view word = scanner_.word(kWanted);
    if (scanner_.accept("=")) {
      read_mlir_attribute(scanner_, word, parsed);
    } else if (word == "applies") {
      short_reducer(body, parsed);
    } else if (parsed.opcode == "compare") {
      parsed.words[parsed.words.contains("direction") ? "type" : "direction"] = word;
    } else if (word != "across") {
      (scanner_.at_end() ? scanner_ : at_word).fail_expected(kWanted);
    }
  }

  // Either (operands) -> results, or a list that ends in the result's type.
  std::vector<Type> result_types(Instruction& parsed) {
    std::vector<Type> types;
    const auto read_type = [&] { types.push_back(read_mlir_type(scanner_)); };
    const Position start = scanner_.position();
    const auto types_are_the_operands = [&] {
      if (types.size() != parsed.operands.size()) {
        scanner_.fail_at(start, format("there are {} types for {} operands", types.size(), parsed.operands.size()));
      }
      for (std::size_t i = 0; i < types.size(); ++i) parsed.operands[i].type = types[i];
    };
    if (scanner_.sees("(")) {
      scanner_.list("(", ")", read_type);
      if (!scanner_.sees("->")) scanner_.fail_expected("'->'");
    } else {
      do {
        read_type();
      } while (scanner_.accept(","));
    }
    if (!scanner_.accept("->")) {
      if (parsed.opcode != "opt-barrier" && parsed.name != "return") return {types.back()};
      types_are_the_operands();
      return types;
    }
    types_are_the_operands();
    types.clear();
    if (scanner_.sees("(")) {
      scanner_.list("(", ")", read_type);
    } else {
      read_type();
    }
    return types;
  }

  Body inner_body(const Body& outer) { return {module_, {scanner_.position()}, outer.prefix, outer.depth + 1}; }

  // ({ ^bb0(%a: type, %b: type): ... })
  void region(const Body& outer, Instruction& parsed) {
    Body body = inner_body(outer);
    if (scanner_.accept("^")) {
      scanner_.word("a label");
      scanner_.list("(", ")", [&] { parameter(body); });
      scanner_.expect(":");
    }
    parsed.words["callee"] = module_.add_region(operations(std::move(body)));
  }

  // reducer(%a: type, %b: type) (%c: type, %d: type) { ... }, with a pair for each tensor that is reduced.
  void reducer(const Body& outer, Instruction& parsed) {
    Body body = inner_body(outer);
    while (scanner_.sees("(")) scanner_.list("(", ")", [&] { parameter(body); });
    for (int i = 0; i < body.parameters; ++i) {
      body.computation.instructions[i].lists["index"] = {i / 2 + i % 2 * (body.parameters / 2)};
    }
    scanner_.expect("{");
    parsed.words["callee"] = module_.add_region(operations(std::move(body)));
  }

  // applies stablehlo.add
  void short_reducer(const Body& outer, Instruction& parsed) {
    Body body = inner_body(outer);
    const Position start = scanner_.position();
    const std::string_view spelling = scanner_.word("an operation");
    const std::string opcode = hlo_opcode(without_dialect(spelling));
    if (scanner_.at_end()) scanner_.fail_expected("'across'");
    check_opcode(module_.source, start, opcode, spelling);
    body.add(
        {start, parsed.name, opcode, {}, {{body.add_parameter(start, "a", {})}, {body.add_parameter(start, "b", {})}}});
    parsed.words["callee"] = module_.add_region(std::move(body.computation));
  }

  // Where an operation differs from HLO's in more than names.
  static void match_hlo(std::string_view operation, Instruction& parsed) {
    if (operation == "iota" && parsed.lists.contains("dimensions")) {
      parsed.lists["iota_dimension"] = parsed.lists["dimensions"];
    } else if (operation == "dynamic_slice" && parsed.lists.contains("slice_sizes")) {
      parsed.lists["dynamic_slice_sizes"] = parsed.lists["slice_sizes"];
    } else if (operation == "dot" && !parsed.operands.empty() && parsed.operands[0].type &&
               parsed.operands[0].type->tensor) {
      parsed.lists["lhs_contracting_dims"] = {std::ssize(parsed.operands[0].type->tensor->shape) - 1};
      parsed.lists["rhs_contracting_dims"] = {0};
    } else if (operation == "optimization_barrier" && parsed.operands.size() != 1) {
      parsed.opcode = "tuple";
    } else if (operation == "reduce_window") {
      const ir::Dims padding = parsed.list_or("padding", {});
      for (std::size_t i = 0; i < padding.size(); ++i) parsed.lists[i % 2 == 0 ? "low" : "high"].push_back(padding[i]);
    }
  }

  Scanner scanner_;
  Module module_;
};

}  // namespace

Module parse_stablehlo(Source source) { return StableHloParser(source).run(); }

}  // namespace fusemm::readers
