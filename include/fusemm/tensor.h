#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "fusemm/types.h"

namespace fusemm {

/// A tensor in host memory, in logical row-major order. S4 and U4 take one byte each, as S8 and U8 do.
class Tensor {
 public:
  Tensor() : Tensor(TensorType{}) {}
  /// All zeros.
  explicit Tensor(TensorType type);
  /// Converts each value to the element type as a graph's `convert` does.
  Tensor(TensorType type, std::span<const double> values);

  /// Reproducible test data: floats are normal with the given deviation and kept finite. Integers are uniform over
  /// their type, S32 and S64 over that of S8.
  static Tensor random(TensorType type, std::uint64_t seed, double deviation = 1.0);

  const TensorType& type() const { return type_; }
  std::span<std::byte> bytes() { return bytes_; }
  std::span<const std::byte> bytes() const { return bytes_; }

  /// The element at a row-major position.
  double at(std::int64_t index) const;
  void set(std::int64_t index, double value);

  /// Equal types and equal bits.
  bool operator==(const Tensor&) const = default;

 private:
  TensorType type_;
  std::vector<std::byte> bytes_;
};

}  // namespace fusemm
