#include "tests/support/intervals.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>

#include "eval/elements.h"
#include "eval/operations.h"
#include "host/scalar.h"
#include "ir/attention.h"

namespace fusemm::test {
namespace {

using eval::Chunk;
using host::Lane;
using ir::Op;

// A normal error passes this many deviations once in 10^11 elements.
constexpr double kDeviations = 7;

DType bound_type(DType dtype) { return bits_of(dtype) >= 32 && dtype != DType::F32 ? DType::F64 : DType::F32; }

// Whether a kernel may hold a value of this type with more bits than it has.
bool may_stay_wide(DType dtype) { return ir::is_float(dtype) && bits_of(dtype) >= 16; }

const Tensor& end_of(const Expected& expected, bool high) {
  if (!expected.bounds) return expected.value;
  return high ? expected.bounds->high : expected.bounds->low;
}

// `function` of the tensors' elements, as doubles.
template <class Function, class... Tensors>
Tensor zip(DType dtype, Function function, const Tensor& first_tensor, const Tensors&... others) {
  const std::array tensors{&first_tensor, &others...};
  return eval::generate({dtype, first_tensor.type().shape}, [&](int64_t first, std::span<Lane> lanes) {
    std::array<Chunk, 1 + sizeof...(others)> in;
    for (std::size_t t = 0; t < in.size(); ++t) {
      eval::read_as(DType::F64, *tensors[t], first, std::span(in[t]).first(lanes.size()));
    }
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      lanes[i].real = std::apply([&](const auto&... chunks) { return function(chunks[i].real...); }, in);
    }
  });
}

Tensor widened(const Tensor& tensor, DType dtype) {
  return zip(dtype, [](double x) { return x; }, tensor);
}

Tensor evaluate_as(DType dtype, ir::Node node, const std::vector<const Tensor*>& operands) {
  node.type.dtype = dtype;
  return eval::evaluate_node(node, operands);
}

// How far each element may be from the reference's.
Tensor radius_of(const Expected& expected) {
  const auto radius = [](double x, double low, double high) {
    return std::isfinite(x) ? std::max(x - low, high - x) : 0;
  };
  return zip(DType::F64, radius, expected.value, end_of(expected, false), end_of(expected, true));
}

// The intervals of one chunk, as they grow to hold each candidate. One that holds a NaN and a number holds anything.
class Hull {
 public:
  explicit Hull(std::span<const Lane> first) : count_(first.size()) {
    std::ranges::copy(first, low_.begin());
    std::ranges::copy(first, high_.begin());
  }

  void include(std::size_t i, double x) {
    if (std::isnan(x) != std::isnan(low_[i].real)) return release(i);
    low_[i].real = std::min(low_[i].real, x);
    high_[i].real = std::max(high_[i].real, x);
  }

  void include(std::span<const Lane> lanes) {
    for (std::size_t i = 0; i < count_; ++i) include(i, lanes[i].real);
  }

  void release(std::size_t i) {
    low_[i].real = -HUGE_VAL;
    high_[i].real = HUGE_VAL;
  }

  void widen(Slack slack) {
    const auto margin = [&](double x) { return std::isfinite(x) ? std::abs(x) * slack.relative + slack.absolute : 0; };
    for (std::size_t i = 0; i < count_; ++i) {
      low_[i].real -= margin(low_[i].real);
      high_[i].real += margin(high_[i].real);
    }
  }

  // Takes in the rounded ends and the reference's value, and writes the chunk.
  void finish(const Tensor& value, int64_t first, Bounds& bounds) {
    Chunk own;
    eval::read_as(DType::F64, value, first, std::span(own).first(count_));
    if (ir::is_integer(value.type().dtype)) wrap(value.type().dtype, own);
    for (Chunk end : {low_, high_}) {
      const std::span<Lane> lanes = std::span(end).first(count_);
      host::convert_lanes(lanes, DType::F64, value.type().dtype);
      host::convert_lanes(lanes, value.type().dtype, DType::F64);
      include(lanes);
    }
    include(own);
    host::write_lanes(bounds.low, first, std::span(low_).first(count_));
    host::write_lanes(bounds.high, first, std::span(high_).first(count_));
  }

 private:
  // Integers wrap, so an interval that leaves the type's range may land anywhere in it. A point lands on `own`.
  void wrap(DType dtype, const Chunk& own) {
    const double least = host::to_double(host::convert(-HUGE_VAL, dtype)),
                 most = host::to_double(host::convert(HUGE_VAL, dtype));
    for (std::size_t i = 0; i < count_; ++i) {
      if (low_[i].real >= least && high_[i].real <= most) continue;
      const bool is_point = low_[i].real == high_[i].real;
      low_[i].real = is_point ? own[i].real : least;
      high_[i].real = is_point ? own[i].real : most;
    }
  }

  std::size_t count_;
  Chunk low_{}, high_{};
};

// The bounds of `value`, from the hull that `hull_of(first, count)` makes of each chunk before it is rounded.
template <class HullOf>
Bounds collect(const Tensor& value, const HullOf& hull_of) {
  const TensorType type{bound_type(value.type().dtype), value.type().shape};
  Bounds bounds{Tensor(type), Tensor(type)};
  eval::for_each_chunk(type.elements(),
                       [&](int64_t first, int64_t count) { hull_of(first, count).finish(value, first, bounds); });
  return bounds;
}

Bounds around(const Tensor& value, const Tensor& center, const Tensor& radius) {
  return collect(value, [&](int64_t first, int64_t count) {
    Chunk centers;
    Chunk radii;
    eval::read_as(DType::F64, center, first, std::span(centers).first(count));
    host::read_lanes(radius, first, std::span(radii).first(count));
    Hull hull{std::span(centers).first(count)};
    for (int64_t i = 0; i < count; ++i) {
      if (!std::isfinite(centers[i].real)) continue;
      hull.include(i, centers[i].real - radii[i].real);
      hull.include(i, centers[i].real + radii[i].real);
    }
    return hull;
  });
}

bool may_wrap(Op op, DType operand, DType result) {
  const bool is_arithmetic = op == Op::Add || op == Op::Subtract || op == Op::Multiply || op == Op::Negate;
  return ir::is_integer(operand) && ir::is_integer(result) && (is_arithmetic || op == Op::Abs || op == Op::Convert);
}

// Over short intervals an operation is monotonic in each operand, so it is extreme at a corner, unless 0 is special.
Hull pointwise_hull(const ir::Node& node, ExpectedOperands operands, int64_t first, int64_t count) {
  std::array<std::array<Chunk, 2>, 3> ends;
  unsigned uncertain = 0;
  // Corners that have wrapped would hide what lies between them, so those are worked out as reals.
  const bool wraps = may_wrap(node.op, operands.back()->value.type().dtype, node.type.dtype);
  for (std::size_t t = 0; t < operands.size(); ++t) {
    const DType dtype = operands[t]->value.type().dtype;
    if (operands[t]->bounds) uncertain |= 1U << t;
    for (unsigned high = 0; high <= (uncertain >> t); ++high) {
      const Tensor& end = end_of(*operands[t], high != 0);
      eval::read_as(wraps || ir::is_float(dtype) ? DType::F64 : dtype, end, first,
                    std::span(ends[t][high]).first(count));
    }
  }
  const DType result =
      wraps || (may_stay_wide(node.type.dtype) && node.op != Op::Bitcast) ? DType::F64 : node.type.dtype;
  Chunk out;
  const auto corner = [&](unsigned highs) {
    const std::span<Lane> lanes = std::span(out).first(count);
    const std::array<const Lane*, 3> in{ends[0][highs & 1].data(), ends[1][highs >> 1 & 1].data(),
                                        ends[2][highs >> 2].data()};
    host::apply_lanes(node.op, result, wraps ? DType::F64 : operands.back()->value.type().dtype, in, lanes);
    host::convert_lanes(lanes, result, DType::F64);
    return lanes;
  };
  Hull hull(corner(0));
  for (unsigned highs = uncertain; highs != 0; highs = (highs - 1) & uncertain) hull.include(corner(highs));

  if (!operands.back()->bounds || !(wraps || ir::is_float(node.type.dtype))) return hull;
  const auto& [low, high] = ends[operands.size() - 1];
  for (int64_t i = 0; i < count && (node.op == Op::Abs || node.op == Op::Divide); ++i) {
    if (low[i].real < 0 && high[i].real > 0) node.op == Op::Abs ? hull.include(i, 0) : hull.release(i);
  }
  return hull;
}

// For an operation that never falls as an operand rises. Only the first `carried` operands have the node's type.
Bounds monotonic_bounds(const ir::Node& node, ExpectedOperands operands, std::size_t carried) {
  const DType dtype = bound_type(node.type.dtype);
  const auto end = [&](bool high) {
    std::deque<Tensor> copies;
    std::vector<const Tensor*> ends;
    for (const Expected* operand : operands) {
      if (ends.size() >= carried) {
        ends.push_back(&operand->value);
      } else {
        ends.push_back(operand->bounds ? &end_of(*operand, high)
                                       : &copies.emplace_back(widened(operand->value, dtype)));
      }
    }
    return evaluate_as(dtype, node, ends);
  };
  return {end(false), end(true)};
}

Tensor squared(const Tensor& tensor) {
  return zip(DType::F64, [](double x) { return x * x; }, tensor);
}

// Each element at one end of its interval, picked by a hash of its position.
Tensor shaken(const Expected& expected) {
  Tensor tensor = expected.bounds->low;
  for (int64_t i = 0; i < tensor.type().elements(); ++i) {
    if (std::popcount(i * 0x9e3779b97f4a7c15U) % 2 == 1) tensor.set(i, expected.bounds->high.at(i));
  }
  return tensor;
}

// For each element, the largest in its row.
Tensor row_maxima(Tensor tensor, int64_t length) {
  for (int64_t first = 0; first < tensor.type().elements(); first += length) {
    double largest = 0;
    for (int64_t i = first; i < first + length; ++i) largest = std::max(largest, tensor.at(i));
    for (int64_t i = first; i < first + length; ++i) tensor.set(i, largest);
  }
  return tensor;
}

// The errors of decode attention, all in F64.
class AttentionErrors {
 public:
  AttentionErrors(const ir::Node& node, ExpectedOperands operands) : node_(node), operands_(operands) {
    node_.type.dtype = DType::F64;
    for (const Expected* operand : operands) values_.push_back(&operand->value);
    exact_ = eval::attend(node_, values_);
  }

  const Tensor& center() const { return has_heads() ? exact_.output : exact_.log_sum_exp; }

  Tensor radius(bool on_gpu) const {
    const double cap = attributes().params.soft_cap;
    // Scores are f32, and those that matter are about as large as their log-sum-exp.
    const Tensor score_error = zip(
        DType::F64, [&](double sum) { return std::isfinite(sum) ? 0x1p-20 * (16 + std::abs(sum) + cap) : 0; },
        exact_.log_sum_exp);
    const Tensor own = has_heads() ? result_radius(score_error, on_gpu) : score_error;
    const auto has_bounds = [](const Expected* operand) { return operand->bounds.has_value(); };
    return std::ranges::any_of(operands_, has_bounds) ? zip(DType::F64, std::plus<>(), own, inherited_radius()) : own;
  }

 private:
  bool has_heads() const { return node_.op == Op::Attention; }
  const ir::AttentionAttributes& attributes() const { return node_.get<ir::AttentionAttributes>(); }

  // With doubled scores the weights are the squares of the probabilities, so this gives the terms' Euclidean norm.
  eval::Attended with_squared_terms() const {
    ir::Node doubled = node_;
    auto& settings = std::get<ir::AttentionAttributes>(doubled.attributes);
    settings.params.scale *= 2;
    settings.params.soft_cap *= 2;
    auto operands = ir::AttentionOperands<const Tensor*>::of(settings, values_);
    const Tensor squares = zip(DType::F32, [](double x) { return x * x; }, *operands.values);
    operands.values = &squares;
    for (const Tensor* factor : std::vector(operands.value_factors)) operands.value_factors.push_back(factor);
    return eval::attend(doubled, operands.list(settings));
  }

  // Each probability errs on its own, by its rounding and by its score.
  Tensor result_radius(const Tensor& score_error, bool on_gpu) const {
    const auto given = ir::AttentionOperands<const Tensor*>::of(attributes(), values_);
    const double rounding = !on_gpu ? 0 : given.keys->type().dtype == DType::BF16 ? 0x1p-8 : 0x1p-11;
    const int64_t pages = given.page_table ? (*given.page_table)->type().shape[1] : 1;
    const auto keys = static_cast<double>(given.keys->type().shape[1] * pages);
    const int64_t size = node_.type.shape.back();
    const eval::Attended squares = with_squared_terms();
    const Tensor largest = row_maxima(squares.output, size);
    Tensor radius(center().type());
    for (int64_t row = 0; row < score_error.type().elements(); ++row) {
      if (!std::isfinite(exact_.log_sum_exp.at(row))) continue;
      const double weight = std::exp(squares.log_sum_exp.at(row) / 2 - exact_.log_sum_exp.at(row));
      const double error = 3 * (rounding + score_error.at(row));
      // Sums are truncated, and small probabilities are subnormal in f16.
      const double floor = 0x1p-22 * std::sqrt(keys * largest.at(row * size)) * weight;
      for (int64_t i = row * size; i < (row + 1) * size; ++i) {
        const double sum = std::abs(center().at(i));
        radius.set(i, error * weight * (std::sqrt(squares.output.at(i)) + sum) + floor + 0x1p-27 * (64 + keys) * sum);
      }
    }
    return radius;
  }

  // How far operands at the ends of their intervals move a head, with room for other ends.
  Tensor inherited_radius() const {
    std::deque<Tensor> copies;
    std::vector<const Tensor*> moved;
    for (const Expected* operand : operands_) {
      const bool moves = operand->bounds && ir::is_float(operand->value.type().dtype);
      moved.push_back(moves ? &copies.emplace_back(shaken(*operand)) : &operand->value);
    }
    const auto distance = [](double x, double y) { return std::isfinite(x) ? 4 * std::abs(x - y) : 0; };
    const Shape& shape = node_.type.shape;
    return row_maxima(zip(DType::F64, distance, center(), eval::evaluate_node(node_, moved)),
                      has_heads() ? shape.back() : node_.type.elements());
  }

  ir::Node node_;
  ExpectedOperands operands_;
  std::vector<const Tensor*> values_;
  eval::Attended exact_;
};

}  // namespace

Expected expected_attention(const ir::Node& node, ExpectedOperands operands, bool on_gpu) {
  if (node.type.elements() == 0) return {Tensor(node.type)};
  const AttentionErrors errors(node, operands);
  Expected expected{widened(errors.center(), node.type.dtype)};
  expected.bounds = around(expected.value, errors.center(), errors.radius(on_gpu));
  return expected;
}

Bounds pointwise_bounds(const ir::Node& node, const Tensor& value, ExpectedOperands operands, Slack slack) {
  return collect(value, [&](int64_t first, int64_t count) {
    Hull hull = pointwise_hull(node, operands, first, count);
    hull.widen(slack);
    return hull;
  });
}

Bounds movement_bounds(const ir::Node& node, ExpectedOperands operands) {
  if (node.op == Op::DynamicSlice || node.op == Op::Gather) return monotonic_bounds(node, operands, 1);
  return monotonic_bounds(node, operands,
                          node.op == Op::DynamicUpdateSlice || node.op == Op::Scatter ? 2 : operands.size());
}

Bounds reduce_bounds(const ir::Node& node, const Tensor& value, ExpectedOperands operands) {
  ir::Node ordered = node;
  Op& combiner = std::get<ir::ReduceAttributes>(ordered.attributes).combiner;
  if (combiner != Op::Add && combiner != Op::Multiply) {
    if (combiner != Op::Maximum) combiner = combiner == Op::Minimum || combiner == Op::And ? Op::Minimum : Op::Maximum;
    return monotonic_bounds(ordered, operands, 2);
  }
  // Each term is enlarged by its radius and by its share of the rounding errors; the radius is what that adds.
  const double terms = static_cast<double>(operands[0]->value.type().elements()) / value.type().elements();
  const double unit = !ir::is_float(node.type.dtype) ? 0 : node.type.dtype == DType::F64 ? 0x1p-50 : 0x1p-23;
  const double growth = unit * (combiner == Op::Add ? 4 + std::sqrt(terms) : 1);
  const auto reduced = [&](auto function) {
    const auto each = [&](const Expected* operand) {
      return zip(DType::F64, function, operand->value, radius_of(*operand));
    };
    const Tensor tensor = each(operands[0]);
    const Tensor initial = each(operands[1]);
    return evaluate_as(DType::F64, node, {&tensor, &initial});
  };
  const Tensor plain = reduced([](double x, double /*radius*/) { return std::abs(x); });
  const Tensor enlarged = reduced([&](double x, double radius) { return (std::abs(x) + radius) * (1 + growth); });
  return around(value, reduced([](double x, double /*radius*/) { return x; }),
                zip(DType::F64, std::minus<>(), enlarged, plain));
}

Bounds dot_bounds(const ir::Node& node, const Tensor& value, ExpectedOperands operands, DotSlack slack) {
  const auto dot = [&](const Tensor& a, const Tensor& b) {
    return evaluate_as(DType::F64, node, {&a, &b, operands.size() > 2 ? &operands[2]->value : nullptr});
  };
  const Tensor a_squared = squared(operands[0]->value);
  const Tensor b_squared = squared(operands[1]->value);
  const Tensor norm_squared = dot(a_squared, b_squared);
  Tensor variance = zip(DType::F64, [&](double x) { return x * slack.term * slack.term; }, norm_squared);
  const auto add_variance = [&](const Tensor& more) { variance = zip(DType::F64, std::plus<>(), variance, more); };
  if (operands[0]->bounds) add_variance(dot(squared(radius_of(*operands[0])), b_squared));
  if (operands[1]->bounds) add_variance(dot(a_squared, squared(radius_of(*operands[1]))));

  // A scale's error is common to many terms, so the terms' relative error applies to the sum as well.
  const auto radius = [&](double sum, double squares, double errors) {
    const double common = squares > 0 ? 2 * std::sqrt(errors / squares) : 0;
    return kDeviations * std::sqrt(errors) + slack.random * std::sqrt(squares) +
           (slack.biased + common) * std::abs(sum);
  };
  const Tensor center = bits_of(node.type.dtype) >= 32 ? value : dot(operands[0]->value, operands[1]->value);
  return around(value, center, zip(DType::F64, radius, center, norm_squared, variance));
}

}  // namespace fusemm::test
