#include "eval/operations.h"

#include <algorithm>
#include <optional>

#include "eval/elements.h"
#include "host/matmul.h"
#include "host/routing.h"
#include "ir/layout.h"

namespace fusemm::eval {
namespace {

using host::Lane;
using ir::Dims;

int64_t size_of(const Tensor& tensor, const Dims& dimensions) {
  return TensorType{.shape = ir::pick(tensor.type().shape, dimensions)}.elements();
}

// A tensor with its dimensions in a given order, copied only if that is not their own.
class Arranged {
 public:
  Arranged(const Tensor& tensor, const Dims& order) : original_(tensor) {
    if (!std::ranges::is_sorted(order)) copy_ = transposed(tensor, order);
  }
  const Tensor& get() const { return copy_ ? *copy_ : original_; }

 private:
  const Tensor& original_;
  std::optional<Tensor> copy_;
};

Tensor iota(const ir::Node& node) {
  const int64_t dimension = node.dimensions()[0];
  const int64_t stride = ir::row_major_strides(node.type.shape)[dimension];
  return generate(node.type, [&](int64_t index, std::span<Lane> lanes) {
    for (Lane& lane : lanes) lane.whole = index++ / stride % node.type.shape[dimension];
    host::convert_lanes(lanes, DType::S64, node.type.dtype);
  });
}

Tensor pointwise(const ir::Node& node, Operands operands) {
  return generate(node.type, [&](int64_t first, std::span<Lane> lanes) {
    std::array<Chunk, 3> in;
    for (std::size_t i = 0; i < operands.size(); ++i)
      host::read_lanes(*operands[i], first, std::span(in[i]).first(lanes.size()));
    const std::array<const Lane*, 3> pointers{in[0].data(), in[1].data(), in[2].data()};
    host::apply_lanes(node.op, node.type.dtype, operands.back()->type().dtype, pointers, lanes);
  });
}

// One side of a dot, as [batch, row, k].
struct Factor {
  Factor(const Tensor& tensor, const Dims& batch, const Dims& contracting)
      : free(ir::other_dimensions(std::ssize(tensor.type().shape), ir::concatenated(batch, contracting))),
        rows(size_of(tensor, free)),
        batch_step(batch.empty() ? 0 : rows),
        k_size(size_of(tensor, contracting)),
        elements(tensor, ir::concatenated(ir::concatenated(batch, free), contracting)) {}

  host::Matmul::Reader reader(DType wide) const {
    return [this, wide](int64_t batch, int64_t row, int64_t k, std::span<Lane> lanes) {
      read_as(wide, elements.get(), (batch * batch_step + row) * k_size + k, lanes);
    };
  }

  Dims free;
  int64_t rows, batch_step, k_size;
  Arranged elements;
};

// Masked rows, of which nothing is promised, are 0.
Tensor dot(const ir::Node& node, Operands operands) {
  const auto& dot = node.get<ir::DotAttributes>();
  const Factor a(*operands[0], dot.lhs_batch, dot.lhs_contracting);
  const Factor b(*operands[1], dot.rhs_batch, dot.rhs_contracting);
  const DType wide = ir::is_float(node.type.dtype) ? DType::F64 : DType::S64;
  host::Matmul matmul{
      size_of(*operands[1], dot.rhs_batch), a.rows, b.rows, a.k_size, wide, a.reader(wide), b.reader(wide)};
  if (dot.grouped != ir::Grouped::No)
    matmul.ranges = deal_rows(*operands[2], a.rows, dot.grouped == ir::Grouped::Masked);
  Tensor result(node.type);
  host::multiply(matmul, [&](const host::Tile& tile) {
    for (int64_t i = 0; i < tile.rows; ++i) {
      host::convert_lanes(tile.row_of_accumulators(i), wide, node.type.dtype);
      host::write_lanes(result, (tile.batch * a.batch_step + tile.row + i) * matmul.n + tile.column,
                        tile.row_of_accumulators(i));
    }
  });
  return result;
}

Tensor row_groups(const TensorType& type, const Tensor& counts) {
  Tensor groups(type);
  for (const host::RowRange& range : deal_rows(counts, type.elements(), false)) {
    for (int64_t row = range.begin; row < range.end; ++row) groups.set(row, static_cast<double>(range.batch));
  }
  return groups;
}

std::vector<int64_t> integers_of(const Tensor& tensor) {
  std::vector<int64_t> numbers;
  for (int64_t i = 0; i < tensor.type().elements(); ++i)
    numbers.push_back(std::get<int64_t>(host::convert(host::element_of(tensor, i), DType::S64)));
  return numbers;
}

Tensor top_k(const TensorType& type, const Tensor& scores) {
  Tensor indices(type);
  const int64_t k = type.shape.back();
  std::vector<double> line(scores.type().shape.back());
  for (int64_t row = 0; row * k < type.elements(); ++row) {
    for (int64_t i = 0; i < std::ssize(line); ++i) line[i] = scores.at(row * std::ssize(line) + i);
    for (int64_t i = row * k; const int64_t place : host::top_k(line, k)) indices.set(i++, static_cast<double>(place));
  }
  return indices;
}

Tensor route(const TensorType& type, const Tensor& indices) {
  const int64_t experts = type.elements() - ir::kRouteTables * indices.type().elements();
  const std::vector<int64_t> tables = host::sort_by_expert(integers_of(indices), indices.type().shape[1], experts);
  return {type, std::vector<double>(tables.begin(), tables.end())};
}

Tensor reduce(const ir::Node& node, const Tensor& tensor, const Tensor& initial) {
  const auto& reduce = node.get<ir::ReduceAttributes>();
  const Dims kept = ir::other_dimensions(std::ssize(tensor.type().shape), reduce.dimensions);
  const Arranged rows(tensor, ir::concatenated(kept, reduce.dimensions));
  const int64_t length = size_of(tensor, reduce.dimensions);
  Tensor result(node.type);
  parallel_for(node.type.elements(), ceil_div(64 * kChunkSize, length + 1), [&](int64_t begin, int64_t end) {
    Chunk chunk;
    for (int64_t row = begin; row < end; ++row) {
      Lane total{};
      host::read_lanes(initial, 0, {&total, 1});
      for (int64_t first = 0; first < length; first += kChunkSize) {
        const std::span<Lane> lanes = std::span(chunk).first(std::min(kChunkSize, length - first));
        host::read_lanes(rows.get(), row * length + first, lanes);
        total = host::fold_lanes(reduce.combiner, tensor.type().dtype, total, lanes);
      }
      host::write_lanes(result, row, {&total, 1});
    }
  });
  return result;
}

}  // namespace

std::vector<host::RowRange> deal_rows(const Tensor& counts, int64_t rows, bool masked) {
  return host::deal_rows(integers_of(counts), rows, masked);
}

Tensor evaluate_node(const ir::Node& node, Operands operands) {
  if (node.type.elements() == 0) return Tensor(node.type);
  switch (node.op) {
    case ir::Op::Constant: return node.literal();
    case ir::Op::Iota: return iota(node);
    case ir::Op::Dot: return dot(node, operands);
    case ir::Op::RowGroups: return row_groups(node.type, *operands[0]);
    case ir::Op::TopK: return top_k(node.type, *operands[0]);
    case ir::Op::Route: return route(node.type, *operands[0]);
    case ir::Op::Attention: return attend(node, operands).output;
    case ir::Op::AttentionLogSumExp: return attend(node, operands).log_sum_exp;
    case ir::Op::Reduce: return reduce(node, *operands[0], *operands[1]);
    default: return ir::is_pointwise(node.op) ? pointwise(node, operands) : move_data(node, operands);
  }
}

}  // namespace fusemm::eval
