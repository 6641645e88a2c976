#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "fusemm/types.h"
#include "support/integers.h"

// How each element type is held in bits. `encode` rounds or wraps; `decode` is exact.
namespace fusemm::host::encoding {

template <class BitsType, int kExponent, int kMantissa, bool kHasInfinity>
struct SmallFloat {
  using Bits = BitsType;
  using Number = double;

  /// Rounds once, to nearest even. Overflow gives infinity, or NaN in a type that has none.
  static Bits encode(double number) {
    const auto wide = std::bit_cast<std::uint64_t>(number);
    return static_cast<Bits>((wide >> 63) * kSign | encode_magnitude(wide & ~(1ULL << 63)));
  }

  static double decode(Bits bits) {
    const std::uint64_t sign = std::uint64_t{(bits & kSign) != 0} << 63;
    return std::bit_cast<double>(sign | decode_magnitude(bits & (kSign - 1)));
  }

  static double largest() { return decode(kLargest); }

 private:
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr int kDropped = 52 - kMantissa;
  static constexpr std::uint64_t kSign = 1ULL << (kExponent + kMantissa);
  static constexpr std::uint64_t kFraction = (1ULL << kMantissa) - 1;
  static constexpr std::uint64_t kLargest = kHasInfinity ? kSign - kFraction - 2 : kSign - 2;
  static constexpr std::uint64_t kRebias = std::uint64_t{1023 - kBias} << kMantissa;
  static constexpr std::uint64_t kWideInfinity = 0x7ffULL << 52;
  static constexpr std::uint64_t kWideNormal = std::uint64_t{1024 - kBias} << 52;
  // Doubles from here up are spaced like our subnormals, so adding it rounds to one.
  static constexpr std::uint64_t kWideRounder = kWideNormal + (std::uint64_t{kDropped} << 52);

  static std::uint64_t encode_magnitude(std::uint64_t wide) {
    if (wide > kWideInfinity) {
      const std::uint64_t payload = (wide >> kDropped) & kFraction;
      return (kLargest + 1) | (payload != 0 ? payload : (kFraction + 1) / 2);
    }
    if (wide < kWideNormal) {
      const double rounded = std::bit_cast<double>(wide) + std::bit_cast<double>(kWideRounder);
      return std::bit_cast<std::uint64_t>(rounded) - kWideRounder;
    }
    const std::uint64_t half = (1ULL << (kDropped - 1)) - 1 + ((wide >> kDropped) & 1);
    return std::min(((wide + half) >> kDropped) - kRebias, kLargest + 1);
  }

  static std::uint64_t decode_magnitude(std::uint64_t bits) {
    if (bits > kLargest) return kWideInfinity | (bits & kFraction) << kDropped;
    if (bits > kFraction) return (bits + kRebias) << kDropped;
    return std::bit_cast<std::uint64_t>(std::bit_cast<double>(kWideRounder + bits) -
                                        std::bit_cast<double>(kWideRounder));
  }
};

template <class Float, class BitsType>
struct NativeFloat {
  using Bits = BitsType;
  using Number = double;

  static Bits encode(double number) { return std::bit_cast<Bits>(static_cast<Float>(number)); }
  static double decode(Bits bits) { return std::bit_cast<Float>(bits); }
  static double largest() { return std::numeric_limits<Float>::max(); }
};

/// A 4-bit value fills a byte here, as in a Tensor; decoding ignores the upper nibble.
template <class BitsType, int kWidth, bool kSigned>
struct Integer {
  using Bits = BitsType;
  using Number = int64_t;

  static Bits encode(int64_t number) { return static_cast<Bits>(wrap(number)); }
  static int64_t decode(Bits bits) { return wrap(bits); }
  static int64_t largest() { return static_cast<int64_t>(~0ULL >> (64 - kWidth + (kSigned ? 1 : 0))); }
  static int64_t lowest() { return kSigned ? -largest() - 1 : 0; }

 private:
  static int64_t wrap(std::uint64_t bits) {
    using Wide = std::conditional_t<kSigned, int64_t, std::uint64_t>;
    return static_cast<int64_t>(static_cast<Wide>(bits << (64 - kWidth)) >> (64 - kWidth));
  }
};

struct Pred {
  using Bits = std::uint8_t;
  using Number = int64_t;

  static Bits encode(int64_t number) { return number != 0 ? 1 : 0; }
  static int64_t decode(Bits bits) { return bits != 0 ? 1 : 0; }
  static int64_t largest() { return 1; }
  static int64_t lowest() { return 0; }
};

template <class Encoding>
inline constexpr bool kIsFloat = std::is_same_v<typename Encoding::Number, double>;

/// Calls `function` with the encoding of a type, so that a loop inside it is compiled for each.
template <class Function>
decltype(auto) dispatch(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::Pred: return function(Pred{});
    case DType::S4: return function(Integer<std::uint8_t, 4, true>{});
    case DType::U4: return function(Integer<std::uint8_t, 4, false>{});
    case DType::S8: return function(Integer<std::uint8_t, 8, true>{});
    case DType::U8: return function(Integer<std::uint8_t, 8, false>{});
    case DType::S32: return function(Integer<std::uint32_t, 32, true>{});
    case DType::S64: return function(Integer<std::uint64_t, 64, true>{});
    case DType::E4M3: return function(SmallFloat<std::uint8_t, 4, 3, false>{});
    case DType::E5M2: return function(SmallFloat<std::uint8_t, 5, 2, true>{});
    case DType::F16: return function(SmallFloat<std::uint16_t, 5, 10, true>{});
    case DType::BF16: return function(SmallFloat<std::uint16_t, 8, 7, true>{});
    case DType::F32: return function(NativeFloat<float, std::uint32_t>{});
    case DType::F64: break;
  }
  return function(NativeFloat<double, std::uint64_t>{});
}

}  // namespace fusemm::host::encoding
