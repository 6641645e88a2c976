// Finds attention's operands in memory, behind their views and exact conversions.

#include "ir/attention.h"

#include "passes/steps/dequantization.h"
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
  bool is_cache = false;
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
    const Shape& query = graph_[operands_.query].type.shape;
    const Shape& cache = graph_[operands_.keys].type.shape;
    plan::Attention attention{.requests = query[0],
                              .tokens = query[1],
                              .kv_heads = cache[2],
                              .group = query[2] / cache[2],
                              .head_size = query[3],
                              .pages = cache[0],
                              .page_size = cache[1],
                              .scale = attributes_.scale,
                              .soft_cap = attributes_.soft_cap,
                              .window = attributes_.window};
    read_heads(attention);
    read_indices(attention);
    const Need factor{"scales", {{{0}, {1}, {}}}, ir::is_half_or_single};
    for (const NodeId id : operands_.score_factors) attention.score_factors.push_back(read(id, factor));
    for (const NodeId id : operands_.value_factors) attention.value_factors.push_back(read(id, factor));
    write_results(attention);
    planner_.add_step({.work = std::move(attention)}, false, computed_);
  }

 private:
  void read_heads(plan::Attention& attention) {
    const std::array<Dims, 3> dimensions{{{0}, {1, 2}, {3}}};
    DType dtype = DType::E4M3;
    const Need cache{"cache", dimensions, [&](DType own) { return own == dtype; }, attention.kv_heads, true};
    if (!path_to(operands_.keys, cache) || !path_to(operands_.values, cache)) dtype = graph_[operands_.keys].type.dtype;
    attention.keys = read(operands_.keys, cache);
    attention.values = read(operands_.values, cache);
    attention.query = read(operands_.query, {"query", dimensions, [&](DType own) { return ir::can_attend(own, dtype); },
                                             attention.heads()});
  }

  void read_indices(plan::Attention& attention) {
    const auto is_s32 = [](DType dtype) { return dtype == DType::S32; };
    if (operands_.lengths) attention.lengths = read(*operands_.lengths, {"lengths", {{{0}, {}, {}}}, is_s32});
    if (!operands_.page_table) return;
    attention.pages_per_request = graph_[*operands_.page_table].type.shape[1];
    attention.page_table = read(*operands_.page_table, {"pages", {{{0}, {}, {1}}}, is_s32});
  }

  void write_results(plan::Attention& attention) {
    bool has_result = false;
    for (const Write& write : task_.writes) {
      const NodeId id = planner_.traits[write.node].origin;
      computed_.insert(id);
      computed_.insert(write.through.begin(), write.through.end());
      const Access access = write.storage.access(planner_.schedule.placements[id].home).value();
      if (graph_[id].op == ir::Op::Attention) {
        attention.result = access;
        has_result = true;
      } else {
        attention.log_sum_exp = access;
      }
    }
    if (has_result) return;
    // Only the log-sum-exp is wanted, but the kernel always writes its result.
    const TensorType unused{DType::F16, graph_[operands_.query].type.shape};
    attention.result = to_access(planner_.add_buffer(false, ir::bytes_of(unused.dtype, unused.elements()), "unused"),
                                 unused.dtype, operand_space(unused.shape, {{{0}, {1, 2}, {3}}}).index);
  }

  static Planner::Suits suits(const Need& need) {
    return [&need](const Access& access, int64_t alignment) {
      return need.is_cache ? plan::is_aligned_cache(access, need.heads, alignment)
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
               need.role, need.is_cache ? ", with each head in one piece at a multiple of 16 bytes" : "");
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
