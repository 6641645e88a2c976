// The pointwise operations whose meaning in XLA is not that of a C++ operator or a CUDA function.
#pragma once

#include "kernels/common/formats.cuh"

namespace fusemm::device {

DEVICE float negative_infinity() { return __uint_as_float(0xff800000); }

/// Propagates NaN.
template <class V>
DEVICE V maximum(V a, V b) {
  if constexpr (kSame<V, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else if constexpr (kSame<V, double>) {
    return isnan(a) || isnan(b) ? a + b : fmax(a, b);
  } else {
    return greatest(a, b);
  }
}

template <class V>
DEVICE V minimum(V a, V b) {
  if constexpr (kSame<V, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else if constexpr (kSame<V, double>) {
    return isnan(a) || isnan(b) ? a + b : fmin(a, b);
  } else {
    return least(a, b);
  }
}

/// Keeps zeros and NaN.
template <class V>
DEVICE V sign(V x) {
  if (x > 0) return 1;
  return x < 0 ? V(-1) : x;
}

DEVICE float toward_zero(double x) { return __double2float_rz(x); }
DEVICE float toward_zero(int64 x) { return __ll2float_rz(x); }
DEVICE float toward_zero(int x) { return __int2float_rz(x); }

/// Rounds to odd, so that a second rounding to a narrower float is the only one that counts.
template <class V>
DEVICE float narrow(V x) {
  const float truncated = toward_zero(x);
  return static_cast<V>(truncated) == x ? truncated : __uint_as_float(__float_as_uint(truncated) | 1);
}

/// Truncates and saturates, which a cast does not promise; NaN gives 0.
template <class Integer, class Float>
DEVICE Integer truncate(Float x) {
  if constexpr (kSame<Integer, int> && kSame<Float, float>) return __float2int_rz(x);
  if (isnan(x)) return 0;
  return kSame<Integer, int> ? __double2int_rz(x) : __double2ll_rz(x);
}

/// A product that is rounded even where a sum follows.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
/// A sum that takes in no product unrounded.
DEVICE float rounded_sum(float a, float b) { return __fadd_rn(a, b); }
DEVICE double rounded_sum(double a, double b) { return __dadd_rn(a, b); }

// Integer arithmetic wraps, and never traps.

DEVICE uint32 as_unsigned(int x) { return x; }
DEVICE uint64 as_unsigned(int64 x) { return x; }

template <class V>
DEVICE V quotient(V a, V b) {
  if (b == 0) return -1;
  return b == -1 ? V(0 - as_unsigned(a)) : a / b;
}

template <class V>
DEVICE V modulo(V a, V b) {
  if (b == 0) return a;
  return b == -1 ? 0 : a % b;
}

template <class V>
DEVICE V integer_power(V base, V exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  auto result = as_unsigned(V{1});
  auto factor = as_unsigned(base);
  for (auto rest = as_unsigned(exponent); rest != 0; rest >>= 1, factor *= factor) {
    if (rest & 1) result *= factor;
  }
  return result;
}

template <class T, class V>
DEVICE V shift_left(V x, V count) {
  return as_unsigned(count) < T::kBits ? V(as_unsigned(x) << count) : 0;
}

template <class T, class V>
DEVICE V shift_right_logical(V x, V count) {
  constexpr int kSpare = 8 * sizeof(V) - T::kBits;
  return as_unsigned(count) < T::kBits ? V(as_unsigned(x) << kSpare >> kSpare >> count) : 0;
}

template <class T, class V>
DEVICE V shift_right_arithmetic(V x, V count) {
  constexpr int kSpare = 8 * sizeof(V) - T::kBits;
  return V(as_unsigned(x) << kSpare) >> kSpare >> (as_unsigned(count) < T::kBits ? count : T::kBits - 1);
}

template <class To, class From>
DEVICE typename To::Value bitcast(typename From::Value x) {
  const typename From::Bits from = From::encode(x);
  typename To::Bits to;
  memcpy(&to, &from, sizeof(to));
  return To::decode(to);
}

/// Within two units in the last place, with no slow path.
DEVICE float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// For results of 16 bits or fewer: the relative error is a few millionths.

DEVICE float coarse_exp(float x) { return __expf(x); }

/// Subnormals cannot matter beside the 1, and without them it is four instructions.
DEVICE float coarse_logistic(float x) {
  float value = x * -1.44269504F;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// The hardware's tanh has only 11 bits, which GELU's 1 + tanh would cancel.
DEVICE float coarse_tanh(float x) {
  const float near_zero = x * (1 - x * x * (1.F / 3));
  return fabsf(x) < 0.0625F ? near_zero : 2 * coarse_logistic(2 * x) - 1;
}

}  // namespace fusemm::device
