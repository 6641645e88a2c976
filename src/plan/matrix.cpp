#include "plan/matrix.h"

#include <numeric>

#include "support/text.h"

namespace fusemm::plan {
namespace {

constexpr int64_t kMostAlignment = 256;

/// What is left of an alignment after a step of so many elements.
int64_t alignment_after(int64_t alignment, DType dtype, int64_t elements) {
  return std::gcd(alignment * 8, elements * bits_of(dtype)) / 8;
}

}  // namespace

Address address_of(const Access& access, std::span<const Buffer> buffers) {
  return {.buffer = access.buffer,
          .offset_bytes = access.base * bits_of(access.dtype) / 8,
          .alignment =
              alignment_after(std::gcd(buffers[access.buffer].alignment, kMostAlignment), access.dtype, access.base)};
}

int64_t Matrix::alignment() const {
  return address.alignment == 0 ? 0 : alignment_after(address.alignment, dtype, std::gcd(line_stride, batch_stride));
}

std::optional<Matrix> matrix_of(const Access& access, const Point& extent, Axis inner,
                                std::span<const Buffer> buffers) {
  const Axis outer = across(inner);
  if (extent[inner] > 1 && access.stride(inner) != 1) return std::nullopt;
  const std::optional<int64_t> line_stride = extent[outer] > 1 ? access.stride(outer) : round_up(extent[inner], 32);
  const std::optional<int64_t> batch_stride = access.stride(Batch);
  if (!line_stride || *line_stride < extent[inner] || !batch_stride || *batch_stride < 0) return std::nullopt;
  return Matrix{.address = address_of(access, buffers),
                .dtype = access.dtype,
                .inner = inner,
                .line_length = extent[inner],
                .lines = extent[outer],
                .line_stride = *line_stride,
                .batch_stride = *batch_stride};
}

Matrix either_matrix_of(const Access& access, const Point& extent, std::span<const Buffer> buffers, const char* role) {
  const auto by_rows = matrix_of(access, extent, Column, buffers);
  const auto by_columns = matrix_of(access, extent, Row, buffers);
  // A single column is both, but only as one long line is it well aligned.
  if (by_columns && (!by_rows || extent[Column] == 1)) return *by_columns;
  if (!by_rows) fail("{} is not a row-major or column-major matrix with a fixed distance between batches", role);
  return *by_rows;
}

bool is_vector(const Access& access, const Point& extent, Axis axis) {
  return (access.axes() & ~bit(axis)) == 0 && (extent[axis] == 1 || access.stride(axis) == 1);
}

}  // namespace fusemm::plan
