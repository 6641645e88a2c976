#include "ir/public.h"

#include <span>

#include "ir/graph.h"
#include "ir/layout.h"
#include "support/text.h"

namespace fusemm {

// One for each Graph, shared with its values. Copies of a Graph share `graph` until one of them changes.
struct detail::GraphState {
  std::shared_ptr<ir::Graph> graph = std::make_shared<ir::Graph>();

  ir::Graph& edit() {
    if (graph.use_count() > 1) graph = std::make_shared<ir::Graph>(*graph);
    return *graph;
  }
};

struct detail::GraphAccess {
  template <class GraphOrValue>
  static const std::shared_ptr<GraphState>& state(const GraphOrValue& owner) {
    if (!owner.state_) fail("a graph or a value was used after it had been moved from");
    return owner.state_;
  }

  static ir::NodeId node(const Value& value) { return value.node_; }

  static Value add(const std::shared_ptr<GraphState>& state, ir::Node node) {
    Value value;
    value.state_ = state;
    value.node_ = ir::add_inferred(state->edit(), std::move(node));
    value.type_ = (*state->graph)[value.node_].type;
    return value;
  }
};

namespace {

using detail::GraphAccess;

ir::Node constant_node(Tensor tensor) {
  return {.op = ir::Op::Constant, .attributes = ir::ConstantAttributes{std::make_shared<Tensor>(std::move(tensor))}};
}

Tensor scalar_tensor(DType dtype, double number) {
  Tensor tensor({dtype, {}}, std::span(&number, 1));
  // A float may round, but one without a sign has nothing near 0 or below it.
  const bool is_lost = ir::is_float(dtype) ? !ir::info(dtype).has_sign && number <= 0 : tensor.at(0) != number;
  if (is_lost) fail("{} is not a value of type {}", number, name_of(dtype));
  return tensor;
}

}  // namespace

Value Value::named(std::string name) const {
  GraphAccess::state(*this)->edit().rename(node_, std::move(name));
  return *this;
}

Graph::Graph() : state_(std::make_shared<detail::GraphState>()) {}

Graph::Graph(const Graph& other) : state_(std::make_shared<detail::GraphState>(*GraphAccess::state(other))) {}

Graph& Graph::operator=(const Graph& other) {
  if (this != &other) *this = Graph(other);
  return *this;
}

Value Graph::parameter(TensorType type, Layout layout) {
  const ir::ParameterAttributes parameter{static_cast<int>(ir_of(*this).parameters().size()), std::move(layout)};
  return ir::emit(*this, {.op = ir::Op::Parameter, .type = std::move(type), .attributes = parameter});
}

void Graph::output(const Value& value, Layout layout) {
  if (GraphAccess::state(value) != state_) fail("output: {} belongs to another graph", to_string(value.type()));
  state_->edit().add_result(ir::node_of(value), std::move(layout));
}

Value Graph::constant(Tensor tensor) {
  ir::check_codes(tensor, "constant: the tensor");
  return ir::emit(*this, constant_node(std::move(tensor)));
}

Value Graph::scalar(DType dtype, double number) { return constant(scalar_tensor(dtype, number)); }

Value Graph::iota(TensorType type, std::int64_t axis) {
  const ir::DimensionAttributes along{{axis < 0 ? axis + std::ssize(type.shape) : axis}};
  return ir::emit(*this, {.op = ir::Op::Iota, .type = std::move(type), .attributes = along});
}

std::vector<TensorType> Graph::parameter_types() const {
  const ir::Graph& graph = ir_of(*this);
  std::vector<TensorType> types;
  for (const ir::NodeId id : graph.parameters()) types.push_back(graph[id].type);
  return types;
}

std::vector<TensorType> Graph::result_types() const {
  const ir::Graph& graph = ir_of(*this);
  std::vector<TensorType> types;
  for (const ir::Result& result : graph.results()) types.push_back(graph[result.node].type);
  return types;
}

std::vector<Layout> Graph::parameter_layouts() const {
  const ir::Graph& graph = ir_of(*this);
  std::vector<Layout> layouts;
  for (const ir::NodeId id : graph.parameters()) layouts.push_back(graph[id].get<ir::ParameterAttributes>().layout);
  return layouts;
}

std::vector<Layout> Graph::result_layouts() const {
  std::vector<Layout> layouts;
  for (const ir::Result& result : ir_of(*this).results()) layouts.push_back(result.layout);
  return layouts;
}

std::string to_string(const Graph& graph) { return ir::to_hlo(ir_of(graph)); }

const ir::Graph& ir_of(const Graph& graph) { return *GraphAccess::state(graph)->graph; }

Graph graph_from(ir::Graph graph) {
  graph.verify_parameters();
  Graph wrapped;
  ir::edit(wrapped) = std::move(graph);
  return wrapped;
}

namespace ir {

NodeId node_of(const Value& value) { return GraphAccess::node(value); }

const Graph& graph_of(const Value& value) { return *GraphAccess::state(value)->graph; }

Graph& edit(fusemm::Graph& graph) { return GraphAccess::state(graph)->edit(); }

Value emit(fusemm::Graph& graph, Node node) { return GraphAccess::add(GraphAccess::state(graph), std::move(node)); }

Value emit_beside(const Value& sibling, Node node) {
  return GraphAccess::add(GraphAccess::state(sibling), std::move(node));
}

Value emit(Op op, const std::vector<Value>& operands, Attributes attributes, TensorType type) {
  if (operands.empty()) fail("{} has no operands", name_of(op));
  const auto& state = GraphAccess::state(operands[0]);
  Node node{.op = op, .type = std::move(type), .attributes = std::move(attributes)};
  for (const Value& operand : operands) {
    if (GraphAccess::state(operand) != state) fail("{}: the operands belong to different graphs", name_of(op));
    node.operands.push_back(node_of(operand));
  }
  return GraphAccess::add(state, std::move(node));
}

Value value_like(const Value& model, const ValueOrNumber& given) {
  if (const auto* value = std::get_if<Value>(&given.content)) return *value;
  return constant_beside(model, scalar_tensor(model.dtype(), std::get<double>(given.content)));
}

Value constant_beside(const Value& sibling, Tensor tensor) {
  return emit_beside(sibling, constant_node(std::move(tensor)));
}

}  // namespace ir
}  // namespace fusemm
