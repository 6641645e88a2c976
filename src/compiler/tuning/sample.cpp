#include "compiler/tuning/sample.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/backend.h"

namespace fusemm::compiler {
namespace {

using plan::Batch;
using plan::Column;
using plan::Row;

constexpr double kBudget = 1 << 24;  // In scalar operations, of which a core does some hundred million a second.
constexpr double kProductsPerOperation = 16;

bool shares_rows(const Task& task) { return task.matmul() != nullptr && task.matmul()->shares_rows(); }

double cost_of(const Task& task, const plan::Point& extent) {
  const auto k = static_cast<double>(task.k());
  const double per_point = k / kProductsPerOperation + static_cast<double>(task.expression().values.size());
  const auto [batch, m, n] = extent;
  const double rows = static_cast<double>(m) * static_cast<double>(shares_rows(task) ? 1 : batch);
  const auto columns = static_cast<double>(n);
  return rows * (columns * per_point + k) + std::min(rows, static_cast<double>(batch)) * columns * k;
}

int64_t affordable_requests(const plan::Attention& attention) {
  if (attention.packed) return attention.requests;  // The tokens of the others would count as no request's.
  const double products =
      1.0 * attention.tokens * attention.heads() * attention.reach() * (attention.qk_size + attention.v_size);
  return std::clamp<int64_t>(static_cast<int64_t>(kBudget * kProductsPerOperation / products), 1, attention.requests);
}

plan::Point corner_of(const Task& task) {
  plan::Point extent = task.extent();
  if (task.route() != nullptr) return extent;
  if (task.attention() != nullptr) return {extent[Batch], affordable_requests(*task.attention()), extent[Column]};
  // A map keeps its rows whole, for their reductions. An axis keeps 2, since one of size 1 may have no terms.
  // Without its last groups, a matmul would take their rows for spare ones.
  const plan::Point least{shares_rows(task) ? extent[Batch] : 2, 2,
                          task.matmul() != nullptr ? 128 : std::max<int64_t>(extent[Column], 1)};
  while (cost_of(task, extent) > kBudget) {
    std::optional<plan::Axis> longest;
    for (const plan::Axis axis : plan::kAxes) {
      if (extent[axis] > least[axis] && (!longest || extent[axis] > extent[*longest])) longest = axis;
    }
    if (!longest) break;
    extent[*longest] = static_cast<int64_t>(std::bit_floor<std::uint64_t>(extent[*longest] - 1));
  }
  return extent;
}

/// For each buffer, whether it is an output that the corner alone gets right.
std::vector<bool> decided_outputs(const Task& task, plan::Axes cut) {
  std::vector<bool> decided(task.buffers.size());
  for (const plan::Access& output : task.outputs()) decided[output.buffer] = true;
  if (!task.has_expression()) return decided;
  const plan::Expression& expression = task.expression();
  std::vector<bool> needs_more;
  for (const plan::Value& value : expression.values) {
    needs_more.push_back((value.kind == plan::Value::Kind::Reduce && value.block == 0 && (value.axes & cut) != 0) ||
                         std::ranges::any_of(value.operands, [&](plan::ValueId id) -> bool { return needs_more[id]; }));
  }
  for (const plan::Store& store : expression.stores) {
    if (needs_more[store.value]) decided[store.access.buffer] = false;
  }
  return decided;
}

}  // namespace

Sample::Sample(const Task& task) : corner_(task) {
  const plan::Point extent = corner_of(task);
  for (const plan::Axis axis : plan::kAxes) {
    if (extent[axis] < task.extent()[axis]) cut_ |= plan::bit(axis);
  }
  if (auto* matmul = std::get_if<plan::Matmul>(&corner_.step.work)) {
    if (matmul->prologue) matmul->prologue->rows = matmul->prologue->rows / matmul->m * extent[Row];
    if (!is_whole()) matmul->combine.reset();  // A token's rows may lie anywhere.
    matmul->batch = extent[Batch];
    matmul->m = extent[Row];
    matmul->n = extent[Column];
  } else if (auto* attention = std::get_if<plan::Attention>(&corner_.step.work)) {
    attention->requests = extent[Row];
  } else if (auto* map = std::get_if<plan::Map>(&corner_.step.work)) {
    map->rows = extent[Row];
  }
}

void Sample::overwrite(std::span<const Memory> buffers) const {
  std::vector<std::vector<std::byte>> host;
  std::vector<void*> pointers;
  for (const Memory& buffer : buffers) pointers.push_back(host.emplace_back(buffer.read()).data());

  cpu::run(corner_.step, pointers);

  const std::vector<bool> decided = decided_outputs(corner_, cut_);
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    if (decided[id]) buffers[id].write(host[id]);
  }
}

}  // namespace fusemm::compiler
