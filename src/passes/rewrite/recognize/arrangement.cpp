#include "passes/rewrite/recognize/arrangement.h"

#include <algorithm>
#include <ranges>

namespace fusemm::passes {
namespace {

// The slice that has these digits, which are sorted by stride. Each stride must divide the one before.
std::optional<Rearrangement> slice_with(const Digits& digits, int64_t base, int64_t elements) {
  Rearrangement arrangement;
  const auto cut = [&](int64_t stride, int64_t count) {
    if (stride <= 0 || elements % stride != 0 || base / stride + count > elements / stride) return false;
    arrangement.whole.push_back(elements / stride);
    arrangement.slice.start.push_back(base / stride);
    arrangement.slice.limit.push_back(base / stride + count);
    arrangement.slice.step.push_back(1);
    elements = stride;
    base %= stride;
    return true;
  };
  for (const Digit& digit : digits) {
    if (!cut(digit.stride, digit.count())) return std::nullopt;
    arrangement.pieces.push_back(digit.count());
  }
  return elements == 1 || cut(1, 1) ? std::optional(arrangement) : std::nullopt;
}

}  // namespace

int64_t count_of(const Digits& digits) {
  int64_t count = 1;
  for (const Digit& digit : digits) count *= digit.count();
  return count;
}

Frame frame_over(const Digits& digits) {
  const int64_t total = count_of(digits);
  Frame frame;
  for (int64_t inner = total; const Digit& digit : digits) {
    inner /= digit.count();
    frame.at(digit.variable) = frame.at(digit.variable) + Index(0, {{0, inner, digit.count(), total, digit.divisor}});
  }
  return frame;
}

std::optional<Rearrangement> arrange(const Index& index, int64_t elements, const Digits& digits) {
  const Index position = substitute(index, frame_over(digits));
  // A digit that is left out would narrow the bounds.
  if (!position.is_known() || position.least() != index.least() || position.most() != index.most()) return std::nullopt;
  Digits in_memory = position.digits();
  std::ranges::sort(in_memory, std::greater(), &Digit::stride);
  std::optional<Rearrangement> arrangement = slice_with(in_memory, position.base(), elements);
  if (!arrangement) return std::nullopt;

  int64_t left = count_of(digits);
  for (const Digit& digit : position.digits() | std::views::reverse) {
    const int64_t top = digit.divisor * digit.count();
    if (left % top != 0) return std::nullopt;
    if (left > top) arrangement->spread.push_back(left / top);
    arrangement->order.push_back(std::ranges::find(in_memory, digit) - in_memory.begin());
    arrangement->places.push_back(std::ssize(arrangement->spread));
    arrangement->spread.push_back(digit.count());
    left = digit.divisor;
  }
  if (left > 1) arrangement->spread.push_back(left);
  return arrangement;
}

}  // namespace fusemm::passes
