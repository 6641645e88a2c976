#include "ops/grouping.h"

#include <algorithm>

#include "ir/dtype.h"
#include "support/text.h"

namespace fusemm::ops {
namespace {

// `count` if it divides `size`. Otherwise something that does, to suggest in its place.
int64_t nearest_divisor(int64_t size, int64_t count) {
  constexpr int64_t kFarthest = 1024;
  for (int64_t distance = 0; distance < kFarthest; ++distance) {
    for (const int64_t candidate : {count + distance, count - distance}) {
      if (candidate > 0 && size % candidate == 0) return candidate;
    }
  }
  return std::max<int64_t>(size, 1);
}

}  // namespace

void Grouping::refuse(std::string_view cause) const { fail("{}({}): {}", caller, to_string(type), cause); }

// The size of the block that each element of `factor` covers, when it has `counts` elements in each dimension.
Shape Grouping::block_for(const Value& factor, std::string_view role, const Shape& counts) const {
  const int64_t leading = std::ssize(type.shape) - std::ssize(given_block);
  Shape block;
  Shape expected;
  for (int64_t i = 0; i < std::ssize(type.shape); ++i) {
    const int64_t size = type.shape[i];
    const int64_t wanted = i >= leading ? given_block[i - leading] : size / nearest_divisor(size, counts[i]);
    block.push_back(std::max<int64_t>(std::min(wanted, size), 1));
    expected.push_back(size == 0 && counts[i] == 1 ? 1 : ceil_div(size, block[i]));
  }
  if (counts == expected) return block;
  const std::string found = format("the {} is {}", role, to_string(factor.type()));
  if (!given_block.empty())
    refuse(format("{}, but blocks of [{}] need shape [{}]", found, join(given_block, ","), join(expected, ",")));
  refuse(
      format("{}, which fits no grouping; expected a shape such as [{}], whose sizes divide those of the tensor, or "
             "a block size if the last block is partial",
             found, join(expected, ",")));
}

Value Grouping::spread(const Value& factor, std::string_view role, DType dtype) const {
  const Shape& shape = type.shape;
  if (given_block.size() > shape.size() || std::ranges::any_of(given_block, [](int64_t size) { return size < 1; })) {
    refuse(format("[{}] is not a block of this tensor", join(given_block, ",")));
  }
  if (factor.rank() == 0) return broadcast_to(convert(factor, dtype), shape);
  if (factor.rank() > std::ssize(shape)) {
    refuse(format("the {} is {}; expected at most {} dimensions", role, to_string(factor.type()), shape.size()));
  }
  Shape counts = factor.shape();
  counts.resize(shape.size(), 1);
  const Shape block = block_for(factor, role, counts);

  Shape split;
  Shape covered;
  Axes places;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const bool repeats = counts[i] > 1 && block[i] > 1;
    if (i < factor.shape().size()) places.push_back(std::ssize(split));
    split.push_back(repeats ? counts[i] : shape[i]);
    if (repeats) split.push_back(block[i]);
    covered.push_back(repeats ? counts[i] * block[i] : shape[i]);
  }
  const Value repeated = reshape(broadcast_in_dim(convert(factor, dtype), split, places), covered);
  return slice(repeated, Shape(shape.size(), 0), shape);
}

void Grouping::check_scale(const Value& scale) const {
  if (!ir::is_float(scale.dtype())) refuse(format("the scale is {}, but must be a float", to_string(scale.type())));
}

}  // namespace fusemm::ops
