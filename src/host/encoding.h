#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "ir/dtype.h"

// How each element type is held in bits. `encode` rounds or wraps; `decode` is exact.
namespace fusemm::host::encoding {

template <int kWidth>
using Unsigned = std::tuple_element_t<std::bit_width((kWidth - 1U) / 8),
                                      std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>>;

template <DType kType>
struct SmallFloat {
  using Bits = Unsigned<ir::info(kType).bits>;
  using Number = double;

  /// Rounds once, to nearest even. Overflow gives infinity, or else NaN, or else the largest value.
  static Bits encode(double number) {
    if (!kInfo.has_nan && std::isnan(number)) return kSign;  // -0, as in XLA.
    const auto wide = std::bit_cast<std::uint64_t>(number);
    return static_cast<Bits>((wide >> 63) * kSign | encode_magnitude(wide & ~(1ULL << 63)));
  }

  static double decode(Bits bits) {
    const std::uint64_t sign = std::uint64_t{(bits & kSign) != 0} << 63;
    return std::bit_cast<double>(sign | decode_magnitude(bits & (kSign - 1)));
  }

 private:
  static constexpr ir::TypeInfo kInfo = ir::info(kType);
  static constexpr int kExponent = kInfo.exponent, kMantissa = kInfo.mantissa;
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr int kDropped = 52 - kMantissa;
  static constexpr std::uint64_t kSign = 1ULL << (kExponent + kMantissa);
  static constexpr std::uint64_t kFraction = (1ULL << kMantissa) - 1;
  static constexpr std::uint64_t kLargest = ir::largest_code(kInfo);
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
    return std::min(((wide + half) >> kDropped) - kRebias, kLargest + kInfo.has_nan);
  }

  static std::uint64_t decode_magnitude(std::uint64_t bits) {
    if (bits > kLargest) return kWideInfinity | (bits & kFraction) << kDropped;
    if (bits > kFraction) return (bits + kRebias) << kDropped;
    return std::bit_cast<std::uint64_t>(std::bit_cast<double>(kWideRounder + bits) -
                                        std::bit_cast<double>(kWideRounder));
  }
};

/// E8M0: the exponent of an f32, with no sign and no zero.
struct PowerOfTwo {
  using Bits = std::uint8_t;
  using Number = double;

  /// As in XLA, a tie rounds up, and so does all above the least value that f32 has only as a subnormal.
  static Bits encode(double number) {
    if (!(number > 0 && number < 0x1.8p127)) return kNaN;
    return number <= 0x1p-127 ? 0 : std::max<int>(((std::bit_cast<int64_t>(number) + (1LL << 51)) >> 52) - 896, 1);
  }

  static double decode(Bits bits) { return bits == kNaN ? NAN : std::ldexp(1, bits - 127); }

 private:
  static constexpr Bits kNaN = 255;
};

template <class Float>
struct NativeFloat {
  using Bits = Unsigned<8 * sizeof(Float)>;
  using Number = double;

  static Bits encode(double number) { return std::bit_cast<Bits>(static_cast<Float>(number)); }
  static double decode(Bits bits) { return std::bit_cast<Float>(bits); }
};

/// A 4-bit value fills a byte here, as in a Tensor; decoding ignores the upper nibble.
template <int kWidth, bool kSigned>
struct Integer {
  using Bits = Unsigned<kWidth>;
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

template <DType kType>
constexpr auto encoding_of() {
  constexpr ir::TypeInfo kInfo = ir::info(kType);
  if constexpr (kInfo.kind == ir::TypeInfo::Boolean) {
    return Pred{};
  } else if constexpr (kInfo.kind == ir::TypeInfo::Integer) {
    return Integer<kInfo.bits, kInfo.has_sign>{};
  } else if constexpr (kInfo.bits >= 32) {
    return NativeFloat<std::conditional_t<kInfo.bits == 32, float, double>>{};
  } else if constexpr (kInfo.mantissa == 0) {
    return PowerOfTwo{};
  } else {
    return SmallFloat<kType>{};
  }
}

/// Calls `function` with the encoding of a type, so that a loop inside it is compiled for each.
template <class Function>
void dispatch(DType dtype, Function&& function) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    ((dtype == ir::kTypes[I].dtype ? function(encoding_of<ir::kTypes[I].dtype>()) : void()), ...);
  }(std::make_index_sequence<ir::kTypes.size()>());
}

}  // namespace fusemm::host::encoding
