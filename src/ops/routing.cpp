// Of fusemm/experts.h: choosing experts, sorting the choices, and adding up their results.

#include <limits>

#include "fusemm/experts.h"
#include "ir/public.h"
#include "ops/top_k.h"
#include "support/text.h"

namespace fusemm {
namespace {

// Positions in the tables are S32.
constexpr int64_t kMostChoices = 1 << 29;
constexpr int64_t kMostExperts = 1 << 15;
constexpr double kLowest = -std::numeric_limits<double>::infinity();

// 0, 1, 2, ... along each row.
Value counting(const Value& sibling, int64_t rows, int64_t count) {
  return ir::emit_beside(sibling, {ir::Op::Iota, {DType::S32, {rows, count}}, {}, ir::DimensionAttributes{{1}}});
}

Value column_of(const Value& matrix, int64_t column) {
  return slice(matrix, {0, column}, {matrix.shape()[0], column + 1});
}

void check_router(const Value& logits, int64_t k, const RouterOptions& options) {
  const auto refuse = [&](std::string_view cause) { fail("choose_experts({}): {}", to_string(logits.type()), cause); };
  if (logits.rank() != 2 || !ir::is_float(logits.dtype())) refuse("the logits must be floats of shape [T,G]");
  const int64_t experts = logits.shape()[1], groups = options.groups, top_groups = options.top_groups;
  if (groups < 1 || experts % groups != 0 || top_groups < 1 || top_groups > groups)
    refuse(format("{} of {} groups: the groups must be of one size, and at least one is taken", top_groups, groups));
  if (const int64_t most = experts / groups * top_groups; k < 1 || k > most)
    refuse(format("k is {}, but must be from 1 to the {} experts that a token can choose from", k, most));
  if (options.bias && (options.bias->shape() != Shape{experts} || !ir::is_float(options.bias->dtype())))
    refuse(format("the bias is {}, but must be floats of shape [{}]", to_string(options.bias->type()), experts));
  if (options.shared_experts < 0) refuse(format("there cannot be {} shared experts", options.shared_experts));
}

// As reductions, which share a step with what comes before them.
Value sum_of_best_two(const Value& grouped) {
  const Value best = reduce_max(grouped, {-1}, true);
  const Value is_best = equal(grouped, best);
  const Value next = reduce_max(select(is_best, kLowest, grouped), {-1}, true);
  return best + select(reduce_sum(convert(is_best, DType::S32), {-1}, true) > 1, best, next);
}

Value within_best_groups(const Value& scores, const RouterOptions& options) {
  const int64_t tokens = scores.shape()[0], groups = options.groups, size = scores.shape()[1] / groups;
  const Value grouped = reshape(scores, {tokens, groups, size});
  const Value merits = options.bias && size > 1 ? sum_of_best_two(grouped) : reduce_max(grouped, {-1});
  const Value best = top_k(reshape(merits, {tokens, groups}), options.top_groups).indices;
  const Value group = counting(scores, tokens, groups);
  Value is_taken = equal(group, column_of(best, 0));
  for (int64_t i = 1; i < options.top_groups; ++i) is_taken = is_taken | equal(group, column_of(best, i));
  return reshape(select(reshape(is_taken, {tokens, groups, 1}), grouped, kLowest), scores.shape());
}

Value weights_of(const Value& logits, const Value& indices, const RouterOptions& options) {
  const Value chosen = ops::take_along_rows(logits, indices);
  if (options.scoring == Scoring::Softmax)
    return options.renormalize ? softmax(chosen) : ops::take_along_rows(softmax(logits), indices);
  constexpr double kTiny = 1e-20;  // Every score may underflow.
  const Value scores = logistic(chosen);
  return options.renormalize ? scores / (reduce_sum(scores, {1}, true) + kTiny) : scores;
}

}  // namespace

Choices choose_experts(const Value& logits, int64_t k, const RouterOptions& options) {
  check_router(logits, k, options);
  const Value wide = convert(logits, DType::F32);
  // Scores rise with their logits, so only a bias needs them all.
  Value ranked = wide;
  if (options.bias)
    ranked =
        (options.scoring == Scoring::Softmax ? softmax(wide) : logistic(wide)) + convert(*options.bias, DType::F32);
  if (options.top_groups < options.groups) ranked = within_best_groups(ranked, options);
  const Value indices = top_k(ranked, k).indices;
  const Value weights = weights_of(wide, indices, options) * options.scale;
  if (options.shared_experts == 0) return {indices, weights};
  const auto [tokens, experts] = std::pair(logits.shape()[0], logits.shape()[1]);
  const Value shared = counting(logits, tokens, options.shared_experts) + static_cast<double>(experts);
  return {concatenate({indices, shared}, 1), pad(weights, 1, {0, 0}, {0, options.shared_experts})};
}

Routing route(const Value& indices, int64_t experts) {
  const auto refuse = [&](std::string_view cause) { fail("route({}): {}", to_string(indices.type()), cause); };
  if (indices.rank() != 2 || !ir::is_integer(indices.dtype()) || indices.shape()[1] == 0) {
    refuse("the indices must be integers of shape [T,k], with k at least 1");
  }
  const int64_t choices = indices.type().elements();
  if (experts < 1 || experts > kMostExperts || choices > kMostChoices) {
    refuse(
        format("there must be 1 to {} experts, not {}, and at most {} indices", kMostExperts, experts, kMostChoices));
  }
  const TensorType type{DType::S32, {experts + ir::kRouteTables * choices}};
  const Value tables =
      choices == 0 ? ir::constant_beside(indices, Tensor(type)) : ir::emit(ir::Op::Route, {indices}, {}, type);
  const auto table = [&](int64_t i) { return slice(tables, {experts + i * choices}, {experts + (i + 1) * choices}); };
  return {slice(tables, {0}, {experts}), table(0), reshape(table(1), indices.shape()), table(2)};
}

Value combine(const Value& y, const Routing& routing, const Value& weights) {
  const Value& rows = routing.rows;
  if (y.rank() != 2 || !ir::is_float(y.dtype()) || rows.rank() != 2 || rows.shape()[1] == 0 ||
      y.shape()[0] != rows.type().elements() || weights.shape() != rows.shape()) {
    fail("combine({}, {}): expected floats of shape [{},N] and weights of shape [{}]", to_string(y.type()),
         to_string(weights.type()), rows.type().elements(), join(rows.shape(), ","));
  }
  const DType wide = ir::promote(y.dtype(), DType::F32);
  const auto term = [&](int64_t choice) {
    const Value row = column_of(rows, choice);
    const Value result = take(y, reshape(row, {rows.shape()[0]}), 0);
    return select(row >= 0, convert(result, wide) * convert(column_of(weights, choice), wide), 0);
  };
  Value sum = term(0);
  for (int64_t choice = 1; choice < rows.shape()[1]; ++choice) sum = sum + term(choice);
  return convert(sum, y.dtype());
}

}  // namespace fusemm
