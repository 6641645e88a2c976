// Finds attention's operands in memory, behind their views and exact conversions, and lowers its epilogue.

#include "ir/attention.h"

#include "passes/steps/dequantization.h"
#include "passes/steps/lowering.h"
#include "passes/steps/steps.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using plan::Access;

// What the kernel asks of an operand.
struct Need {
  std::string_view role;
  std::array<Dims, 3> dimensions;
  std::function<bool(DType)> takes;
  int64_t heads = 1;
  int64_t cached_size = 0;  // A head's elements, if it is the cache.
};

class AttentionStep {
 public:
  AttentionStep(Planner& planner, const Task& task)
      : planner_(planner),
        graph_(planner.graph),
        task_(task),
        node_(graph_[planner.schedule.groups[task.group].anchor]),
        attributes_(node_.get<ir::AttentionAttributes>()),
        operands_(ir::AttentionOperands<NodeId>::of(attributes_, node_.operands)) {}

  void add() {
    plan::Attention attention{ir::attention_sizes(graph_, node_), attributes_.params};
    read_heads(attention);
    read_indices(attention);
    const Need factor{"scales", {{{0}, {1}, {}}}, ir::is_half_or_single};
    for (const NodeId id : operands_.score_factors) attention.score_factors.push_back(read(id, factor));
    attention.epilogue = epilogue(attention);
    planner_.add_step({.work = std::move(attention)}, false, computed_);
  }

 private:
  void read_heads(plan::Attention& attention) {
    const std::array<Dims, 3> dimensions{{{0}, {1, 2}, {3}}};
    DType dtype = DType::E4M3;
    const auto is_chosen = [&](DType own) { return own == dtype; };
    const Need keys{"cache", dimensions, is_chosen, attention.kv_heads, attention.qk_size};
    const Need values{"cache", dimensions, is_chosen, attention.kv_heads, attention.v_size};
    if (!path_to(operands_.keys, keys) || !path_to(operands_.values, values)) dtype = graph_[operands_.keys].type.dtype;
    attention.keys = read(operands_.keys, keys);
    attention.values = read(operands_.values, values);
    attention.query = read(operands_.query, {"query", dimensions, [&](DType own) { return ir::can_attend(own, dtype); },
                                             attention.heads()});
  }

  void read_indices(plan::Attention& attention) {
    const auto is_s32 = [](DType dtype) { return dtype == DType::S32; };
    const auto indices = [&](const std::optional<NodeId>& id, std::string_view role, const Dims& columns) {
      return id ? std::optional(read(*id, {role, {{{0}, {}, columns}}, is_s32})) : std::nullopt;
    };
    attention.lengths = indices(operands_.lengths, "lengths", {});
    attention.starts = indices(operands_.starts, "starts", {});
    attention.page_table = indices(operands_.page_table, "pages", {1});
    attention.query_starts = indices(operands_.query_starts, "query starts", {});
  }

  plan::Expression epilogue(const plan::Attention& attention) {
    using Kind = plan::Value::Kind;
    const FusionGroup& group = planner_.schedule.groups[task_.group];
    Lowering lowering(planner_, false, task_.group);
    lowering.frame = frame_of(group.extent);
    Builder& builder = lowering.builder;
    const ValueId log_sum_exp = builder.add(
        {.kind = Kind::Accumulator, .axes = bit(Batch) | bit(Row), .accumulator = plan::Attention::kLogSumExp});
    ValueId output = builder.add({.kind = Kind::Accumulator, .accumulator = plan::Attention::kOutput});

    const Index kv_head = divide(divide(lowering.frame[Row], attention.heads()).remainder, attention.group).quotient;
    for (const NodeId id : operands_.value_factors) {
      const ValueId factor = lowering.value(id, lowering.frame[Batch] * attention.kv_heads + kv_head);
      output = builder.apply(ir::Op::Multiply, {output, builder.cast(factor, DType::F32)});
    }
    if (!operands_.value_factors.empty()) {
      // The scales of a request that only pads the batch may be anything.
      const ValueId none = builder.constant(DType::F32, -std::numeric_limits<double>::infinity());
      output = builder.apply(ir::Op::Select, {builder.apply(ir::Op::Equal, {log_sum_exp, none}),
                                              builder.constant(DType::F32, 0.0), output});
    }

    for (const NodeId id : {group.anchor, group.partner.value_or(group.anchor)}) {
      lowering.dots[id] = graph_[id].op == ir::Op::Attention ? output : log_sum_exp;
    }
    for (const Write& write : task_.writes) lowering.store_at_home(write);
    computed_.merge(lowering.computed);
    return builder.finish();
  }

  static Planner::Suits suits(const Need& need) {
    return [&need](const Access& access, int64_t alignment) {
      return need.cached_size != 0 ? plan::is_aligned_cache(access, need.heads, need.cached_size, alignment)
                                   : plan::head_strides(access, need.heads).has_value();
    };
  }

  bool is_worth_writing(const Piece& source, NodeId operand, const Need& need) const {
    const TensorType& type = graph_[source.node].type;
    const bool is_free = planner_.schedule.placements[source.node].has_home();
    return (is_free || type.elements() <= graph_[operand].type.elements()) &&
           suits(need)(to_access(0, type.dtype, source.index), plan::Buffer().alignment);
  }

  // From an operand to the earliest of its sources that the kernel can read, where it is or once it is written out.
  std::optional<std::vector<Piece>> path_to(NodeId operand, const Need& need) {
    std::vector<Piece> path{{operand, operand_space(graph_[operand].type.shape, need.dimensions).index}};
    const Walker walker(planner_);
    while (const std::optional<Piece> source = walker.source(path.back())) path.push_back(*source);
    for (; !path.empty(); path.pop_back()) {
      const Piece& piece = path.back();
      // Memory belongs to what a reshape is made from, and that has been tried.
      if (graph_[piece.node].op == ir::Op::Reshape || !need.takes(graph_[piece.node].type.dtype)) continue;
      if (planner_.find(piece.node, piece.index, suits(need)) || is_worth_writing(piece, operand, need)) return path;
    }
    return std::nullopt;
  }

  Access read(NodeId operand, const Need& need) {
    const std::vector<Piece> path = path_to(operand, need).value();
    for (std::size_t i = 0; i + 1 < path.size(); ++i) computed_.insert(path[i].node);
    const Piece& source = path.back();
    if (const auto access = planner_.find(source.node, source.index, suits(need))) return *access;
    const std::string note =
        format("{} is written out for {}, which reads its {} from memory{}.", graph_[source.node].name, node_.name,
               need.role, need.cached_size != 0 ? ", with each head in one piece at a multiple of 16 bytes" : "");
    return planner_.write_out(source.node, note).access(source.index).value();
  }

  Planner& planner_;
  const ir::Graph& graph_;
  const Task& task_;
  const ir::Node& node_;
  const ir::AttentionAttributes& attributes_;
  const ir::AttentionOperands<NodeId> operands_;
  std::set<NodeId> computed_;
};

}  // namespace

void add_attention(Planner& planner, const Task& task) { AttentionStep(planner, task).add(); }

}  // namespace fusemm::passes
