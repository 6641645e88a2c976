#include "passes/packing/layouts.h"

#include <algorithm>

#include "passes/fusion/planner.h"
#include "passes/steps/builder.h"

namespace fusemm::passes {
namespace {

using plan::Access;

// The point that lies at `position`, or would if the extent were large enough.
Frame point_at(const Index& position, std::vector<plan::Term> terms) {
  std::ranges::stable_sort(terms, std::greater<>(), &plan::Term::stride);
  Frame point;
  Index rest = position;
  for (const plan::Term& term : terms) {
    const auto [digit, lower] = divide(rest, term.stride);
    point[term.axis] = point[term.axis] + digit * term.divisor;
    rest = lower;
  }
  return point;
}

}  // namespace

Arrangement k_major(DType dtype, const Point& extent) {
  const auto [batch, row, k] = frame_of(extent);
  const int64_t length = padded_row(dtype, extent[Column]);
  return {to_access(0, dtype, (batch * extent[Row] + row) * length + k).terms, extent[Batch] * extent[Row], length,
          "K-major"};
}

plan::Map copying(const Access& from, const Access& to, const Point& extent) {
  plan::Map map{extent[Batch] * extent[Row], extent[Column]};
  const Frame point = frame_of(map.extent());
  const auto [batch, row] = divide(point[Row], extent[Row]);
  const Frame frame{batch, row, point[Column]};
  Builder builder;
  const Index source = substitute(to_index(from, extent), frame, builder.namer());
  builder.store(builder.load(from.buffer, from.dtype, source),
                to_access(to.buffer, to.dtype, substitute(to_index(to, extent), frame)));
  map.body = builder.finish();
  return map;
}

plan::Map filling(const Access& from, plan::BufferId to, const Arrangement& arrangement, const Point& extent) {
  plan::Map map{arrangement.lines, arrangement.line_length};
  const Frame frame = frame_of(map.extent());
  const Index position = frame[Row] * map.columns + frame[Column];
  Builder builder;
  Frame point = point_at(position, arrangement.terms);
  for (const Axis axis : plan::kAxes) point[axis] = builder.clamp(point[axis], extent[axis]);
  const Index source = substitute(to_index(from, extent), point, builder.namer());
  builder.store(builder.load(from.buffer, from.dtype, source), to_access(to, from.dtype, position));
  map.body = builder.finish();
  return map;
}

}  // namespace fusemm::passes
