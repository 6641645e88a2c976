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

}  // namespace

Attended attend(const ir::Node& node, Operands operands) {
  const auto& attributes = node.get<ir::AttentionAttributes>();
  const auto given = ir::AttentionOperands<const Tensor*>::of(attributes, operands);
  const Shape& query = given.query->type().shape;
  const Shape& cache = given.keys->type().shape;
  host::Attending attending{.requests = query[0],
                            .tokens = query[1],
                            .kv_heads = cache[2],
                            .group = query[2] / cache[2],
                            .head_size = query[3],
                            .pages = cache[0],
                            .page_size = cache[1],
                            .scale = attributes.scale,
                            .soft_cap = attributes.soft_cap,
                            .window = attributes.window,
                            .query = reader_of(*given.query),
                            .keys = reader_of(*given.keys)};
  if (node.op == ir::Op::Attention) attending.values = reader_of(*given.values);
  if (const Tensor* lengths = given.lengths.value_or(nullptr)) {
    attending.length = [lengths](int64_t request) { return static_cast<int64_t>(lengths->at(request)); };
  }
  if (const Tensor* table = given.page_table.value_or(nullptr)) {
    attending.pages_per_request = table->type().shape[1];
    attending.page = elements_of<int64_t>(*table);
  }
  for (const Tensor* factor : given.score_factors) attending.score_factors.push_back(elements_of<double>(*factor));
  for (const Tensor* factor : given.value_factors) attending.value_factors.push_back(elements_of<double>(*factor));

  Attended attended{Tensor({node.type.dtype, query}),
                    Tensor({ir::promote(node.type.dtype, DType::F32), {query[0], query[1], query[2]}})};
  host::attend(attending, [&](int64_t request, int64_t row, std::span<host::Lane> result, double log_sum_exp) {
    const int64_t head = request * query[1] * query[2] + row;
    host::write_lanes(attended.output, head * query[3], result);
    attended.log_sum_exp.set(head, log_sum_exp);
  });
  return attended;
}

}  // namespace fusemm::eval
