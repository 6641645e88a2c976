#include "passes/rewrite/recognize/arrangement.h"

#include <algorithm>
#include <ranges>

namespace fusemm::passes {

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
  if (!position.is_known() || position.base() != 0) return std::nullopt;
  Rearrangement arrangement;

  Digits in_memory = position.digits();
  std::ranges::sort(in_memory, std::greater(), &Digit::stride);
  for (const Digit& digit : in_memory) {
    if (digit.stride * digit.count() != elements) return std::nullopt;
    elements = digit.stride;
    arrangement.pieces.push_back(digit.count());
  }
  if (elements != 1) return std::nullopt;

  int64_t left = count_of(digits);
  for (const Digit& digit : position.digits() | std::views::reverse) {
    const int64_t top = digit.divisor * digit.count();
    if (left % top != 0) return std::nullopt;
    if (left > top) arrangement.spread.push_back(left / top);
    arrangement.order.push_back(std::ranges::find(in_memory, digit) - in_memory.begin());
    arrangement.places.push_back(std::ssize(arrangement.spread));
    arrangement.spread.push_back(digit.count());
    left = digit.divisor;
  }
  if (left > 1) arrangement.spread.push_back(left);
  return arrangement;
}

}  // namespace fusemm::passes
