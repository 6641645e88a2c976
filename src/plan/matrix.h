#pragma once

#include <optional>
#include <span>

#include "plan/backend.h"

// What vendors' libraries can address: an address and one stride for each axis.
namespace fusemm::plan {

/// Where a view's first element lies.
struct Address {
  BufferId buffer = 0;
  int64_t offset_bytes = 0;
  int64_t alignment = 256;  ///< In bytes, at most 256. 0 if the view starts inside a byte.

  void* in(const Bindings& bindings) const { return static_cast<std::byte*>(bindings.buffers[buffer]) + offset_bytes; }
};

Address address_of(const Access& access, std::span<const Buffer> buffers);

/// A batch of matrices whose lines are contiguous and do not overlap. Strides count elements.
struct Matrix {
  Address address;
  DType dtype = DType::F32;
  Axis inner = Column;  ///< The axis that lines run along: Column for row-major, Row for column-major.
  int64_t line_length = 1, lines = 1;
  int64_t line_stride = 1;   ///< Any well-aligned value if there is one line.
  int64_t batch_stride = 0;  ///< 0 if one matrix serves the whole batch.

  /// What the address of every line is a multiple of, in bytes.
  int64_t alignment() const;
};

/// Column for Row, and Row for Column.
constexpr Axis across(Axis axis) { return axis == Row ? Column : Row; }

/// The view as matrices whose lines run along `inner`, if it is such.
std::optional<Matrix> matrix_of(const Access& access, const Point& extent, Axis inner, std::span<const Buffer> buffers);
/// Tries row-major, then column-major. Throws an Error that calls the view `role` if it is neither.
Matrix either_matrix_of(const Access& access, const Point& extent, std::span<const Buffer> buffers, const char* role);

/// Whether the view is a contiguous vector along `axis`, the same for all other coordinates.
bool is_vector(const Access& access, const Point& extent, Axis axis);

}  // namespace fusemm::plan
