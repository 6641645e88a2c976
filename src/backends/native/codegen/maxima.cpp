#include "backends/native/codegen/maxima.h"

#include <algorithm>
#include <set>

#include "support/integers.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using plan::ValueId;

constexpr std::array kInnermostFirst{plan::Column, plan::Row, plan::Batch};

/// Along an axis of size 1 there is nothing to keep, and plans may name it or not.
plan::Axes significant(plan::Axes axes, const plan::Point& extent) {
  for (const plan::Axis axis : plan::kAxes) {
    if (extent[axis] == 1) axes &= ~plan::bit(axis);
  }
  return axes;
}

}  // namespace

GridMaxima::GridMaxima(const Emitter& emitter, bool has_row_reductions) {
  for (const plan::Value& value : emitter.expression().values) {
    const auto id = static_cast<ValueId>(late_.size());
    const bool is_local = value.block != 0 || (has_row_reductions && value.axes == plan::bit(plan::Column));
    const bool is_maximum = value.kind == plan::Value::Kind::Reduce && !is_local;
    late_.push_back(is_maximum ||
                    std::ranges::any_of(value.operands, [&](ValueId operand) { return is_late(operand); }));
    if (!is_maximum) continue;

    const plan::Axes kept = significant(emitter.variation(id), emitter.extent());
    is_wide_ = value.dtype == DType::S64;
    int64_t count = is_wide_ ? 2 : 1;
    words_ = round_up(words_, count);
    plan::Access slots{.buffer = -1, .base = words_};
    for (const plan::Axis axis : kInnermostFirst) {
      if ((kept & plan::bit(axis)) == 0) continue;
      slots.terms.push_back({.axis = axis, .stride = count});
      count *= emitter.extent()[axis];
    }
    words_ += count;
    values_.push_back(id);
    kept_.push_back(kept);
    slots_.push_back(slots);
  }
}

int64_t GridMaxima::state_bytes() const { return values_.empty() ? 0 : 4 * words_; }

std::string GridMaxima::members(Emitter& emitter) const {
  std::string keeps;
  std::string slots;
  for (std::size_t n = 0; n < values_.size(); ++n) {
    keeps += format("  if (n == {}) return {};\n", n, kept_[n]);
    slots += format("  if (n == {}) return p.state + {};\n", n, emitter.offset(slots_[n]));
  }
  std::string loops;
  for (const plan::Axes kept : std::set(kept_.begin(), kept_.end())) loops += finish(emitter, kept);
  return format(
      "using Maximum = {};\nstatic constexpr int kMaxima = {};\n"
      "static DEVICE constexpr int keeps(int n) {{\n{}  return 0;\n}}\n"
      "template <class Integer>\n"
      "static DEVICE uint32* slot(const Arguments& p, int n, Integer batch, Integer row, Integer column) {{\n"
      "{}  return nullptr;\n}}\n"
      "static DEVICE void finish(const Arguments& p, int thread, int threads) {{\n{}}}\n",
      is_wide_ ? "int64" : "float", values_.size(), keeps, slots, indent(loops));
}

/// One loop over the points of `kept`, for all the maxima that keep those axes.
std::string GridMaxima::finish(Emitter& emitter, plan::Axes kept) const {
  std::string body = "auto rest = i;\n";
  int64_t count = 1;
  for (const plan::Axis axis : kInnermostFirst) {
    const bool spans = (kept & plan::bit(axis)) != 0;
    const std::string size = spans ? emitter.arguments().number(emitter.extent()[axis]) : "1";
    body += format("const int64 {} = rest % uint32({});\nrest /= uint32({});\n", coordinate_name(axis), size, size);
    count *= spans ? emitter.extent()[axis] : 1;
  }
  if (count > INT32_MAX) fail("a maximum with {} results is too large for one kernel", count);

  std::vector<ValueId> roots;
  std::string stores;
  for (const plan::Store& store : emitter.expression().stores) {
    if (!is_late(store.value) || significant(store.axes, emitter.extent()) != kept) continue;
    const Emitter::Output output = emitter.output(store);
    const std::string buffer = emitter.arguments().pointer(store.access.buffer);
    roots.push_back(output.source);
    stores += format("store<{}>({}, {}, {});\n", output.format, buffer, emitter.offset(store.access), output.value);
  }
  body += emitter.statements(roots, [&](ValueId id) {
    const auto n = std::ranges::find(values_, id) - values_.begin();
    if (n == std::ssize(values_)) return std::string();
    return format("take_{}maximum(slot(p, {}, batch, row, column))", is_wide_ ? "wide_" : "", n);
  });
  return format("for (uint32 i = thread; i < {}; i += threads) {{\n{}}}\n", emitter.arguments().number(count),
                indent(body + stores));
}

}  // namespace fusemm::native
