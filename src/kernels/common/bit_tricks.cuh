// Single instructions on the words of codes and on pairs of 16-bit floats.
#pragma once

#include "kernels/common/formats.cuh"

namespace fusemm::device {

/// (a & b) ^ c in one instruction, which the compiler does not find when b and c are both constants.
DEVICE uint32 mask_and_flip(uint32 a, uint32 b, uint32 c) {
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

/// (a ^ b) & c, likewise.
DEVICE uint32 flip_and_mask(uint32 a, uint32 b, uint32 c) {
  asm("lop3.b32 %0, %1, %2, %3, 0x28;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

/// The bits of `a` where the mask is set, and those of `b` elsewhere.
DEVICE uint32 blend(uint32 a, uint32 b, uint32 mask) {
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(a) : "r"(a), "r"(b), "r"(mask));
  return a;
}

/// Four of the eight bytes of `low` and `high`, one for each of the selector's low nibbles. A nibble's top bit spreads
/// the byte's sign over it; __byte_perm spends an instruction on clearing those.
DEVICE uint32 pick_bytes(uint32 low, uint32 high, uint32 selector) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selector));
  return low;
}

/// Each byte's top bit, spread over the byte.
DEVICE uint32 top_bits(uint32 bytes) { return pick_bytes(bytes, 0, 0xba98); }

/// One half of a word in both. Spelled so, it becomes a modifier of the FMA that takes it.
DEVICE uint32 both_halves(uint32 word, int half) {
  uint16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[half]));
  return word;
}

template <class T>
DEVICE uint32 twice(float value) {
  return T::encode_pair(value, value);
}

/// The same for a power of two in T's normal range. A constant then becomes an immediate, and needs no conversion.
template <class T>
DEVICE uint32 twice_power(float value) {
  const uint32 bits = __float_as_uint(value) >> 16;
  return (kSame<T, bf16> ? bits : (bits & 0x8000) | ((bits & 0x7f80) - (112 << 7)) << 3) * 0x00010001;
}

template <class T>
DEVICE uint32 fma_pairs(uint32 a, uint32 b, uint32 c) {
  if constexpr (kSame<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  }
  return a;
}

template <class T>
DEVICE uint32 multiply_pairs(uint32 a, uint32 b) {
  return fma_pairs<T>(a, b, 0x80008000);
}

}  // namespace fusemm::device
