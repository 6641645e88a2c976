#include "ir/attention.h"

#include "eval/operations.h"
#include "host/attention.h"

namespace fusemm::eval {
namespace {

host::Attending::Reader reader_of(const Tensor& heads) {
  const Shape& shape = heads.type().shape;
  return [&heads, rows = shape[1] * shape[2]](int64_t batch, int64_t row, std::span<host::Lane> lanes) {
    host::read_lanes(heads, (batch * rows + row) * std::ssize(lanes), lanes);
  };
}

template <class Number>
std::function<Number(int64_t, int64_t)> elements_of(const Tensor& matrix) {
  return [&matrix](int64_t i, int64_t j) { return static_cast<Number>(matrix.at(i * matrix.type().shape[1] + j)); };
}

std::function<int64_t(int64_t)> integers_of(const std::optional<const Tensor*>& vector) {
  if (!vector) return nullptr;
  return [tensor = *vector](int64_t i) { return static_cast<int64_t>(tensor->at(i)); };
}

}  // namespace

Attended attend(const ir::Node& node, Operands operands) {
  const auto& attributes = node.get<ir::AttentionAttributes>();
  const auto given = ir::AttentionOperands<const Tensor*>::of(attributes, operands);
  std::vector<TensorType> types;
  for (const Tensor* operand : operands) types.push_back(operand->type());
  host::Attending attending{ir::attention_sizes(attributes, types), attributes.params, reader_of(*given.query),
                            reader_of(*given.keys)};
  if (node.op == ir::Op::Attention) attending.values = reader_of(*given.values);
  attending.length = integers_of(given.lengths);
  attending.start = integers_of(given.starts);
  attending.query_start = integers_of(given.query_starts);
  if (given.page_table) attending.page = elements_of<int64_t>(**given.page_table);
  for (const Tensor* factor : given.score_factors) attending.score_factors.push_back(elements_of<double>(*factor));
  for (const Tensor* factor : given.value_factors) attending.value_factors.push_back(elements_of<double>(*factor));

  const Shape& query = given.query->type().shape;
  Attended attended{Tensor({node.type.dtype, {query[0], query[1], query[2], attending.v_size}}),
                    Tensor({ir::promote(node.type.dtype, DType::F32), {query[0], query[1], query[2]}})};
  host::attend(attending, [&](int64_t batch, int64_t row, std::span<host::Lane> result, double log_sum_exp) {
    const int64_t head = batch * query[1] * query[2] + row;
    host::write_lanes(attended.output, head * attending.v_size, result);
    attended.log_sum_exp.set(head, log_sum_exp);
  });
  return attended;
}

}  // namespace fusemm::eval
