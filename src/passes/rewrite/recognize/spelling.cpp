#include "passes/rewrite/recognize/spelling.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "ir/layout.h"
#include "passes/analysis/index.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// A dot's result as [batch, rows of the left operand, rows of the right one].
class MatmulShape {
 public:
  MatmulShape(const ir::Graph& graph, NodeId dot)
      : graph_(graph),
        dot_(graph[dot]),
        dimensions_{operand_dimensions(graph, dot_, 0), operand_dimensions(graph, dot_, 1)} {}

  int64_t size(int side, Axis axis) const { return product_of(ir::pick(shape_of(side), dimensions_[side][axis])); }
  Shape result() const { return {size(0, Batch), size(0, Row), size(1, Row)}; }

  /// The element of an operand that an element of the result reads at a step of the sum.
  Place operand(int side, const Index& index, const Index& step) const {
    const Frame frame{project(result(), {0}, index), project(result(), {1 + side}, index), step};
    Place place{dot_.operands[side]};
    for (const Axis axis : plan::kAxes) {
      place.index = place.index + embed(shape_of(side), dimensions_[side][axis], frame[axis]);
    }
    return place;
  }

 private:
  const Shape& shape_of(int side) const { return graph_[dot_.operands[side]].type.shape; }

  const ir::Graph& graph_;
  const ir::Node& dot_;
  std::array<std::array<Dims, 3>, 2> dimensions_;
};

bool is_plain_matmul(const ir::Node& node) {
  return node.op == Op::Dot && grouping_of(node) == ir::Grouped::No && ir::is_wide_float(node.type.dtype);
}

// Whether the factor is the same for all that reads one head of the cache.
bool is_per_kv_head(const Factor& factor, const Place& cache) {
  if (factor.place.varies_with(kKey) || factor.place.varies_with(kDimension)) return false;
  return std::ranges::all_of(factor.place.index.digits(), [&](const Digit& digit) {
    int64_t shared = 1;
    for (const Digit& other : cache.index.digits()) {
      if (other.variable != kLine) continue;
      const int64_t top = std::min(digit.divisor * digit.count(), other.divisor * other.count());
      shared *= std::max<int64_t>(top / std::max(digit.divisor, other.divisor), 1);
    }
    return shared == digit.count();
  });
}

class Reader {
 public:
  Reader(const ir::Graph& graph, const std::vector<NodeId>& users) : graph_(graph), users_(users), tracer_(graph) {}

  std::optional<Spelling> read(NodeId id, int side) {
    const MatmulShape shape(graph_, id);
    found_.second_matmul = id;
    found_.extent = {shape.size(side, Batch) * shape.size(side, Row), shape.size(side, Column),
                     shape.size(1 - side, Row)};
    if (found_.extent[kLine] == 0 || found_.extent[kKey] < 2 || found_.extent[kDimension] == 0) return std::nullopt;
    const Frame frame = frame_of(found_.extent);
    const Index index =
        embed(shape.result(), {0, 1 + side}, frame[kLine]) + embed(shape.result(), {2 - side}, frame[kDimension]);
    found_.result = {id, index};

    std::optional<Weights> weights = weights_at(tracer_, shape.operand(side, index, frame[kKey]), found_.extent[kKey]);
    if (!weights || !read_scores(weights->exponentials.scores)) return std::nullopt;
    const auto values = cache_at(shape.operand(1 - side, index, frame[kKey]), found_.result_factors);
    const auto span = span_of(tracer_, weights->exponentials.mask);
    if (!values || !span || !normalize(*weights)) return std::nullopt;
    found_.values = *values;
    found_.mask = weights->exponentials.mask;
    found_.span = *span;
    found_.sink = weights->sink;
    found_.result_factors.include(weights->factors);

    // Attention rounds its probabilities to 16 bits, which must be no finer than what the graph itself keeps.
    const ir::Node& dot = graph_[id];
    const bool is_coarse =
        is_rounded(found_.result.node) && dot.get<ir::DotAttributes>().precision != Precision::Highest;
    return is_coarse || ir::is_half(graph_[dot.operands[side]].type.dtype) ? std::optional(found_) : std::nullopt;
  }

 private:
  // The one factor that differs from key to key. The others join `rest`.
  std::optional<Place> take_varying(const Place& place, Factors& rest) {
    Factors all = tracer_.as_factors(place);
    const auto varies = [](const Factor& factor) { return factor.place.varies_with(kKey); };
    if (std::ranges::count_if(all.others, varies) != 1) return std::nullopt;
    const Factor varying = *std::ranges::find_if(all.others, varies);
    std::erase_if(all.others, varies);
    rest.include(all);
    return varying.divides ? std::nullopt : std::optional(varying.place);
  }

  bool is_wide(const Place& place, Op op) {
    return tracer_.op_of(place) == op && ir::is_wide_float(tracer_.dtype_of(place));
  }

  bool read_scores(const Terms& terms) {
    const auto& [first, gain] = *terms.begin();
    Factors factors{.number = gain};
    const std::optional<Place> varying = take_varying(first, factors);
    std::optional<Scores> scores;
    if (terms.size() == 1 && varying && is_wide(*varying, Op::Tanh)) {
      // c * tanh(x) is |c| * tanh(c * x / |c|), so c is among the factors of x too.
      if (!factors.others.empty() || factors.number == 0) return false;
      found_.soft_cap = std::abs(factors.number);
      scores = scores_at(tracer_.operand(*varying, 0), factors);
    } else {
      scores = scores_at(first, {.number = gain});
      for (const auto& [place, factor] : terms | std::views::drop(1))
        scores = added(scores, scores_at(place, {.number = factor}));
    }
    if (scores) found_.scores = *scores;
    return scores.has_value();
  }

  std::optional<Scores> scores_at(const Place& start, Factors factors) {
    const std::optional<Place> place = take_varying(start, factors);
    if (place && is_wide(*place, Op::Add)) {
      return added(scores_at(tracer_.operand(*place, 0), factors), scores_at(tracer_.operand(*place, 1), factors));
    }
    if (!place || !is_plain_matmul(graph_[place->node])) return std::nullopt;

    const MatmulShape shape(graph_, place->node);
    const int64_t size = shape.size(0, Column);
    if (size == 0) return std::nullopt;
    const Index dimension = Index::variable(kDimension, size);
    std::array operands{shape.operand(0, place->index, dimension), shape.operand(1, place->index, dimension)};
    if (tracer_.behind_roundings(operands[0]).varies_with(kKey)) std::swap(operands[0], operands[1]);
    const auto keys = cache_at(operands[1], factors);
    if (!keys) return std::nullopt;
    const auto query =
        data_at(operands[0], factors, [&](const Factor& factor) { return is_per_kv_head(factor, *keys); });
    if (!query || query->varies_with(kKey)) return std::nullopt;
    return Scores{{{*query, size}}, {*keys, size}, factors, {place->node}};
  }

  // The two as one head, if the second follows the first in one tensor.
  std::optional<Head> joined(const Head& first, const Head& second) {
    const auto start_of = [&](const Head& head) {
      const Place place = tracer_.behind_slices(head.place);
      return Place{place.node, place.index - Index::variable(kDimension, head.size)};
    };
    const Place start = start_of(first);
    if (start.varies_with(kDimension) || start_of(second) != Place{start.node, start.index + first.size})
      return std::nullopt;
    const int64_t size = first.size + second.size;
    return Head{{start.node, start.index + Index::variable(kDimension, size)}, size};
  }

  // Products with neighbouring parts of the keys, as latent attention has for its rotary part, are one longer product.
  std::optional<Scores> added(std::optional<Scores> first, std::optional<Scores> second) {
    if (!first || !second || first->factors != second->factors) return std::nullopt;
    if (!joined(first->keys, second->keys)) std::swap(first, second);
    const auto keys = joined(first->keys, second->keys);
    if (!keys || tracer_.dtype_of(first->query[0].place) != tracer_.dtype_of(second->query[0].place))
      return std::nullopt;
    first->keys = *keys;
    for (const Head& part : second->query) {
      if (const auto both = joined(first->query.back(), part)) {
        first->query.back() = *both;
      } else {
        first->query.push_back(part);
      }
    }
    first->matmuls.insert(first->matmuls.end(), second->matmuls.begin(), second->matmuls.end());
    return first;
  }

  // The earliest tensor of a type that attention reads, behind conversions and such factors as `is_scale`.
  template <class IsScale>
  std::optional<Place> data_at(const Place& start, Factors& factors, const IsScale& is_scale) {
    const Place place = tracer_.behind_views(start);
    const DType dtype = tracer_.dtype_of(place);
    // Not every slice can be made again, so the graph's own stays unless it hides a conversion, a scale or pages.
    if (const Place whole = tracer_.behind_slices(place); whole.node != place.node) {
      auto data = data_at(whole, factors, is_scale);
      if (data && (data->node != whole.node || graph_[whole.node].op == Op::Gather)) return data;
    }
    const Op op = ir::is_wide_float(dtype) ? tracer_.op_of(place) : Op::Parameter;
    if (op == Op::Convert) {
      if (auto data = data_at(tracer_.operand(place, 0), factors, is_scale)) return data;
    }
    for (int side = 0; side < (op == Op::Multiply ? 2 : op == Op::Divide ? 1 : 0); ++side) {
      const Factors scales = tracer_.as_factors(tracer_.operand(place, 1 - side), op == Op::Divide);
      if (!std::ranges::all_of(scales.others, is_scale)) continue;
      if (auto data = data_at(tracer_.operand(place, side), factors, is_scale)) {
        factors.include(scales);
        return data;
      }
    }
    return ir::is_half(dtype) || dtype == DType::E4M3 ? std::optional(place) : std::nullopt;
  }

  std::optional<Place> cache_at(const Place& start, Factors& factors) {
    auto cache = data_at(start, factors, [](const Factor& factor) {
      return !factor.place.varies_with(kKey) && !factor.place.varies_with(kDimension);
    });
    if (!cache) return std::nullopt;
    // A cache in some other form would have to be written out in full, where a matmul may read it as it is.
    const ir::Node& node = graph_[cache->node];
    const bool is_decoded = ir::is_half(node.type.dtype) && ir::is_pointwise(node.op) && node.op != Op::Select;
    return is_decoded ? std::nullopt : cache;
  }

  // The sum or a sink may come after the matmul, and the result moves on to there. All that follows is the epilogue's.
  bool normalize(Weights& weights) {
    take_normalizer(tracer_, weights);
    Weights later = weights;
    for (Place place = found_.result; users_[place.node] >= 0;) {
      const NodeId operand = std::exchange(place.node, users_[place.node]);
      const ir::Node& user = graph_[place.node];
      if (!ir::is_half_or_single(user.type.dtype)) break;
      if (user.op == Op::Transpose) {
        place.index = project(graph_[operand].type.shape, user.dimensions(), place.index);
      } else if (user.op == Op::Multiply || (user.op == Op::Divide && user.operands[0] == operand)) {
        const Place other = tracer_.operand(place, user.operands[0] == operand ? 1 : 0);
        later.factors.include(tracer_.as_factors(other, user.op == Op::Divide));
        if (!take_normalizer(tracer_, later)) continue;
        weights = later;
        found_.result = place;
      } else if (user.op != Op::Convert && user.op != Op::Reshape) {
        break;
      }
    }
    return weights.is_normalized;
  }

  // Whether it is rounded to 16 bits or fewer before anything is added to it.
  bool is_rounded(NodeId id) const {
    constexpr std::array kPassed{Op::Convert, Op::Multiply, Op::Divide,   Op::Select,
                                 Op::Clamp,   Op::Reshape,  Op::Transpose};
    for (; graph_[id].type.dtype == DType::F32; id = users_[id]) {
      if (users_[id] < 0 || std::ranges::count(kPassed, graph_[users_[id]].op) == 0) return false;
    }
    return ir::is_half(graph_[id].type.dtype) || graph_[id].type.dtype == DType::E4M3;
  }

  const ir::Graph& graph_;
  const std::vector<NodeId>& users_;
  Tracer tracer_;
  Spelling found_;
};

}  // namespace

std::optional<Spelling> spelling_at(const ir::Graph& graph, const std::vector<NodeId>& users, NodeId dot, int side) {
  return is_plain_matmul(graph[dot]) ? Reader(graph, users).read(dot, side) : std::nullopt;
}

}  // namespace fusemm::passes
