// Division by a number that is known only at launch. Plain C++: the host includes this too.
#pragma once

namespace fusemm::device {

/// Divides numbers below 2^31 by a multiplication. A real division is forty dependent instructions, and a block has a
/// dozen of them to do before its first load.
struct Divisor {
  unsigned value, multiplier, shift;
};

#ifdef __CUDACC__
struct Division {
  int quotient, remainder;
};

__device__ __forceinline__ Division divide(unsigned number, const Divisor& by) {
  const unsigned quotient = (__umulhi(number, by.multiplier) + number) >> by.shift;
  return {static_cast<int>(quotient), static_cast<int>(number - quotient * by.value)};
}
#else
constexpr Divisor divisor(unsigned long long value) {
  unsigned shift = 0;
  while (1ULL << shift < value) ++shift;
  return {static_cast<unsigned>(value), static_cast<unsigned>((((1ULL << shift) - value) << 32) / value + 1), shift};
}
#endif

}  // namespace fusemm::device
