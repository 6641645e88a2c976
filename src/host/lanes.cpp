#include "host/lanes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>

#include "host/encoding.h"
#include "support/text.h"

namespace fusemm::host {
namespace {

using encoding::dispatch;
using encoding::kIsFloat;
using std::uint64_t;

template <class Number, class AnyLane>
auto& view(AnyLane& lane) {
  if constexpr (std::is_same_v<Number, double>) {
    return lane.real;
  } else {
    return lane.whole;
  }
}

// Runs a function of one to three Numbers over all lanes. A bool or unsigned result is stored as a whole number.
template <class Number>
struct Loop {
  std::span<const Lane* const> in;
  std::span<Lane> out;

  template <class Function>
  void operator()(Function function) const {
    const auto at = [&](int operand, std::size_t i) { return view<Number>(in[operand][i]); };
    for (std::size_t i = 0; i < out.size(); ++i) {
      if constexpr (std::is_invocable_v<Function, Number>) {
        set(out[i], function(at(0, i)));
      } else if constexpr (std::is_invocable_v<Function, Number, Number>) {
        set(out[i], function(at(0, i), at(1, i)));
      } else {
        set(out[i], function(at(0, i), at(1, i), at(2, i)));
      }
    }
  }

  template <class Result>
  static void set(Lane& lane, Result result) {
    view<Result>(lane) = result;
  }
};

double maximum(double a, double b) {
  if (a == b) return std::signbit(a) ? b : a;
  return a > b || std::isnan(a) ? a : b;
}

double minimum(double a, double b) { return -maximum(-a, -b); }

template <class Number>
void compare(Op op, Loop<Number> loop) {
  switch (op) {
    case Op::Equal: return loop(std::equal_to<Number>());
    case Op::NotEqual: return loop(std::not_equal_to<Number>());
    case Op::Less: return loop(std::less<Number>());
    case Op::LessEqual: return loop(std::less_equal<Number>());
    case Op::Greater: return loop(std::greater<Number>());
    default: return loop(std::greater_equal<Number>());
  }
}

void compute_floats(Op op, DType dtype, Loop<double> loop) {
  if (ir::is_comparison(op)) return compare(op, loop);
  switch (op) {
    case Op::Abs: return loop([](double x) { return std::abs(x); });
    case Op::Negate: return loop(std::negate<double>());
    case Op::Sign: return loop([](double x) { return x == 0 || std::isnan(x) ? x : std::copysign(1.0, x); });
    case Op::Floor: return loop([](double x) { return std::floor(x); });
    case Op::Ceil: return loop([](double x) { return std::ceil(x); });
    case Op::RoundEven: return loop([](double x) { return std::rint(x); });
    case Op::RoundAway: return loop([](double x) { return std::round(x); });
    case Op::IsFinite: return loop([](double x) { return std::isfinite(x); });
    case Op::Exp: return loop([](double x) { return std::exp(x); });
    case Op::Expm1: return loop([](double x) { return std::expm1(x); });
    case Op::Log: return loop([](double x) { return std::log(x); });
    case Op::Log1p: return loop([](double x) { return std::log1p(x); });
    case Op::Logistic: return loop([](double x) { return 1 / (1 + std::exp(-x)); });
    case Op::Tanh: return loop([](double x) { return std::tanh(x); });
    case Op::Erf: return loop([](double x) { return std::erf(x); });
    case Op::Erfc: return loop([](double x) { return std::erfc(x); });
    case Op::Sqrt: return loop([](double x) { return std::sqrt(x); });
    case Op::Rsqrt: return loop([](double x) { return 1 / std::sqrt(x); });
    case Op::Cbrt: return loop([](double x) { return std::cbrt(x); });
    case Op::Sin: return loop([](double x) { return std::sin(x); });
    case Op::Cos: return loop([](double x) { return std::cos(x); });
    case Op::Tan: return loop([](double x) { return std::tan(x); });
    case Op::Add: return loop(std::plus<double>());
    case Op::Subtract: return loop(std::minus<double>());
    case Op::Multiply: return loop(std::multiplies<double>());
    case Op::Divide: return loop(std::divides<double>());
    case Op::Remainder: return loop([](double a, double b) { return std::fmod(a, b); });
    case Op::Power: return loop([](double a, double b) { return std::pow(a, b); });
    case Op::Atan2: return loop([](double a, double b) { return std::atan2(a, b); });
    case Op::Maximum: return loop([](double a, double b) { return maximum(a, b); });
    case Op::Minimum: return loop([](double a, double b) { return minimum(a, b); });
    case Op::Clamp: return loop([](double low, double x, double high) { return minimum(maximum(low, x), high); });
    default: fail("{} is not defined on {}", name_of(op), name_of(dtype));
  }
}

// XLA gives these a result where C++ has none.
int64_t divide(int64_t a, int64_t b) {
  if (b == 0) return -1;
  return b == -1 ? static_cast<int64_t>(-static_cast<uint64_t>(a)) : a / b;
}

int64_t remainder(int64_t a, int64_t b) {
  if (b == 0) return a;
  return b == -1 ? 0 : a % b;
}

uint64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t product = 1;
  for (uint64_t square = base, bits = exponent; bits != 0; bits >>= 1, square *= square) {
    if ((bits & 1) != 0) product *= square;
  }
  return product;
}

// Sums and products are unsigned so that they wrap; so are shift counts, so that a negative one is past the width.
void compute_integers(Op op, DType dtype, Loop<int64_t> loop) {
  if (ir::is_comparison(op)) return compare(op, loop);
  const uint64_t width = bits_of(dtype);
  const uint64_t spare = 64 - width;
  switch (op) {
    case Op::Abs: return loop([](int64_t x) { return x < 0 ? -static_cast<uint64_t>(x) : x; });
    case Op::Negate: return loop(std::negate<uint64_t>());
    case Op::Sign: return loop([](int64_t x) { return std::clamp<int64_t>(x, -1, 1); });
    case Op::Not: return dtype == DType::Pred ? loop(std::logical_not<int64_t>()) : loop(std::bit_not<int64_t>());
    case Op::Add: return loop(std::plus<uint64_t>());
    case Op::Subtract: return loop(std::minus<uint64_t>());
    case Op::Multiply: return loop(std::multiplies<uint64_t>());
    case Op::Divide: return loop(divide);
    case Op::Remainder: return loop(remainder);
    case Op::Power: return loop(power);
    case Op::Maximum: return loop([](int64_t a, int64_t b) { return std::max(a, b); });
    case Op::Minimum: return loop([](int64_t a, int64_t b) { return std::min(a, b); });
    case Op::And: return loop(std::bit_and<int64_t>());
    case Op::Or: return loop(std::bit_or<int64_t>());
    case Op::Xor: return loop(std::bit_xor<int64_t>());
    case Op::ShiftLeft: return loop([=](uint64_t x, uint64_t by) { return by < width ? x << by : 0; });
    case Op::ShiftRightLogical:
      return loop([=](uint64_t x, uint64_t by) { return by < width ? x << spare >> (spare + by) : 0; });
    case Op::ShiftRightArithmetic:
      return loop([=](int64_t x, uint64_t by) { return x << spare >> (spare + std::min(by, width - 1)); });
    case Op::Clamp: return loop([](int64_t low, int64_t x, int64_t high) { return std::min(std::max(low, x), high); });
    default: fail("{} is not defined on {}", name_of(op), name_of(dtype));
  }
}

void round_lanes(std::span<Lane> lanes, DType dtype) {
  dispatch(dtype, [&]<class E>(E) {
    for (Lane& lane : lanes) {
      auto& number = view<typename E::Number>(lane);
      number = E::decode(E::encode(number));
    }
  });
}

// Folds the bits that a double cannot hold into its last one, so that rounding it again is like rounding once.
double to_double_sticky(int64_t whole) {
  constexpr int64_t kExact = int64_t{1} << 53;
  constexpr int64_t kLost = (1 << 11) - 1;
  if (whole >= -kExact && whole <= kExact) return static_cast<double>(whole);
  return static_cast<double>((whole & ~kLost) | ((whole & kLost) != 0 ? kLost + 1 : 0));
}

template <class E>
int64_t truncate(double real) {
  if constexpr (std::is_same_v<E, encoding::Pred>) return real != 0 ? 1 : 0;
  if (std::isnan(real)) return 0;
  if (real >= static_cast<double>(E::largest())) return E::largest();
  return real <= static_cast<double>(E::lowest()) ? E::lowest() : static_cast<int64_t>(real);
}

void bitcast_lanes(std::span<Lane> lanes, DType from, DType to) {
  dispatch(from, [&]<class E>(E) {
    for (Lane& lane : lanes) lane.whole = E::encode(view<typename E::Number>(lane));
  });
  dispatch(to, [&]<class E>(E) {
    for (Lane& lane : lanes) view<typename E::Number>(lane) = E::decode(lane.whole);
  });
}

void decode_lanes(const std::byte* memory, DType dtype, bool packed, int64_t first, int64_t stride,
                  std::span<Lane> lanes) {
  dispatch(dtype, [&]<class E>(E) {
    int64_t index = first;
    for (Lane& lane : lanes) {
      typename E::Bits bits;
      if (sizeof bits == 1 && packed) {
        bits = std::to_integer<std::uint8_t>(memory[index >> 1] >> (index & 1) * 4);
      } else {
        std::memcpy(&bits, memory + index * sizeof bits, sizeof bits);
      }
      view<typename E::Number>(lane) = E::decode(bits);
      index += stride;
    }
  });
}

void encode_lanes(std::byte* memory, DType dtype, bool packed, int64_t first, int64_t stride,
                  std::span<const Lane> lanes) {
  dispatch(dtype, [&]<class E>(E) {
    int64_t index = first;
    for (const Lane& lane : lanes) {
      const typename E::Bits bits = E::encode(view<typename E::Number>(lane));
      if (sizeof bits == 1 && packed) {
        const int64_t shift = (index & 1) * 4;
        std::byte& pair = memory[index >> 1];
        pair = (pair & (std::byte{0xf0} >> shift)) | (static_cast<std::byte>(bits & 0xf) << shift);
      } else {
        std::memcpy(memory + index * sizeof bits, &bits, sizeof bits);
      }
      index += stride;
    }
  });
}

}  // namespace

Lane to_lane(Scalar value) {
  Lane lane{};
  std::visit([&]<class Number>(Number number) { view<Number>(lane) = number; }, value);
  return lane;
}

Scalar to_scalar(Lane lane, DType dtype) { return ir::is_float(dtype) ? Scalar(lane.real) : Scalar(lane.whole); }

void convert_lanes(std::span<Lane> lanes, DType from, DType to) {
  if (ir::is_float(from) && !ir::is_float(to)) {
    return dispatch(to, [&]<class E>(E) {
      if constexpr (!kIsFloat<E>) {
        for (Lane& lane : lanes) lane.whole = truncate<E>(lane.real);
      }
    });
  }
  if (!ir::is_float(from) && ir::is_float(to)) {
    for (Lane& lane : lanes) {
      lane.real = to == DType::F64 ? static_cast<double>(lane.whole) : to_double_sticky(lane.whole);
    }
  }
  round_lanes(lanes, to);
}

void apply_lanes(Op op, DType result, DType operand, std::span<const Lane* const> operands, std::span<Lane> out) {
  if (op == Op::Convert || op == Op::Bitcast) {
    if (operands[0] != out.data()) std::copy_n(operands[0], out.size(), out.data());
    return op == Op::Convert ? convert_lanes(out, operand, result) : bitcast_lanes(out, operand, result);
  }
  if (op == Op::Select) {
    for (std::size_t i = 0; i < out.size(); ++i) out[i] = operands[operands[0][i].whole != 0 ? 1 : 2][i];
  } else if (ir::is_float(operand)) {
    compute_floats(op, operand, {operands, out});
    // XLA computes in f32. A result that underflows there is 0, and so NaN in a type that has no zero.
    if (ir::is_float(result) && !ir::info(result).has_sign) round_lanes(out, DType::F32);
  } else {
    compute_integers(op, operand, {operands, out});
  }
  round_lanes(out, result);
}

Lane fold_lanes(Op combiner, DType dtype, Lane total, std::span<const Lane> lanes) {
  const auto fold = [&]<class Number>(Number sum, auto function) {
    for (const Lane& lane : lanes) sum = function(sum, view<Number>(lane));
    return to_lane(sum);
  };
  if (ir::is_float(dtype)) {
    switch (combiner) {
      case Op::Add: return fold(total.real, std::plus<>());
      case Op::Multiply: return fold(total.real, std::multiplies<>());
      case Op::Maximum: return fold(total.real, maximum);
      case Op::Minimum: return fold(total.real, minimum);
      default: fail("{} cannot reduce {}", name_of(combiner), name_of(dtype));
    }
  }
  return fold(total.whole, [&](int64_t a, int64_t b) {
    const std::array<Scalar, 2> pair{a, b};
    return std::get<int64_t>(apply(combiner, dtype, dtype, pair));
  });
}

void read_lanes(const std::byte* memory, DType dtype, int64_t first, int64_t stride, std::span<Lane> lanes) {
  decode_lanes(memory, dtype, ir::is_sub_byte(dtype), first, stride, lanes);
}

void write_lanes(std::byte* memory, DType dtype, int64_t first, int64_t stride, std::span<const Lane> lanes) {
  encode_lanes(memory, dtype, ir::is_sub_byte(dtype), first, stride, lanes);
}

void read_lanes(const Tensor& tensor, int64_t first, std::span<Lane> lanes) {
  decode_lanes(tensor.bytes().data(), tensor.type().dtype, /*packed=*/false, first, 1, lanes);
}

void write_lanes(Tensor& tensor, int64_t first, std::span<const Lane> lanes) {
  encode_lanes(tensor.bytes().data(), tensor.type().dtype, /*packed=*/false, first, 1, lanes);
}

}  // namespace fusemm::host
