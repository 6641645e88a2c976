#pragma once

#include <vector>

#include "fusemm/tensor.h"
#include "support/integers.h"

namespace fusemm::ir {

using Dims = std::vector<int64_t>;

constexpr int kMaxRank = 64;
/// Small enough that the bits of any tensor can be counted in an int64_t.
constexpr int64_t kMaxElements = int64_t{1} << 56;

/// Refuses a negative size and a type past the limits above. Until then `elements()` may overflow.
void verify_type(const TensorType& type);
/// Refuses a 4-bit tensor with a byte that is no code. `name` starts the message.
void check_codes(const Tensor& tensor, std::string_view name);

/// 0, 1, ..., rank - 1.
Dims all_dimensions(int64_t rank);
/// The dimensions of a tensor that are not in `taken`, in order.
Dims other_dimensions(int64_t rank, const Dims& taken);
/// values[positions[0]], values[positions[1]], ...
Dims pick(const Dims& values, const Dims& positions);
template <class T = int64_t>
std::vector<T> concatenated(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}
Dims inverse_permutation(const Dims& permutation);

/// A dimension of size 0 counts as one of size 1 here, so no stride is 0.
Dims row_major_strides(const Shape& shape);
/// The strides of a dense tensor whose dimensions lie in memory in this order, outermost first.
Dims dense_strides(const Shape& shape, const Dims& major_to_minor);
/// Whether the elements lie as they do in a dense row-major tensor. Strides that are never taken do not matter.
bool is_row_major(const Shape& shape, const Dims& strides);

/// The elements from the first to the last that a layout reaches; 0 for an empty tensor.
int64_t span_elements(const Shape& shape, const Dims& strides);
/// The bytes that a buffer needs in device memory.
int64_t span_bytes(const TensorType& type, const Layout& layout);
/// False if each dimension steps over all the finer ones, so that every element has a place of its own.
bool may_overlap(const Shape& shape, const Dims& strides);

/// Verifies a layout against its type and spells out its strides.
Layout complete_layout(const TensorType& type, Layout layout);

}  // namespace fusemm::ir
