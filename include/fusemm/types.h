#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fusemm {

/// Element types. In device memory the 4-bit ones are two to a byte, low nibble first. The order means nothing.
enum class DType : std::uint8_t {
  Pred,
  S4,
  U4,
  S8,
  U8,
  S32,
  S64,
  E4M3,
  E5M2,
  F16,
  BF16,
  F32,
  F64,
  E2M1,
  E8M0,
  U16,
  U32,
  S16
};

/// The type's name in HLO, such as "f8e4m3fn".
std::string_view name_of(DType dtype);

/// The bits that one element takes in device memory.
int bits_of(DType dtype);

using Shape = std::vector<std::int64_t>;

struct TensorType {
  DType dtype = DType::F32;
  Shape shape;

  std::int64_t elements() const;
  bool operator==(const TensorType&) const = default;
};

/// As HLO writes it: "bf16[16,4096]".
std::string to_string(const TensorType& type);

/// Where a parameter's or a result's elements lie in the caller's memory.
struct Layout {
  /// In elements, one for each dimension and none negative. Empty means dense row-major.
  std::vector<std::int64_t> strides;
  /// What the buffer's address is a multiple of, in bytes. The fastest kernels need 16.
  std::int64_t alignment = 16;

  bool operator==(const Layout&) const = default;
};

/// How exactly a matmul is summed.
enum class Precision : std::uint8_t {
  Fast,     ///< FP8 may accumulate in the tensor cores' reduced precision. f32 operands may be rounded to tf32.
  Precise,  ///< FP8 accumulators are promoted to f32 at least every 128 terms. f32 operands may be rounded to tf32.
  Highest,  ///< As Precise, and f32 operands keep every bit.
};

}  // namespace fusemm
