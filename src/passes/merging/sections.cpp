#include "passes/merging/sections.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "passes/steps/builder.h"
#include "plan/features.h"
#include "plan/verify.h"

namespace fusemm::passes {
namespace {

using plan::ColumnMove;
using plan::Value;
using Kind = Value::Kind;

// Adds an expression's values to a builder, as they are at the points that `frame` gives.
class Copier {
 public:
  // `replace` gives what stands for a value, or nothing to copy it.
  using Replace = std::function<std::optional<ValueId>(ValueId, Copier&)>;

  Copier(Builder& builder, const plan::Expression& source, const Point& extent, Frame frame, Replace replace)
      : builder_(builder), source_(source), extent_(extent), frame_(std::move(frame)), replace_(std::move(replace)) {}

  ValueId operator()(ValueId id) {
    if (const auto found = copies_.find(id); found != copies_.end()) return found->second;
    const std::optional<ValueId> replacement = replace_(id, *this);
    return copies_[id] = replacement ? *replacement : copy(source_.values[id]);
  }

 private:
  ValueId copy(Value value) {
    for (ValueId& operand : value.operands) operand = (*this)(operand);
    if (value.kind == Kind::Coordinate) return builder_.compute(frame_.at(std::countr_zero(value.axes)));
    if (value.kind != Kind::Load) return builder_.add(std::move(value));
    Index offset = substitute(to_index(value.access, extent_), frame_, builder_.namer());
    if (!value.operands.empty()) offset = offset + Builder::variable(value.operands[0], INT32_MAX);
    return builder_.cast(builder_.load(value.access.buffer, value.access.dtype, offset), value.dtype);
  }

  Builder& builder_;
  const plan::Expression& source_;
  Point extent_;
  Frame frame_;
  Replace replace_;
  std::map<ValueId, ValueId> copies_;
};

// Where a move takes each of `count` columns.
Index moved_columns(const ColumnMove& move, int64_t count) {
  const auto end = static_cast<int64_t>(std::bit_ceil<std::uint64_t>(move.mask + 1));
  std::vector<Digit> digits{{Column, end, 0, count, end}};
  for (int64_t place = 1; place < end; place *= 2) {
    if ((move.mask & place) == 0) digits.push_back({Column, place, 2, count, place});
  }
  return {move.bits, std::move(digits)};
}

class Absorber {
 public:
  Absorber(const plan::Matmul& matmul, const plan::Map& map)
      : matmul_(matmul), epilogue_(matmul.epilogue), map_(map), size_(map.rows * map.columns / matmul.m) {}

  std::optional<plan::Expression> run() {
    if (size_ == 0 || size_ % plan::kShortestReach != 0 || size_ * matmul_.m != map_.rows * map_.columns) return {};
    const Frame section = frame_of({1, matmul_.m, size_});
    const auto [row, column] = divide(section[Row] * size_ + section[Column], map_.columns);
    local_ = {0, row, column};
    if (!row.is_known() || !find_sources()) return {};

    keep_epilogue();
    // A section starts at a multiple of its size, so the remainder counts its columns.
    const Frame whole{0, section[Row], Index(0, {{Column, 1, size_, matmul_.n}})};
    const Frame frame{0, substitute(row, whole), substitute(column, whole)};
    if (!frame[Row].is_known() || !frame[Column].is_known()) return {};
    Copier copy(builder_, map_.body, map_.extent(), frame,
                [&](ValueId id, Copier& copier) { return replace_in_map(id, copier); });
    for (plan::Store store : map_.body.stores) {
      const Index offset = substitute(to_index(store.access, map_.extent()), frame);
      if (!offset.is_known()) return {};
      store.access = to_access(store.access.buffer, store.access.dtype, offset);
      store.value = copy(store.value);
      if (store.shift) store.shift = copy(*store.shift);
      if (store.mask) store.mask = copy(*store.mask);
      if ((store.axes & bit(Column)) == 0) store.block = map_.columns;
      store.axes = plan::kAllAxes;
      if (size_ != matmul_.n) store.section = {*begin_, *begin_ + size_};
      builder_.store(std::move(store));
    }
    return fits_ ? std::optional(builder_.finish()) : std::nullopt;
  }

 private:
  // What a load of the map finds: the value of one of the epilogue's stores, at a moved column.
  struct Source {
    const plan::Store* store = nullptr;
    ColumnMove move;
  };

  bool find_sources() {
    for (ValueId id = 0; id < std::ssize(map_.body.values); ++id) {
      const Value& value = map_.body.values[id];
      if (value.kind == Kind::Reduce && (value.axes != bit(Column) || size_ % map_.columns != 0)) return false;
      const auto store = std::ranges::find(epilogue_.stores, value.access.buffer,
                                           [](const plan::Store& each) { return each.access.buffer; });
      if (value.kind != Kind::Load || store == epilogue_.stores.end()) continue;
      const std::optional<ColumnMove> move = locate(value, *store);
      if (!move) return false;
      sources_[id] = {&*store, *move};
    }
    return begin_.has_value();
  }

  // The two ends of the first run tell what the move would have to be, and the indices whether it is.
  std::optional<ColumnMove> locate(const Value& load, const plan::Store& store) {
    if (!load.operands.empty() || store.shift || store.axes != plan::kAllAxes ||
        load.access.dtype != store.access.dtype)
      return std::nullopt;
    const Index read = substitute(to_index(load.access, map_.extent()), local_);
    if (!read.is_known()) return std::nullopt;
    const plan::Section written = store.section.value_or(plan::Section{0, matmul_.n});
    const auto found = std::ranges::find(store.access.terms, Column, &plan::Term::axis);
    const plan::Term term = found == store.access.terms.end() ? plan::Term{} : *found;
    const auto column_at = [&](int64_t column) {
      const int64_t offset = to_access(0, load.dtype, read).offset({0, 0, column}) - store.access.base;
      return written.begin + offset / term.stride * term.divisor;
    };
    const int64_t last = std::gcd(size_, plan::kLongestReach) - 1;
    const int64_t begin = column_at(0) & ~last;
    const ColumnMove move{~(column_at(0) ^ column_at(last)) & last, column_at(0) & last};
    if (begin % size_ != 0 || begin < written.begin || begin + size_ > written.end || begin != begin_.value_or(begin) ||
        (move.bits & ~move.mask) != 0) {
      return std::nullopt;
    }
    begin_ = begin;
    const Frame source{0, Index::variable(Row, matmul_.m), moved_columns(move, size_) + begin};
    return substitute(to_index(store.access, matmul_.extent()), source) == read ? std::optional(move) : std::nullopt;
  }

  void keep_epilogue() {
    for (Value value : epilogue_.values) {
      for (ValueId& operand : value.operands) operand = kept_[operand];
      kept_.push_back(builder_.add(std::move(value)));
    }
    plan::Expression renamed{.stores = epilogue_.stores};
    renamed.rename_stored(kept_);
    for (const plan::Store& store : renamed.stores) builder_.store(store);
  }

  std::optional<ValueId> replace_in_map(ValueId id, Copier& copy) {
    Value value = map_.body.values[id];
    if (const auto found = sources_.find(id); found != sources_.end()) {
      const auto& [store, move] = found->second;
      return builder_.cast(builder_.cast(moved(store->value, move), store->access.dtype), value.dtype);
    }
    if (value.kind != Kind::Reduce) return std::nullopt;
    if (value.block == 0) value.block = map_.columns;
    value.operands[0] = builder_.cast(copy(value.operands[0]), value.dtype);
    return builder_.add(std::move(value));
  }

  ValueId moved(ValueId root, const ColumnMove& move) {
    if (move.mask == 0) return kept_[root];
    const auto replace = [&](ValueId id, Copier& /*copy*/) -> std::optional<ValueId> {
      Value value = epilogue_.values[id];
      if (value.kind == Kind::Reduce) {
        fits_ = fits_ && move.mask < value.block;
        return kept_[id];
      }
      if (value.kind != Kind::Accumulator) return std::nullopt;
      value.move = {move.mask | value.move.mask, value.move(move.bits)};
      return builder_.add(std::move(value));
    };
    const Frame frame{0, Index::variable(Row, matmul_.m), moved_columns(move, matmul_.n)};
    fits_ = fits_ && matmul_.n % plan::reach_over(move.mask + 1) == 0;
    return Copier(builder_, epilogue_, matmul_.extent(), frame, replace)(root);
  }

  const plan::Matmul& matmul_;
  const plan::Expression& epilogue_;
  const plan::Map& map_;
  int64_t size_;  // Of the section.
  std::optional<int64_t> begin_;
  Frame local_;  // The map's point, at each row of the matmul and each column of the section.
  std::map<ValueId, Source> sources_;
  Builder builder_;
  std::vector<ValueId> kept_;  // The epilogue's values in the builder.
  bool fits_ = true;
};

}  // namespace

std::optional<plan::Expression> absorb(const plan::Matmul& matmul, const plan::Map& map,
                                       std::span<const plan::Buffer> buffers) {
  plan::Matmul merged = matmul;
  for (const plan::Store& store : map.body.stores) {
    const plan::Map part{map.rows, map.columns, plan::Expression{map.body.values, {store}}.pruned()};
    std::optional<plan::Expression> epilogue = Absorber(merged, part).run();
    if (!epilogue) return std::nullopt;
    merged.epilogue = *std::move(epilogue);
  }
  return plan::is_valid(merged, buffers) ? std::optional(merged.epilogue) : std::nullopt;
}

}  // namespace fusemm::passes
