#include "passes/rewrite/recognize/spelling.h"

#include <algorithm>
#include <cmath>

#include "ir/layout.h"
#include "passes/analysis/index.h"
#include "passes/rewrite/recognize/softmax.h"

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
    frame_ = frame_of(found_.extent);
    const Index index =
        embed(shape.result(), {0, 1 + side}, frame_[kLine]) + embed(shape.result(), {2 - side}, frame_[kDimension]);
    found_.result = {id, index};

    std::optional<Weights> weights = weights_at(tracer_, shape.operand(side, index, frame_[kKey]), found_.extent[kKey]);
    if (!weights || !read_scores(weights->exponentials)) return std::nullopt;
    const auto values = cache_at(shape.operand(1 - side, index, frame_[kKey]), found_.value_factors);
    if (!values) return std::nullopt;
    found_.values = *values;
    found_.mask = weights->exponentials.mask;

    const bool is_normalized = take_normalizer(tracer_, *weights);
    if (!follow_result(*weights, is_normalized)) return std::nullopt;
    found_.value_factors.include(weights->factors);

    // Attention rounds its probabilities to 16 bits, which must be no finer than what the graph itself keeps.
    const ir::Node& dot = graph_[id];
    const bool is_coarse =
        ir::is_half(tracer_.dtype_of(found_.result)) && dot.get<ir::DotAttributes>().precision != Precision::Highest;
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

  bool read_scores(const Exponentials& exponentials) {
    Factors& factors = found_.score_factors;
    factors.number = exponentials.gain;
    std::optional<Place> scores = take_varying(*exponentials.scores, factors);
    if (scores && tracer_.op_of(*scores) == Op::Tanh && ir::is_wide_float(tracer_.dtype_of(*scores))) {
      // c * tanh(x) is |c| * tanh(c * x / |c|), so c is among the factors of x too.
      if (!factors.others.empty() || factors.number == 0) return false;
      found_.soft_cap = std::abs(factors.number);
      scores = take_varying(tracer_.operand(*scores, 0), factors);
    }
    if (!scores || !is_plain_matmul(graph_[scores->node])) return false;

    found_.first_matmul = scores->node;
    const MatmulShape shape(graph_, scores->node);
    if (shape.size(0, Column) != found_.extent[kDimension]) return false;
    std::array operands{shape.operand(0, scores->index, frame_[kDimension]),
                        shape.operand(1, scores->index, frame_[kDimension])};
    if (tracer_.behind_roundings(operands[0]).varies_with(kKey)) std::swap(operands[0], operands[1]);
    const auto keys = cache_at(operands[1], factors);
    if (!keys) return false;
    found_.keys = *keys;
    const auto query =
        data_at(operands[0], factors, [&](const Factor& factor) { return is_per_kv_head(factor, *keys); });
    if (query) found_.query = *query;
    return query && !query->varies_with(kKey);
  }

  // The earliest tensor of a type that attention reads, behind conversions and such factors as `is_scale`.
  template <class IsScale>
  std::optional<Place> data_at(const Place& start, Factors& factors, const IsScale& is_scale) {
    const Place place = tracer_.behind_views(start);
    const DType dtype = tracer_.dtype_of(place);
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

  // Moves the result on through the conversions and factors after the matmul, as far as attention can take them.
  bool follow_result(Weights& weights, bool is_normalized) {
    for (Place place = found_.result; users_[place.node] >= 0;) {
      const NodeId id = users_[place.node];
      const ir::Node& user = graph_[id];
      if (!ir::is_half_or_single(user.type.dtype)) break;
      if (user.op == Op::Transpose) {
        place.index = project(graph_[place.node].type.shape, user.dimensions(), place.index);
      } else if (user.op == Op::Multiply || (user.op == Op::Divide && user.operands[0] == place.node)) {
        const NodeId other = user.operands[user.operands[0] == place.node ? 1 : 0];
        Weights more = weights;
        more.factors.include(tracer_.as_factors({other, place.index}, user.op == Op::Divide));
        const bool has_sum = is_normalized || take_normalizer(tracer_, more);
        const auto is_scale = [&](const Factor& factor) { return is_per_kv_head(factor, found_.keys); };
        if (has_sum && !std::ranges::all_of(more.factors.others, is_scale)) break;
        weights = std::move(more);
        is_normalized = has_sum;
      } else if (user.op == Op::Convert) {
        // A rounding that the graph asks of the finished result stays.
        if (is_normalized && graph_[found_.result.node].op == Op::Convert && ir::is_half(tracer_.dtype_of(place)))
          break;
      } else if (user.op != Op::Reshape) {
        break;
      }
      place.node = id;
      if (!is_view(user.op)) found_.result = place;
    }
    return is_normalized;
  }

  const ir::Graph& graph_;
  const std::vector<NodeId>& users_;
  Tracer tracer_;
  Frame frame_;
  Spelling found_;
};

}  // namespace

std::optional<Spelling> spelling_at(const ir::Graph& graph, const std::vector<NodeId>& users, NodeId dot, int side) {
  return is_plain_matmul(graph[dot]) ? Reader(graph, users).read(dot, side) : std::nullopt;
}

}  // namespace fusemm::passes
