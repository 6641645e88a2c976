#include "ir/layout.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "ir/dtype.h"
#include "support/text.h"

namespace fusemm::ir {
namespace {

bool is_empty(const Shape& shape) { return std::ranges::count(shape, 0) > 0; }

}  // namespace

void verify_type(const TensorType& type) {
  if (type.shape.size() > kMaxRank) fail("a tensor has {} dimensions; the limit is {}", type.shape.size(), kMaxRank);
  int64_t elements = 1;
  for (const int64_t size : type.shape) {
    if (size < 0) fail("{} has a negative size", to_string(type));
    if (size > kMaxElements / elements) fail("{} is too large; the limit is 2^56 elements", to_string(type));
    elements *= std::max<int64_t>(size, 1);
  }
}

void check_codes(const Tensor& tensor, std::string_view name) {
  const TensorType& type = tensor.type();
  if (!is_sub_byte(type.dtype)) return;
  const int lowest = is_float(type.dtype) ? 0 : static_cast<int>(ir::lowest(type.dtype));
  const std::span<const std::byte> codes = tensor.bytes();
  const auto stray = std::ranges::find_if(
      codes, [&](std::byte code) { return static_cast<std::uint8_t>(std::to_integer<int>(code) - lowest) > 15; });
  if (stray == codes.end()) return;
  const int64_t index = stray - codes.begin();
  Dims position = row_major_strides(type.shape);
  for (std::size_t i = 0; i < position.size(); ++i) position[i] = index / position[i] % type.shape[i];
  fail("{} holds {} at [{}], outside the range of {}, {} to {}; expected {} with one code to a byte", name,
       lowest < 0 ? std::to_integer<std::int8_t>(*stray) : std::to_integer<int>(*stray), join(position, ","),
       name_of(type.dtype), lowest, lowest + 15, to_string(type));
}

Dims all_dimensions(int64_t rank) {
  Dims dimensions(rank);
  std::iota(dimensions.begin(), dimensions.end(), 0);
  return dimensions;
}

Dims other_dimensions(int64_t rank, const Dims& taken) {
  Dims others = all_dimensions(rank);
  std::erase_if(others, [&](int64_t dimension) { return std::ranges::count(taken, dimension) > 0; });
  return others;
}

Dims pick(const Dims& values, const Dims& positions) {
  Dims picked;
  picked.reserve(positions.size());
  for (const int64_t position : positions) picked.push_back(values[position]);
  return picked;
}

Dims inverse_permutation(const Dims& permutation) {
  Dims inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

Dims row_major_strides(const Shape& shape) { return dense_strides(shape, all_dimensions(std::ssize(shape))); }

Dims dense_strides(const Shape& shape, const Dims& major_to_minor) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (auto dimension = major_to_minor.rbegin(); dimension != major_to_minor.rend(); ++dimension) {
    strides[*dimension] = stride;
    stride *= std::max<int64_t>(shape[*dimension], 1);
  }
  return strides;
}

bool is_row_major(const Shape& shape, const Dims& strides) {
  if (strides.empty() || is_empty(shape)) return true;
  const Dims dense = row_major_strides(shape);
  return std::ranges::all_of(all_dimensions(std::ssize(shape)),
                             [&](int64_t i) { return shape[i] == 1 || strides[i] == dense[i]; });
}

int64_t span_elements(const Shape& shape, const Dims& strides) {
  if (is_empty(shape)) return 0;
  int64_t span = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1 && strides[i] > (kMaxElements - span) / (shape[i] - 1)) {
      fail("strides [{}] over [{}] reach past 2^56 elements", join(strides, ","), join(shape, ","));
    }
    span += (shape[i] - 1) * strides[i];
  }
  return span;
}

int64_t span_bytes(const TensorType& type, const Layout& layout) {
  return bytes_of(type.dtype, layout.strides.empty() ? type.elements() : span_elements(type.shape, layout.strides));
}

bool may_overlap(const Shape& shape, const Dims& strides) {
  if (is_empty(shape)) return false;
  Dims finest_first = all_dimensions(std::ssize(shape));
  std::ranges::sort(finest_first, {}, [&](int64_t i) { return strides[i]; });
  int64_t span = 1;
  for (const int64_t i : finest_first) {
    if (shape[i] > 1 && strides[i] < span) return true;
    span += (shape[i] - 1) * strides[i];
  }
  return false;
}

Layout complete_layout(const TensorType& type, Layout layout) {
  if (layout.strides.empty()) layout.strides = row_major_strides(type.shape);
  if (layout.strides.size() != type.shape.size() ||
      std::ranges::any_of(layout.strides, [](int64_t stride) { return stride < 0; })) {
    fail("{} needs {} strides, none negative, but has [{}]", to_string(type), type.shape.size(),
         join(layout.strides, ","));
  }
  span_elements(type.shape, layout.strides);
  const int64_t element = bytes_of(type.dtype, 1);
  if (layout.alignment < element || !std::has_single_bit(static_cast<std::uint64_t>(layout.alignment))) {
    fail("the alignment of {} must be a power of two and at least {}, not {}", to_string(type), element,
         layout.alignment);
  }
  return layout;
}

}  // namespace fusemm::ir
