// Reads each matmul as the second one of an attention, and where that holds, builds the operation's operands as views
// of what the graph has.

#include "passes/rewrite/recognize/recognize.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/graph.h"
#include "ir/layout.h"
#include "passes/analysis/numbers.h"
#include "passes/rewrite/recognize/roles.h"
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
  Frame frame = frame_of(extent);
  const auto [page, key] = divide(Index::variable(kKey, paging.pages * paging.page_size), paging.page_size);
  frame[kKey] = key;
  const Index within_page = View{parts, {pool[axis] * inner, 0, 1}}.offset(cache.index);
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
  Writer(const ir::Graph& source, const FuseOptions& options, const Spelling& spelling,
         const std::vector<NodeId>& renamed, ir::Graph& target)
      : source_(source), options_(options), spelling_(spelling), renamed_(renamed), target_(target) {}

  std::optional<NodeId> write() {
    const auto keys = paging_of(source_, spelling_.keys, spelling_.extent);
    const auto values = paging_of(source_, spelling_.values, spelling_.extent);
    if (keys && values && keys->table == values->table && keys->pages == values->pages) {
      if (const auto result = attempt(keys->pool, values->pool, keys)) return result;
    }
    return attempt(spelling_.keys, spelling_.values, std::nullopt);
  }

 private:
  std::optional<NodeId> attempt(const Place& keys, const Place& values, const std::optional<Paging>& paging) {
    const auto roles = roles_in(source_, spelling_, paging ? std::optional(paging->table) : std::nullopt);
    if (!roles) return std::nullopt;
    has_failed_ = false;
    const auto [lines, capacity, head_size] = spelling_.extent;
    const int64_t requests = count_of(roles->request), tokens = count_of(roles->token),
                  kv_heads = count_of(roles->kv_head);
    const Digits dimension = whole(kDimension, head_size);
    const Digits points = joined({roles->request, roles->token, roles->kv_head, roles->group, dimension});
    const Digits slots =
        paging ? whole(kKey, paging->pages * paging->page_size) : joined({roles->request, whole(kKey, capacity)});
    const Digits cache = joined({slots, roles->kv_head, dimension});
    const Shape cache_shape{paging ? paging->pages : requests, paging ? paging->page_size : capacity, kv_heads,
                            head_size};

    ir::AttentionOperands<NodeId> operands{
        .query = view(spelling_.query, points, {requests, tokens, lines / (requests * tokens), head_size}),
        .keys = view(keys, cache, cache_shape),
        .values = view(values, cache, cache_shape),
        .score_factors = factors(spelling_.score_factors.others, *roles),
        .value_factors = factors(spelling_.value_factors.others, *roles)};
    if (const double number = spelling_.value_factors.number; number != 1) {
      operands.value_factors.push_back(filled({DType::F32, {requests, kv_heads}}, number));
    }
    if (spelling_.mask.end) operands.lengths = lengths(*roles);
    if (spelling_.mask.is_finite && !always_sees_a_key(*roles)) average_where_no_key_is_seen(*roles, operands);
    if (paging) {
      const Digits entries =
          joined({roles->request, {{.variable = kKey, .divisor = paging->page_size, .extent = capacity}}});
      operands.page_table =
          as_s32(view(paging->table, entries, {requests, capacity / paging->page_size}), paging->pages);
    }
    return finish(operands, roles->window, points);
  }

  bool always_sees_a_key(const Roles& roles) const {
    const std::optional<Affine>& end = spelling_.mask.end;
    return !end || (end->terms.empty() && end->fixed.least() >= 1 &&
                    (roles.window == 0 || end->fixed.most() <= spelling_.extent[kKey]));
  }

  // A finite mask that hides every key makes all scores equal, where -inf makes them NaN. So such a request sees its
  // whole cache, with scores of 0. That cannot be said of a single token among several, or of a window past the end.
  void average_where_no_key_is_seen(const Roles& roles, ir::AttentionOperands<NodeId>& operands) {
    has_failed_ |= spelling_.mask.predicates != 1 || !roles.token.empty() || roles.window != 0;
    const TensorType type = target_[*operands.lengths].type;
    const NodeId has_keys = add(Op::Greater, {*operands.lengths, filled(type, int64_t{0})});
    operands.lengths = add(Op::Select, {has_keys, *operands.lengths, filled(type, spelling_.extent[kKey])});
    const TensorType factor{DType::F32, {type.shape[0], count_of(roles.kv_head)}};
    operands.score_factors.push_back(
        add(Op::Broadcast, {add(Op::Convert, {has_keys}, {DType::F32})}, factor, ir::DimensionAttributes{{0}}));
  }

  std::optional<NodeId> finish(const ir::AttentionOperands<NodeId>& operands, int64_t window, const Digits& points) {
    ir::AttentionAttributes attributes{{spelling_.score_factors.number, spelling_.soft_cap, window}};
    const std::vector<NodeId> all = operands.list(attributes);
    std::vector<TensorType> types(all.size());
    std::ranges::transform(all, types.begin(), [&](NodeId id) { return target_[id].type; });
    const TensorType& type = source_[spelling_.result.node].type;
    const auto order = arrange(spelling_.result.index, type.elements(), points);
    if (has_failed_ || !order || !ir::attention_refusal(attributes, types, type.dtype).empty()) return std::nullopt;
    const auto& takes = options_.takes_attention;
    if (takes && !takes(ir::attention_sizes(attributes, types), attributes.score_factors)) return std::nullopt;

    NodeId x = add(Op::Attention, all, {type.dtype}, attributes);
    x = add(Op::Reshape, {x}, {type.dtype, order->spread});
    x = add(Op::Transpose, {x}, {}, ir::DimensionAttributes{ir::inverse_permutation(order->order)});
    return add(Op::Reshape, {x}, type);
  }

  NodeId add(Op op, std::vector<NodeId> operands, TensorType type = {}, ir::Attributes attributes = {}) {
    const std::string& name = source_[spelling_.result.node].name;
    return ir::add_inferred(target_, {op, std::move(type), std::move(operands), std::move(attributes), name});
  }

  NodeId filled(const TensorType& type, host::Scalar value) {
    return add(Op::Broadcast, {target_.add(scalar_constant(type.dtype, value))}, type, ir::DimensionAttributes{});
  }

  NodeId view(const Place& place, const Digits& digits, const Shape& shape) {
    const TensorType& type = source_[place.node].type;
    const auto arrangement = arrange(place.index, type.elements(), digits);
    if (!arrangement) {
      has_failed_ = true;
      return filled({type.dtype, shape}, int64_t{0});
    }
    NodeId x = add(Op::Reshape, {renamed_[place.node]}, {type.dtype, arrangement->pieces});
    x = add(Op::Transpose, {x}, {}, ir::DimensionAttributes{arrangement->order});
    x = add(Op::Broadcast, {x}, {type.dtype, arrangement->spread}, ir::DimensionAttributes{arrangement->places});
    return add(Op::Reshape, {x}, {type.dtype, shape});
  }

  std::vector<NodeId> factors(const std::vector<Factor>& all, const Roles& roles) {
    const TensorType type{DType::F32, {count_of(roles.request), count_of(roles.kv_head)}};
    std::vector<NodeId> nodes;
    for (const auto& [place, divides] : all) {
      NodeId x = view(place, joined({roles.request, roles.kv_head}), type.shape);
      if (divides || !ir::is_half_or_single(target_[x].type.dtype)) x = add(Op::Convert, {x}, type);
      nodes.push_back(divides ? add(Op::Divide, {filled(type, 1.0), x}) : x);
    }
    return nodes;
  }

  // The operation clamps its integers to at most `most`, and so does this conversion.
  NodeId as_s32(NodeId x, int64_t most) {
    const TensorType type = target_[x].type;
    if (!holds(DType::S32, type.dtype)) x = add(Op::Clamp, {filled(type, int64_t{0}), x, filled(type, most)});
    return add(Op::Convert, {x}, {DType::S32});
  }

  NodeId lengths(const Roles& roles) {
    const int64_t capacity = spelling_.extent[kKey];
    const auto& terms = roles.lengths.terms;
    const TensorType type{DType::S64, {count_of(roles.request)}};
    const Index fixed = substitute(roles.lengths.fixed, frame_over(roles.request));
    if (fixed == 0 && terms.size() == 1 && terms.begin()->second == 1) {
      return as_s32(view(terms.begin()->first, roles.request, type.shape), capacity);
    }
    // The operation would move a window, or the tokens, back to the cache's end.
    const bool counts_back = roles.window != 0 || !roles.token.empty();
    has_failed_ |= !fixed.is_known() || (terms.empty() && counts_back && fixed.most() > capacity);

    const DType dtype = terms.empty() ? DType::S32 : DType::S64;
    Tensor numbers({dtype, type.shape});
    const plan::Access access = to_access(0, dtype, fixed);
    for (int64_t i = 0; i < type.elements(); ++i) numbers.set(i, static_cast<double>(access.offset({i, 0, 0})));
    NodeId sum = add(Op::Constant, {}, numbers.type(), ir::ConstantAttributes{std::make_shared<const Tensor>(numbers)});
    for (const auto& [place, times] : terms) {
      const NodeId term = add(Op::Convert, {view(place, roles.request, type.shape)}, type);
      sum = add(Op::Add, {sum, add(Op::Multiply, {term, filled(type, times)})});
    }
    return as_s32(sum, capacity);
  }

  const ir::Graph& source_;
  const FuseOptions& options_;
  const Spelling& spelling_;
  const std::vector<NodeId>& renamed_;
  ir::Graph& target_;
  bool has_failed_ = false;
};

// Whether anything that comes from the scores is needed but for the result. Then they must be computed anyway.
bool has_other_users(const ir::Graph& graph, const Spelling& spelling) {
  std::vector<bool> is_needed(graph.size());
  for (const ir::Result& result : graph.results()) is_needed[result.node] = true;
  for (const Factors* factors : {&spelling.score_factors, &spelling.value_factors}) {
    for (const Factor& factor : factors->others) is_needed[factor.place.node] = true;
  }
  is_needed[spelling.values.node] = true;
  for (NodeId id = graph.size() - 1; id > spelling.first_matmul; --id) {
    if (!is_needed[id] || id == spelling.result.node) continue;
    for (const NodeId operand : graph[id].operands) is_needed[operand] = true;
  }
  return is_needed[spelling.first_matmul];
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
    return Writer(graph, options, spelling, renamed, target).write();
  });
}

}  // namespace fusemm::passes
