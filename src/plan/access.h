#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "ir/dtype.h"

namespace fusemm::plan {

/// Every step runs over three axes. For a matmul's operand, Row is its M or N and Column is K.
enum Axis : std::uint8_t { Batch, Row, Column };
inline constexpr std::array kAxes{Batch, Row, Column};

/// A position or a size, indexed by Axis.
using Point = std::array<int64_t, 3>;

/// A set of axes, one bit each.
using Axes = unsigned;
constexpr Axes bit(Axis axis) { return 1U << axis; }
inline constexpr Axes kAllAxes = 7;

using BufferId = int;

/// Adds (coordinate / divisor % modulus) * stride to an offset.
struct Term {
  Axis axis = Row;
  int64_t stride = 1;   ///< In elements. Never 0; may be negative.
  int64_t divisor = 1;  ///< A scale's block size along this axis.
  int64_t modulus = 0;  ///< 0 means none.

  bool operator==(const Term&) const = default;
};

/// Which element of a buffer each point of a step reads or writes: a strided view with a block shape.
/// Terms are canonical: sorted by axis and divisor, merged where they can be, and absent for an axis of size 1.
/// So a plain view has at most one term for each axis, with no divisor and no modulus.
struct Access {
  BufferId buffer = 0;
  DType dtype = DType::F32;
  int64_t base = 0;  ///< In elements.
  std::vector<Term> terms;

  int64_t offset(const Point& point) const;
  /// The axes that the offset depends on.
  Axes axes() const;
  /// The distance between neighbours along an axis, if it is the same everywhere; 0 where the axis has no term.
  std::optional<int64_t> stride(Axis axis) const;
  /// The largest length such that the offset is constant over aligned runs of it; 0 where the axis has no term.
  int64_t block(Axis axis) const;
  /// The largest power of two up to `most` such that aligned runs of that many points along `axis` are adjacent in
  /// memory and start at a multiple of their size, in a buffer whose address is a multiple of `alignment` bytes.
  int vector_width(Axis axis, int64_t alignment, int most) const;

  bool operator==(const Access&) const = default;
};

}  // namespace fusemm::plan
