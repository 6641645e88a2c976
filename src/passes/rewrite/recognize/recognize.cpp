// Reads each matmul as the second one of an attention, and where that holds, builds the operation's operands as views
// of what the graph has.

#include "passes/rewrite/recognize/recognize.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/graph.h"
#include "ir/layout.h"
#include "passes/rewrite/recognize/bounds.h"
#include "passes/rewrite/replace.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// A cache that is gathered from a pool of pages. In `pool`, the key counts through all the pages.
struct Paging {
  Place pool, table;
  int64_t pages = 0, page_size = 0;
};

std::optional<Paging> paging_of(const ir::Graph& graph, const Place& cache, const Point& extent) {
  const ir::Node& gather = graph[cache.node];
  if (gather.op != Op::Gather) return std::nullopt;
  const Shape& pool = graph[gather.operands[0]].type.shape;
  const int64_t axis = gather.dimensions()[0];
  const int64_t inner = ir::row_major_strides(pool)[axis];
  const Shape parts{product_of(pool) / (pool[axis] * inner), graph[gather.operands[1]].type.elements(), inner};

  Paging paging{
      .table = {gather.operands[1], project(parts, {1}, cache.index)}, .pages = pool[axis], .page_size = extent[kKey]};
  for (const Digit& digit : paging.table.index.digits()) {
    if (digit.variable == kKey) paging.page_size = std::min(paging.page_size, digit.divisor);
  }
  if (extent[kKey] % paging.page_size != 0) return std::nullopt;
  const Index within_page = View{parts, {pool[axis] * inner, 0, 1}}.offset(cache.index);
  const bool is_same_in_each_page = std::ranges::all_of(within_page.digits(), [&](const Digit& digit) {
    return digit.variable != kKey || paging.page_size % (digit.divisor * digit.count()) == 0;
  });
  if (!is_same_in_each_page) return std::nullopt;
  Frame frame = frame_of(extent);
  const auto [page, key] = divide(Index::variable(kKey, paging.pages * paging.page_size), paging.page_size);
  frame[kKey] = key;
  paging.pool = {gather.operands[0], substitute(within_page, frame) + page * inner};
  return paging;
}

Digits joined(std::initializer_list<Digits> parts) {
  Digits all;
  for (const Digits& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

Digits whole(Axis variable, int64_t extent) { return {{.variable = variable, .extent = extent}}; }

// Adds the operation for one spelling. What an attempt leaves behind when it fails is dead code.
class Writer {
 public:
  Writer(const FuseOptions& options, const Spelling& spelling, Emitter emitter)
      : options_(options), spelling_(spelling), out_(std::move(emitter)) {}

  std::optional<NodeId> write() {
    const Head& head = spelling_.scores.keys;
    const auto keys = paging_of(out_.source, head.place, {spelling_.extent[kLine], spelling_.extent[kKey], head.size});
    const auto values = paging_of(out_.source, spelling_.values, spelling_.extent);
    if (keys && values && keys->table == values->table && keys->pages == values->pages) {
      if (const auto result = attempt(keys->pool, values->pool, keys)) return result;
    }
    return attempt(head.place, spelling_.values, std::nullopt);
  }

 private:
  std::optional<NodeId> attempt(const Place& keys, const Place& values, const std::optional<Paging>& paging) {
    const auto roles = roles_in(out_.source, spelling_, paging ? std::optional(paging->table) : std::nullopt);
    if (!roles) return std::nullopt;
    out_.has_failed = false;
    const int64_t capacity = spelling_.extent[kKey], requests = count_of(roles->request),
                  tokens = count_of(roles->token);
    lines_ = joined({roles->request, roles->token, roles->kv_head, roles->group});
    shape_ = {requests, tokens, spelling_.extent[kLine] / (requests * tokens)};

    const Digits slots =
        paging ? whole(kKey, paging->pages * paging->page_size) : joined({roles->request, whole(kKey, capacity)});
    const Digits rows = joined({slots, roles->kv_head});
    const Shape cache{paging ? paging->pages : requests, paging ? paging->page_size : capacity,
                      count_of(roles->kv_head)};
    ir::AttentionOperands<NodeId> operands{.query = query(),
                                           .keys = heads({keys, spelling_.scores.keys.size}, rows, cache),
                                           .values = heads({values, spelling_.extent[kDimension]}, rows, cache),
                                           .score_factors = score_factors(*roles)};
    ir::AttentionAttributes attributes{{spelling_.scores.factors.number, spelling_.soft_cap}};
    add_bounds(out_, spelling_, *roles, operands, attributes.params);
    if (paging) {
      const Digits entries =
          joined({roles->request, {{.variable = kKey, .divisor = paging->page_size, .extent = capacity}}});
      operands.page_table = out_.as_s32(out_.view(paging->table, entries, {requests, capacity / paging->page_size}));
    }
    const std::vector<NodeId> all = operands.list(attributes);
    return is_taken(all, attributes) ? as_result(output(all, attributes)) : std::nullopt;
  }

  NodeId heads(const Head& head, const Digits& rows, const Shape& shape) {
    return out_.view(head.place, joined({rows, whole(kDimension, head.size)}), ir::concatenated(shape, {head.size}));
  }

  NodeId query() {
    std::vector<NodeId> parts;
    for (const Head& part : spelling_.scores.query) parts.push_back(heads(part, lines_, shape_));
    return parts.size() == 1 ? parts[0] : out_.add(Op::Concatenate, parts, {}, ir::DimensionAttributes{{3}});
  }

  std::vector<NodeId> score_factors(const Roles& roles) {
    const TensorType type{DType::F32, {count_of(roles.request), count_of(roles.kv_head)}};
    std::vector<NodeId> nodes;
    for (const auto& [place, divides] : spelling_.scores.factors.others) {
      NodeId x = out_.view(place, joined({roles.request, roles.kv_head}), type.shape);
      if (divides || !ir::is_half_or_single(out_.type_of(x).dtype)) x = out_.convert(x, DType::F32);
      nodes.push_back(divides ? out_.add(Op::Divide, {out_.filled(type, 1.0), x}) : x);
    }
    return nodes;
  }

  bool is_taken(const std::vector<NodeId>& operands, const ir::AttentionAttributes& attributes) const {
    std::vector<TensorType> types(operands.size());
    std::ranges::transform(operands, types.begin(), [&](NodeId id) { return out_.type_of(id); });
    if (!ir::attention_refusal(attributes, types, out_.source[spelling_.result.node].type.dtype).empty()) return false;
    const auto& takes = options_.takes_attention;
    return !takes || takes(ir::attention_sizes(attributes, types), attributes.score_factors);
  }

  // The operation, and what the spelling leaves to its epilogue.
  NodeId output(const std::vector<NodeId>& operands, const ir::AttentionAttributes& attributes) {
    NodeId x = out_.add(Op::Attention, operands, {DType::F32}, attributes);
    const TensorType type = out_.type_of(x);
    const auto each = [&](const Place& place) { return heads({place, spelling_.extent[kDimension]}, lines_, shape_); };
    if (spelling_.sink) {
      const NodeId share = share_of_keys(out_.add(Op::AttentionLogSumExp, operands, {}, attributes));
      x = out_.add(Op::Multiply, {x, out_.add(Op::Broadcast, {share}, type, ir::DimensionAttributes{{0, 1, 2}})});
    }
    for (const auto& [place, wanted] : spelling_.mask.of_lines) {
      const NodeId zero = out_.filled(type, 0.0);
      x = out_.add(Op::Select, {each(place), wanted ? x : zero, wanted ? zero : x});
    }
    for (const auto& [place, divides] : spelling_.result_factors.others) {
      x = out_.add(divides ? Op::Divide : Op::Multiply, {x, out_.convert(each(place), DType::F32)});
    }
    return out_.apply(Op::Multiply, x, spelling_.result_factors.number);
  }

  // What the sink leaves to them.
  NodeId share_of_keys(NodeId log_sum_exp) {
    NodeId sink = out_.filled({DType::F32, shape_}, -0.0);
    for (const auto& [place, factor] : *spelling_.sink) {
      const NodeId term = out_.convert(out_.view(place, lines_, shape_), DType::F32);
      sink = out_.add(Op::Add, {sink, out_.apply(Op::Multiply, term, factor)});
    }
    // A sink of -inf must not give NaN where there are no keys.
    sink = out_.apply(Op::Maximum, sink, -ir::largest(DType::F32));
    return out_.add(Op::Logistic, {out_.add(Op::Subtract, {log_sum_exp, sink})});
  }

  std::optional<NodeId> as_result(NodeId x) {
    const TensorType& type = out_.source[spelling_.result.node].type;
    const Digits points = joined({lines_, whole(kDimension, spelling_.extent[kDimension])});
    const auto order = arrange(spelling_.result.index, type.elements(), points);
    if (out_.has_failed || !order) return std::nullopt;
    x = out_.add(Op::Reshape, {out_.convert(x, type.dtype)}, {type.dtype, order->spread});
    x = out_.add(Op::Transpose, {x}, {}, ir::DimensionAttributes{ir::inverse_permutation(order->order)});
    return out_.add(Op::Reshape, {x}, type);
  }

  const FuseOptions& options_;
  const Spelling& spelling_;
  Emitter out_;
  Digits lines_;
  Shape shape_;  // Of the lines: requests, tokens and heads.
};

// Whether anything that comes from the scores is needed but for the result. Then they must be computed anyway.
bool has_other_users(const ir::Graph& graph, const Spelling& spelling) {
  std::vector<bool> is_needed(graph.size());
  for (const ir::Result& result : graph.results()) is_needed[result.node] = true;
  for (const Factors* factors : {&spelling.scores.factors, &spelling.result_factors}) {
    for (const Factor& factor : factors->others) is_needed[factor.place.node] = true;
  }
  for (const auto& [place, factor] : spelling.sink.value_or(Terms{})) is_needed[place.node] = true;
  for (const auto& [place, wanted] : spelling.mask.of_lines) is_needed[place.node] = true;
  is_needed[spelling.values.node] = true;
  const std::vector<NodeId>& matmuls = spelling.scores.matmuls;
  for (NodeId id = graph.size() - 1, first = std::ranges::min(matmuls); id > first; --id) {
    if (!is_needed[id] || id == spelling.result.node) continue;
    for (const NodeId operand : graph[id].operands) is_needed[operand] = true;
  }
  return std::ranges::any_of(matmuls, [&](NodeId id) -> bool { return is_needed[id]; });
}

}  // namespace

ir::Graph recognize_attention(const ir::Graph& graph, const FuseOptions& options) {
  const std::vector<NodeId> users = ir::only_users(graph);
  std::map<NodeId, Spelling> by_result;
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const int side : {0, 1}) {
      const auto spelling = spelling_at(graph, users, id, side);
      if (spelling && !has_other_users(graph, *spelling)) by_result.emplace(spelling->result.node, *spelling);
    }
  }
  return replace(graph, by_result, [&](const Spelling& spelling, const auto& renamed, ir::Graph& target) {
    return Writer(options, spelling, {graph, renamed, target, graph[spelling.result.node].name}).write();
  });
}

}  // namespace fusemm::passes
