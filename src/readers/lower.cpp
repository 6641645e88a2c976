// Lowers what is more than one operation on tensors: calls, tuples, regions and the entry's parameters and results.

#include <algorithm>
#include <array>

#include "ir/layout.h"
#include "ir/public.h"
#include "ops/top_k.h"
#include "readers/arg_reduction.h"
#include "readers/bundle.h"
#include "readers/expansions.h"
#include "readers/module.h"
#include "readers/operations.h"

namespace fusemm::readers {
namespace {

constexpr auto kStructuralOpcodes =
    std::to_array<std::string_view>({"call", "fusion", "tuple", "get-tuple-element", "copy", "opt-barrier",
                                     "custom-call", "bitcast", "reduce-window", "topk"});

// Runs `work`, and gives an error that does not yet say where this position.
template <class Work>
auto located(const Module& module, Position position, std::string_view name, const Work& work) {
  try {
    return work();
  } catch (const SourceError&) {
    throw;
  } catch (const Error& error) {
    module.source.fail_at(position, name.empty() ? error.what() : format("in {}: {}", quote(name), error.what()));
  }
}

const Computation& callee_of(const Module& module, const Instruction& caller) {
  const auto found = module.computations.find(caller.word("callee"));
  if (found == module.computations.end()) fail("there is no computation {}", quote(caller.word("callee")));
  return found->second;
}

// Refuses recursion and runaway expansion before anything is inlined.
class CallCheck {
 public:
  explicit CallCheck(const Module& module) : module_(module) {}

  struct Extent {
    int64_t size = 0;
    int depth = 0;
  };

  Extent measure(const Computation& computation, int depth) {
    if (const auto [known, is_new] = extents_.try_emplace(&computation); !is_new) {
      if (!known->second) fail("this call is recursive");
      return *known->second;
    }
    Extent extent{.size = computation.signature ? size_of(*computation.signature) : 0};
    for (const Instruction& instruction : computation.instructions) {
      located(module_, instruction.position, instruction.name, [&] { add(instruction, depth, extent); });
    }
    extents_[&computation] = extent;
    return extent;
  }

 private:
  static int64_t tuple_size(const Type& type) {
    int64_t size = 0;
    for (const Type& element : type.elements) size += 1 + tuple_size(element);
    return size;
  }

  static int64_t size_of(const Signature& signature) {
    int64_t size = tuple_size(signature.result);
    for (const Type& parameter : signature.parameters) size += tuple_size(parameter);
    return size;
  }

  // All that is looked at again in each inlined copy. Attributes of any real length add nothing.
  static int64_t size_of(const Instruction& instruction) {
    constexpr int64_t kListEntriesPerUnit = 64, kBytesPerUnit = 1024;
    int64_t size = 1 + (instruction.type ? tuple_size(*instruction.type) : 0);
    for (const Operand& operand : instruction.operands) size += 1 + (operand.type ? tuple_size(*operand.type) : 0);
    for (const auto& [key, list] : instruction.lists) size += std::ssize(list) / kListEntriesPerUnit;
    for (const auto& [key, word] : instruction.words) size += std::ssize(word) / kBytesPerUnit;
    return size;
  }

  void add(const Instruction& instruction, int depth, Extent& extent) {
    extent.size += size_of(instruction);
    if (instruction.words.contains("callee")) {
      const Extent inner = depth < kMaxNesting ? measure(callee_of(module_, instruction), depth + 1) : Extent{};
      extent.size += inner.size;
      extent.depth = std::max(extent.depth, inner.depth + 1);
      if (depth + extent.depth > kMaxNesting) fail("calls are nested more than {} deep", kMaxNesting);
    }
    if (extent.size > kMaxInlinedSize) {
      fail("with its calls inlined, the program has more than {} instructions and operands", kMaxInlinedSize);
    }
  }

  const Module& module_;
  std::map<const Computation*, std::optional<Extent>> extents_;  // Nothing while it is being measured.
};

// The parameter instructions of a computation, by index.
std::vector<const Instruction*> parameters_of(const Module& module, const Computation& computation) {
  std::map<int64_t, const Instruction*> by_index;
  for (const Instruction& instruction : computation.instructions) {
    if (instruction.opcode != "parameter") continue;
    located(module, instruction.position, instruction.name, [&] {
      const int64_t index = instruction.integer("index");
      if (!by_index.emplace(index, &instruction).second) fail("parameter {} is declared twice", index);
    });
  }
  std::vector<const Instruction*> parameters;
  for (const auto& [index, parameter] : by_index) {
    if (index != std::ssize(parameters)) {
      module.source.fail_at(parameter->position,
                            format("there is a parameter {} but no parameter {}", index, parameters.size()));
    }
    parameters.push_back(parameter);
  }
  return parameters;
}

// The operation by which `result` combines the two nodes. Compilers wrap those of narrow floats in conversions.
ir::Op combiner_of(const ir::Graph& region, ir::NodeId result, ir::NodeId first, ir::NodeId second) {
  const DType dtype = region[first].type.dtype;
  const auto unwrapped = [&](ir::NodeId id) {
    while (region[id].op == ir::Op::Convert && ir::is_float(dtype) &&
           (region[id].type.dtype == dtype || ir::holds(region[id].type.dtype, ir::promote(dtype, DType::F32)))) {
      id = region[id].operands[0];
    }
    return id;
  };
  const ir::Node& node = region[unwrapped(result)];
  if (region[result].type == region[first].type && ir::is_combiner(node.op) &&
      std::minmax({unwrapped(node.operands[0]), unwrapped(node.operands[1])}) == std::minmax({first, second})) {
    return node.op;
  }
  fail(
      "a reduction must combine its two arguments by add, multiply, maximum, minimum, and, or or xor, or be an argmax "
      "or argmin");
}

Bundle lower_custom_call(const Instruction& call, const std::vector<Bundle>& operands) {
  const std::string target = call.word_or_empty("custom_call_target");
  if ((target == "Sharding" || target == "LayoutConstraint") && operands.size() == 1) return operands[0];
  fail(
      "the custom call {} has no meaning outside the compiler that made it; give the unoptimized text instead (in "
      "JAX, lower(...).as_text(); in an XLA dump, the file named before_optimizations)",
      quote(target));
}

// XLA ranks floats in their total order, in which the sign of a zero or a NaN counts.
Bundle lower_top_k(const Instruction& instruction, const std::vector<Value>& operands) {
  expect_operands(instruction, 1);
  const Value& x = operands[0];
  const Value keys = ir::is_float(x.dtype()) && x.dtype() != DType::F64 ? total_order_key(x) : x;
  const bool takes_least = instruction.word_or_empty("largest") == "false";
  const Value indices = top_k(takes_least ? ~keys : keys, instruction.integer("k")).indices;
  return Bundle({Bundle(ops::take_along_rows(x, indices)), Bundle(indices)});
}

class Inliner {
 public:
  Inliner(const Module& module, Graph& graph) : module_(module), graph_(graph) {}

  Bundle call(const Computation& computation, const std::vector<Bundle>& arguments) {
    const std::size_t expected = parameters_of(module_, computation).size();
    if (arguments.size() != expected) fail("the computation takes {} arguments, not {}", expected, arguments.size());
    std::vector<Bundle> values;
    values.reserve(computation.instructions.size());
    for (const Instruction& instruction : computation.instructions) {
      values.push_back(located(module_, instruction.position, instruction.name, [&] {
        const Bundle result = instruction.opcode == "parameter" ? arguments[instruction.integer("index")]
                                                                : lower(instruction, operands_of(instruction, values));
        return instruction.type ? result.laid_out_as(*instruction.type, "the value") : result;
      }));
    }
    if (computation.signature) check(*computation.signature, arguments, values[computation.root]);
    return values[computation.root];
  }

 private:
  static std::vector<Bundle> operands_of(const Instruction& instruction, const std::vector<Bundle>& values) {
    std::vector<Bundle> operands;
    for (const Operand& operand : instruction.operands) {
      if (operand.type) values[operand.instruction].expect(*operand.type, format("operand {}", operands.size()));
      operands.push_back(values[operand.instruction]);
    }
    return operands;
  }

  void check(const Signature& signature, const std::vector<Bundle>& arguments, const Bundle& result) const {
    located(module_, signature.position, "", [&] {
      Bundle(arguments).expect({.elements = signature.parameters}, "the list of parameters");
      result.expect(signature.result, "the result");
    });
  }

  Bundle lower(const Instruction& instruction, const std::vector<Bundle>& operands) {
    const std::string& opcode = instruction.opcode;
    if (opcode == "call" || opcode == "fusion") return call(callee_of(module_, instruction), operands);
    if (opcode == "tuple") return Bundle(operands);
    if (opcode == "custom-call") return lower_custom_call(instruction, operands);
    if (opcode == "get-tuple-element") return element(instruction, operands);
    if (opcode == "copy" || opcode == "opt-barrier") {
      expect_operands(instruction, 1);
      return operands[0];
    }
    const ir::NodeId first_new = ir_of(graph_).size();
    Bundle result = compute(instruction, operands);
    name_nodes_from(first_new, instruction.name);
    return result;
  }

  static Bundle element(const Instruction& instruction, const std::vector<Bundle>& operands) {
    expect_operands(instruction, 1);
    const std::vector<Bundle>& elements = operands[0].elements();
    const int64_t index = instruction.integer("index");
    if (index < 0 || index >= std::ssize(elements)) fail("a tuple of {} has no element {}", elements.size(), index);
    return elements[index];
  }

  Bundle compute(const Instruction& instruction, const std::vector<Bundle>& operands) {
    if (instruction.opcode == "constant") return constant(instruction);
    std::vector<Value> values;
    values.reserve(operands.size());
    for (const Bundle& operand : operands) values.push_back(operand.value());
    if (instruction.opcode == "reduce" || instruction.opcode == "reduce-window") return reduction(instruction, values);
    if (instruction.opcode == "topk") return lower_top_k(instruction, values);
    if (instruction.opcode == "scatter") require_replacing(instruction, values);
    if (instruction.opcode != "bitcast") return Bundle(lower_operation(graph_, instruction, values));
    expect_operands(instruction, 1);
    return Bundle(lower_bitcast(instruction, values[0], operands[0].major_to_minor()));
  }

  Bundle constant(const Instruction& instruction) {
    auto literal = instruction.literals.begin();
    return Bundle::of(instruction.type.value_or(Type{}), [&](const Type& type) {
      if (literal == instruction.literals.end()) fail("the constant has no value");
      const ir::ConstantAttributes shared{*literal++};
      return broadcast_to(ir::emit(graph_, {.op = ir::Op::Constant, .attributes = shared}), type.tensor->shape);
    });
  }

  void require_replacing(const Instruction& scatter, const std::vector<Value>& operands) const {
    expect_operands(scatter, 3);
    Graph region;
    const Value old = region.parameter({operands[0].dtype(), {}}), update = region.parameter(old.type());
    const Bundle result = Inliner(module_, region).call(callee_of(module_, scatter), {Bundle(old), Bundle(update)});
    if (ir::node_of(result.value()) != ir::node_of(update))
      fail("scatter is supported only to replace elements, as in x.at[slots].set(rows), not to combine them");
  }

  // The region is lowered into a graph of its own, to see what it does however it is spelled.
  Bundle reduction(const Instruction& instruction, const std::vector<Value>& operands) const {
    const int count = static_cast<int>(operands.size() / 2);
    if (count == 0 || operands.size() % 2 != 0) fail("a reduction takes tensors and an initial value for each");
    Graph region;
    std::vector<Bundle> arguments;
    for (int i = 0; i < 2 * count; ++i) arguments.emplace_back(region.parameter({operands[i % count].dtype(), {}}));
    const std::vector<Bundle> combined =
        Inliner(module_, region).call(callee_of(module_, instruction), arguments).leaves();
    if (combined.size() != count) fail("the reduction's computation gives {} values, not {}", combined.size(), count);
    std::vector<ir::NodeId> roots;
    for (const Bundle& each : combined) roots.push_back(ir::node_of(each.value()));
    if (const auto pair = lower_arg_reduction(operands, instruction.list_or("dimensions", {}), ir_of(region), roots))
      return Bundle(std::vector<Bundle>(pair->begin(), pair->end()));
    std::vector<Bundle> results;
    for (int i = 0; i < count; ++i) {
      const ir::Op combiner = combiner_of(ir_of(region), roots[i], i, count + i);
      results.emplace_back(lower_reduction(instruction, operands[i], operands[count + i], combiner));
    }
    return count == 1 ? results[0] : Bundle(std::move(results));
  }

  // The last of the nodes that one instruction became has its name.
  void name_nodes_from(ir::NodeId first, const std::string& name) {
    ir::Graph& graph = ir::edit(graph_);
    for (ir::NodeId id = first; id < graph.size(); ++id) {
      graph.rename(id, id + 1 == graph.size() ? name : format("{}.part{}", name, id - first));
    }
  }

  const Module& module_;
  Graph& graph_;
};

class EntryLowering {
 public:
  explicit EntryLowering(const Module& module)
      : module_(module), entry_(module.computations.at(module.entry)), unused_layouts_(module.explicit_layouts) {}

  Graph run() {
    CallCheck(module_).measure(entry_, 0);
    const Position position = module_.entry_layout ? module_.entry_layout->position : entry_.position;
    located(module_, position, "", [&] {
      add_results(Inliner(module_, graph_).call(entry_, add_parameters()));
      if (!unused_layouts_.empty())
        fail("a layout is given for {}, which the program lacks", quote(unused_layouts_.begin()->first));
    });
    ir::edit(graph_).name = module_.name;
    return std::move(graph_);
  }

 private:
  std::vector<Bundle> add_parameters() {
    const std::vector<const Instruction*> parameters = parameters_of(module_, entry_);
    const std::optional<Signature>& layout = module_.entry_layout;
    if (layout && layout->parameters.size() != parameters.size()) {
      fail("this lists {} parameters, but the entry has {}", layout->parameters.size(), parameters.size());
    }
    std::vector<Bundle> arguments;
    for (const Instruction* parameter : parameters) {
      const Type& declared = layout ? layout->parameters[arguments.size()] : *parameter->type;
      int leaf = 0;
      arguments.push_back(Bundle::of(declared, [&](const Type& type) {
        const std::string buffer = format("arg{}", ir_of(graph_).parameters().size());
        const Value value = graph_.parameter(*type.tensor, layout_of(buffer, type.tensor->shape, type.major_to_minor));
        return value.named(declared.tensor ? parameter->name : format("{}.{}", parameter->name, leaf++));
      }));
    }
    return arguments;
  }

  void add_results(Bundle root) {
    if (module_.entry_layout) root = root.laid_out_as(module_.entry_layout->result, "the result");
    for (const Bundle& leaf : root.leaves()) {
      const std::string buffer = format("out{}", ir_of(graph_).results().size());
      graph_.output(leaf.value(), layout_of(buffer, leaf.value().shape(), leaf.major_to_minor()));
    }
  }

  Layout layout_of(const std::string& buffer, const Shape& shape, const ir::Dims& major_to_minor) {
    const auto given = unused_layouts_.extract(buffer);
    Layout layout = given ? given.mapped() : Layout{};
    if (layout.strides.empty() && !major_to_minor.empty()) layout.strides = ir::dense_strides(shape, major_to_minor);
    return layout;
  }

  const Module& module_;
  const Computation& entry_;
  std::map<std::string, Layout> unused_layouts_;
  Graph graph_;
};

}  // namespace

void check_opcode(const Source& source, Position position, std::string_view opcode, std::string_view spelling) {
  if (is_tensor_operation(opcode) || std::ranges::count(kStructuralOpcodes, opcode) > 0) return;
  source.fail_at(position, format("unknown or unsupported operation {}", quote(spelling)));
}

Graph lower(const Module& module) { return EntryLowering(module).run(); }

}  // namespace fusemm::readers
