#include "backends/cpu/interpreter.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>

#include "plan/features.h"

namespace fusemm::cpu {
namespace {

using host::Lane;
using plan::Column;
using plan::Point;
using plan::Value;
using plan::ValueId;

constexpr int64_t kChunkSize = plan::kLongestReach;

int64_t chunk_size(const plan::Expression& expression) {
  return round_up(kChunkSize, std::max<int64_t>(plan::reduced_block(expression), 1));
}

void raise_atomically(Lane& place, DType dtype, std::span<const Lane> lanes) {
  const std::atomic_ref<int64_t> maximum(place.whole);
  int64_t before = maximum.load(std::memory_order_relaxed);
  Lane after{};
  do {
    after = host::fold_lanes(ir::Op::Maximum, dtype, std::bit_cast<Lane>(before), lanes);
    // Which NaN arrives first is a matter of timing.
    if (ir::is_float(dtype) && std::isnan(after.real)) after.real = std::numeric_limits<float>::quiet_NaN();
  } while (std::bit_cast<int64_t>(after) != before &&
           !maximum.compare_exchange_weak(before, std::bit_cast<int64_t>(after), std::memory_order_relaxed));
}

}  // namespace

GridMaximum::GridMaximum(const Value& reduction, const Point& extent) : dtype_(reduction.dtype) {
  int64_t size = 1;
  for (const plan::Axis axis : {Column, plan::Row, plan::Batch}) {
    if ((reduction.axes & plan::bit(axis)) != 0) continue;
    strides_[axis] = size;
    size *= extent[axis];
  }
  maxima_.assign(size, host::to_lane(host::identity_of(ir::Op::Maximum, dtype_)));
}

int64_t GridMaximum::position(const Point& point) const {
  int64_t sum = 0;
  for (const plan::Axis axis : plan::kAxes) sum += point[axis] * strides_[axis];
  return sum;
}

void GridMaximum::raise(Point first, std::span<const Lane> lanes) {
  Lane* const maxima = &maxima_[position(first)];
  if (strides_[Column] == 0) return raise_atomically(*maxima, dtype_, lanes);
  for (std::size_t i = 0; i < lanes.size(); ++i) raise_atomically(maxima[i], dtype_, lanes.subspan(i, 1));
}

void GridMaximum::read(const Point& first, std::span<Lane> lanes) const {
  std::copy_n(&maxima_[position(first)], lanes.size(), lanes.begin());
  host::convert_lanes(lanes, dtype_, dtype_);
}

Launch::Launch(const plan::Expression& expression, const Point& extent, bool is_map, Memory memory)
    : expression(expression),
      extent(extent),
      memory(memory),
      schedule(expression, is_map),
      variation(expression.variation()) {
  for (const ValueId id : schedule.grid_maxima) maxima.try_emplace(id, expression.values[id], extent);
}

Interpreter::Interpreter(Launch& launch)
    : launch_(launch),
      width_(std::clamp<int64_t>(launch.extent[Column], 1, chunk_size(launch.expression))),
      lanes_(launch.expression.values.size() * width_),
      converted_(width_),
      row_totals_(launch.expression.values.size()) {}

void Interpreter::run(std::span<const Sweep> sweeps, const Point& first, int64_t columns,
                      const Accumulators& accumulators) {
  for (const ValueId id : launch_.schedule.row_reductions) {
    row_totals_[id] = host::to_lane(host::identity_of(value_of(id).op, value_of(id).dtype));
  }
  for (const Sweep& sweep : sweeps) {
    const auto spans = [&](plan::Axis axis) { return (sweep.axes & plan::bit(axis)) != 0; };
    if (!std::ranges::all_of(plan::kAxes, [&](plan::Axis axis) { return spans(axis) || first[axis] == 0; })) continue;
    const int64_t length = spans(Column) ? columns : 1;
    for (int64_t done = 0; done < length; done += width_) {
      Accumulators rest = accumulators;
      for (std::span<Lane>& each : rest) each = each.subspan(each.empty() ? 0 : done);
      run_chunk(sweep, {first[plan::Batch], first[plan::Row], first[Column] + done}, std::min(width_, length - done),
                rest);
    }
  }
}

void Interpreter::run_chunk(const Sweep& sweep, const Point& first, int64_t count, const Accumulators& accumulators) {
  for (const ValueId id : sweep.values) {
    const std::span<Lane> lanes = lanes_of(id, count);
    if (varies_in_row(id)) {
      compute(id, first, lanes, accumulators);
    } else {
      compute(id, first, lanes.first(1), accumulators);
      std::ranges::fill(lanes.subspan(1), Lane(lanes[0]));
    }
  }
  for (const ValueId id : sweep.reductions) reduce(id, first, count);
  for (const plan::Store& each : sweep.stores) store(each, first, count);
}

void Interpreter::compute(ValueId id, const Point& first, std::span<Lane> out, const Accumulators& accumulators) {
  const Value& value = value_of(id);
  switch (value.kind) {
    case Value::Kind::Constant: out[0] = host::to_lane(host::convert(value.constant, value.dtype)); break;
    case Value::Kind::Accumulator:
      for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = accumulators.at(value.accumulator)[value.move(i)];
      break;
    case Value::Kind::Coordinate:
      for (int64_t i = 0; i < std::ssize(out); ++i) out[i].whole = first[std::countr_zero(value.axes)] + i;
      break;
    case Value::Kind::Load: load(value, first, out); break;
    case Value::Kind::Pointwise: {
      std::array<const Lane*, 3> operands{};
      for (std::size_t i = 0; i < value.operands.size(); ++i) operands[i] = lanes_of(value.operands[i], 1).data();
      host::apply_lanes(value.op, value.dtype, value_of(value.operands.back()).dtype, operands, out);
      break;
    }
    case Value::Kind::Reduce:
      if (value.block != 0) {
        reduce_blocks(value, out);
      } else if (const auto found = launch_.maxima.find(id); found != launch_.maxima.end()) {
        found->second.read(first, out);
      } else {
        out[0] = row_totals_[id];
        host::convert_lanes(out, value.dtype, value.dtype);
      }
      break;
  }
}

void Interpreter::load(const Value& value, Point first, std::span<Lane> out) {
  if (value.operands.empty()) return launch_.memory.load(value.access, first, value.dtype, out);
  const std::span<const Lane> shifts = lanes_of(value.operands[0], std::ssize(out));
  const int64_t step = varies_in_row(value.operands[0]) ? 1 : std::ssize(out);
  for (int64_t i = 0; i < std::ssize(out); i += step, first[Column] += step) {
    launch_.memory.load(value.access, first, value.dtype, out.subspan(i, step), shifts[i].whole);
  }
}

void Interpreter::reduce(ValueId id, const Point& first, int64_t count) {
  const Value& value = value_of(id);
  const std::span<const Lane> lanes = lanes_of(value.operands[0], count);
  if (const auto found = launch_.maxima.find(id); found != launch_.maxima.end()) {
    found->second.raise(first, lanes);
  } else {
    row_totals_[id] = host::fold_lanes(value.op, value.dtype, row_totals_[id], lanes);
  }
}

void Interpreter::reduce_blocks(const Value& value, std::span<Lane> out) {
  const std::span<const Lane> lanes = lanes_of(value.operands[0], std::ssize(out));
  const Lane identity = host::to_lane(host::identity_of(value.op, value.dtype));
  for (int64_t i = 0; i < std::ssize(out); i += value.block) {
    std::ranges::fill(out.subspan(i, value.block),
                      host::fold_lanes(value.op, value.dtype, identity, lanes.subspan(i, value.block)));
  }
  host::convert_lanes(out, value.dtype, value.dtype);
}

void Interpreter::store(const plan::Store& store, const Point& first, int64_t count) {
  const std::span<Lane> lanes = std::span(converted_).first(count);
  std::ranges::copy(lanes_of(store.value, count), lanes.begin());
  host::convert_lanes(lanes, value_of(store.value).dtype, store.access.dtype);
  if (!store.shift && !store.section && store.block == 0) return launch_.memory.store(store.access, first, lanes);
  for (int64_t i = 0; i < count; ++i) {
    const Point point{first[plan::Batch], first[plan::Row], first[Column] + i};
    if (store.block != 0 && point[Column] % store.block != 0) continue;
    if (store.section && !store.section->contains(point[Column])) continue;
    if (store.mask && lanes_of(*store.mask, count)[i].whole == 0) continue;
    const int64_t shift = store.shift ? lanes_of(*store.shift, count)[i].whole : 0;
    launch_.memory.store(store.access, point, lanes.subspan(i, 1), shift);
  }
}

}  // namespace fusemm::cpu
