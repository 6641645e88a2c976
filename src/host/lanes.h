#pragma once

#include <cstddef>
#include <span>

#include "host/scalar.h"
#include "ir/dtype.h"

// The arithmetic of scalar.h on many elements at a time, for the reference and the CPU back end.
namespace fusemm::host {

/// A Scalar whose type is known from elsewhere: `real` for the float types, `whole` for the others.
union Lane {
  double real;
  int64_t whole;
};

/// The value as it is; nothing is rounded or converted.
Lane to_lane(Scalar value);
Scalar to_scalar(Lane lane, DType dtype);

/// XLA's `convert`, in place. The lanes may be more precise than `from`.
void convert_lanes(std::span<Lane> lanes, DType from, DType to);

/// `apply` for each lane of `out`, which may be one of the operands.
void apply_lanes(Op op, DType result, DType operand, std::span<const Lane* const> operands, std::span<Lane> out);

/// Combines the lanes into `total`, in order. Floats are combined in double and left for the caller to round.
Lane fold_lanes(Op combiner, DType dtype, Lane total, std::span<const Lane> lanes);

/// Elements `first`, `first + stride`, ... of device-format memory. Lanes are rounded or wrapped as they are written.
/// A 4-bit write rewrites its whole byte.
void read_lanes(const std::byte* memory, DType dtype, int64_t first, int64_t stride, std::span<Lane> lanes);
void write_lanes(std::byte* memory, DType dtype, int64_t first, int64_t stride, std::span<const Lane> lanes);

/// Adjacent elements of a Tensor.
void read_lanes(const Tensor& tensor, int64_t first, std::span<Lane> lanes);
void write_lanes(Tensor& tensor, int64_t first, std::span<const Lane> lanes);

}  // namespace fusemm::host
