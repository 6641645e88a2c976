#include "ir/graph.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <unordered_set>

#include "ir/layout.h"
#include "support/text.h"

namespace fusemm::ir {
namespace {

std::string legal_name(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char c) { return c > 127 || !(std::isalnum(c) || c == '.' || c == '-'); }, '_');
  const bool starts_well = !name.empty() && (std::isalpha(name[0]) || name[0] == '_');
  return starts_well && name != "ROOT" ? name : "_" + name;
}

std::string list(const Dims& dimensions) { return format("{{{}}}", join(dimensions, ",")); }

std::string element_text(const Tensor& tensor, int64_t index) {
  const DType dtype = tensor.type().dtype;
  if (dtype == DType::Pred) return tensor.at(index) != 0 ? "true" : "false";
  if (dtype == DType::S64) return format("{}", reinterpret_cast<const int64_t*>(tensor.bytes().data())[index]);
  // The few digits that tell f32 values apart would read back as the second E8M0 value, for the first.
  if (info(dtype).mantissa > 0 && dtype != DType::F64) return format("{}", static_cast<float>(tensor.at(index)));
  return format("{}", tensor.at(index));
}

void append_literal(const Tensor& tensor, std::size_t depth, int64_t& index, std::string& text) {
  const Shape& shape = tensor.type().shape;
  if (depth == shape.size()) {
    text += element_text(tensor, index++);
    return;
  }
  text += '{';
  for (int64_t i = 0; i < shape[depth] && tensor.type().elements() > 0; ++i) {
    if (i > 0) text += ", ";
    append_literal(tensor, depth + 1, index, text);
  }
  text += '}';
}

std::string slice_text(const SliceAttributes& slice) {
  std::vector<std::string> ranges;
  for (std::size_t i = 0; i < slice.start.size(); ++i) {
    ranges.push_back(
        format("[{}:{}{}]", slice.start[i], slice.limit[i], slice.step[i] == 1 ? "" : format(":{}", slice.step[i])));
  }
  return format(", slice={{{}}}", join(ranges));
}

std::string pad_text(const PadAttributes& pad) {
  std::vector<std::string> amounts;
  for (std::size_t i = 0; i < pad.low.size(); ++i) {
    amounts.push_back(
        format("{}_{}{}", pad.low[i], pad.high[i], pad.interior[i] == 0 ? "" : format("_{}", pad.interior[i])));
  }
  return amounts.empty() ? "" : ", padding=" + join(amounts, "x");
}

std::string dot_text(const DotAttributes& dot) {
  std::string text;
  if (!dot.lhs_batch.empty())
    text += format(", lhs_batch_dims={}, rhs_batch_dims={}", list(dot.lhs_batch), list(dot.rhs_batch));
  text += format(", lhs_contracting_dims={}, rhs_contracting_dims={}", list(dot.lhs_contracting),
                 list(dot.rhs_contracting));
  if (dot.grouped == Grouped::Contiguous) {
    const Dims rows = other_dimensions(std::ssize(dot.lhs_contracting) + 1, dot.lhs_contracting);
    text += format(", lhs_ragged_dims={}, rhs_group_dims={}", list(rows), list(dot.rhs_batch));
  }
  if (dot.precision == Precision::Fast) return text;
  return text + format(", operand_precision={{{0},{0}}}", dot.precision == Precision::Highest ? "highest" : "high");
}

std::string attention_text(const AttentionAttributes& attention) {
  std::string text;
  const auto add = [&]<class T>(std::string_view name, T value) {
    if (value == T{} && name != "score_scale") return;
    text += std::is_floating_point_v<T> ? format(", {}=\"{}\"", name, value) : format(", {}={}", name, value);
  };
  for_each_attribute(attention, add);
  return text;
}

std::string_view opcode_of(const Node& node) {
  const Grouped grouped = grouping_of(node);
  if (grouped == Grouped::No) return name_of(node.op);
  return grouped == Grouped::Masked ? "masked-dot" : "ragged-dot";
}

class Printer {
 public:
  explicit Printer(const Graph& graph) : graph_(graph) {}

  std::string run() {
    std::string body;
    const bool ends_in_result = graph_.results().size() == 1 && graph_.results()[0].node == graph_.size() - 1;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      body += format("  {}{}\n", ends_in_result && id == graph_.size() - 1 ? "ROOT " : "", instruction(graph_[id]));
    }
    if (!ends_in_result) body += format("  ROOT {}\n", result_tuple());
    return format("HloModule {}{}\n\n{}ENTRY main {{\n{}}}\n", legal_name(graph_.name), layouts(), join(regions_, ""),
                  body);
  }

 private:
  std::string unique_name(const std::string& wanted) {
    std::string name = legal_name(wanted);
    while (!taken_.insert(name).second) name += format(".{}", names_.size());
    return names_.emplace_back(std::move(name));
  }

  std::string instruction(const Node& node) {
    return format("{} = {} {}({}){}", unique_name(node.name), to_string(node.type), opcode_of(node), arguments(node),
                  attributes(node));
  }

  std::string arguments(const Node& node) const {
    if (node.op == Op::Parameter) return std::to_string(node.get<ParameterAttributes>().index);
    if (node.op == Op::Scatter) return names_of({node.operands[0], node.operands[2], node.operands[1]});
    if (node.op != Op::Constant) return names_of(node.operands);
    std::string text;
    int64_t index = 0;
    append_literal(node.literal(), 0, index, text);
    return text;
  }

  std::string names_of(const std::vector<NodeId>& ids) const {
    std::vector<std::string_view> names;
    for (const NodeId id : ids) names.emplace_back(names_[id]);
    return join(names);
  }

  std::string attributes(const Node& node) {
    if (is_comparison(node.op)) return format(", direction={}", direction_of(node.op));
    if (is_attention(node.op)) return attention_text(node.get<AttentionAttributes>());
    switch (node.op) {
      case Op::Iota: return format(", iota_dimension={}", node.dimensions()[0]);
      case Op::Broadcast:
      case Op::Transpose:
      case Op::Reverse:
      case Op::Concatenate: return ", dimensions=" + list(node.dimensions());
      case Op::Slice: return slice_text(node.get<SliceAttributes>());
      case Op::Pad: return pad_text(node.get<PadAttributes>());
      case Op::DynamicSlice: return ", dynamic_slice_sizes=" + list(node.type.shape);
      case Op::Gather: return gather_text(node);
      case Op::Scatter: return scatter_text(node);
      case Op::Dot: return dot_text(node.get<DotAttributes>());
      case Op::Reduce:
        return format(", dimensions={}, to_apply={}", list(node.get<ReduceAttributes>().dimensions), region(node));
      default: return "";
    }
  }

  std::string gather_text(const Node& gather) const {
    const int64_t axis = gather.dimensions()[0];
    const int64_t index_rank = std::ssize(graph_[gather.operands[1]].type.shape);
    Dims offsets = all_dimensions(std::ssize(gather.type.shape));
    offsets.erase(offsets.begin() + axis, offsets.begin() + axis + index_rank);
    Shape sizes = graph_[gather.operands[0]].type.shape;
    sizes[axis] = 1;
    return format(
        ", offset_dims={0}, collapsed_slice_dims={1}, start_index_map={1}, index_vector_dim={2}, slice_sizes={3}",
        list(offsets), list({axis}), index_rank, list(sizes));
  }

  std::string scatter_text(const Node& scatter) {
    const int64_t index_rank = std::ssize(graph_[scatter.operands[2]].type.shape);
    const int64_t rank = std::ssize(graph_[scatter.operands[1]].type.shape);
    const std::string_view dtype = fusemm::name_of(scatter.type.dtype);
    regions_.insert(format("replace_{0} {{\n  a = {0}[] parameter(0)\n  ROOT b = {0}[] parameter(1)\n}}\n\n", dtype));
    return format(
        ", update_window_dims={}, inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}}, index_vector_dim={}, "
        "to_apply=replace_{}",
        list(other_dimensions(rank, all_dimensions(index_rank))), index_rank, dtype);
  }

  std::string region(const Node& reduce) {
    const std::string_view combiner = name_of(reduce.get<ReduceAttributes>().combiner);
    const std::string_view dtype = fusemm::name_of(reduce.type.dtype);
    regions_.insert(
        format("{0}_{1} {{\n  a = {1}[] parameter(0)\n  b = {1}[] parameter(1)\n  ROOT c = {1}[] {0}(a, b)\n}}\n\n",
               combiner, dtype));
    return format("{}_{}", combiner, dtype);
  }

  std::string result_tuple() {
    std::vector<std::string> types;
    std::vector<NodeId> ids;
    for (const Result& result : graph_.results()) {
      types.push_back(to_string(graph_[result.node].type));
      ids.push_back(result.node);
    }
    const std::string name = unique_name("results");
    return format("{} = ({}) tuple({})", name, join(types), names_of(ids));
  }

  // HLO's own layouts cannot say strides or alignment, so they travel as attributes that XLA ignores.
  std::string layouts() const {
    std::vector<std::string> entries;
    const auto describe = [&](const std::string& name, NodeId id, const Layout& layout) {
      if (layout.strides != row_major_strides(graph_[id].type.shape)) {
        entries.push_back(format("{}_strides=\"{}\"", name, join(layout.strides, ",")));
      }
      if (layout.alignment != Layout{}.alignment)
        entries.push_back(format("{}_alignment=\"{}\"", name, layout.alignment));
    };
    for (const NodeId id : graph_.parameters()) {
      const auto& parameter = graph_[id].get<ParameterAttributes>();
      describe(format("arg{}", parameter.index), id, parameter.layout);
    }
    for (std::size_t i = 0; i < graph_.results().size(); ++i) {
      describe(format("out{}", i), graph_.results()[i].node, graph_.results()[i].layout);
    }
    return entries.empty() ? "" : format(", frontend_attributes={{{}}}", join(entries));
  }

  const Graph& graph_;
  std::vector<std::string> names_;
  std::unordered_set<std::string> taken_;
  std::set<std::string> regions_;
};

}  // namespace

std::string to_hlo(const Graph& graph) { return Printer(graph).run(); }

}  // namespace fusemm::ir
