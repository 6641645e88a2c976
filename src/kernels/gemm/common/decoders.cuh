// Decoders, which turn words of packed codes into the registers of an MMA's A operand. The host chooses one
// (backends/native/gemm/common/decoder.cpp), and its FragmentOrder lays out the words.
//
// A thread holds two rows, whose codes alternate in a word, so that one mask picks a whole register. A decoder has:
//   kBits                    the width of a code
//   kGain                    a power of two by which its results are too large, or its negative
//   decode(word, row, half)  the word's register 2 * half + row, which holds (code - zero) * kGain exactly
//   kZeroBits                the width of the integer zero points that it subtracts, or 0 if it takes none
//   set_zero(row, zero)      if it does, for one row and one group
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

template <class T>
DEVICE uint32 twice(float value) {
  return T::encode_pair(value, value);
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

/// From 4-bit integers to f16 or bf16, with one mask and one FMA for two codes.
///
/// Masked in place, a nibble is a whole number of last places: under an exponent that makes them 1 in f16, and as a
/// subnormal of 2^-133 each in bf16, whose mantissa is too short for that. The FMA rescales and subtracts the zero.
/// The f16 exponents and constants are those that FasterTransformer introduced and Marlin uses.
template <class T, bool Signed>
struct Int4ToHalf {
  static constexpr bool kBf16 = kSame<T, bf16>;
  static constexpr float kGain = kBf16 ? 0x1p-7F : 1.F;
  static constexpr int kBits = 4, kZeroBits = 4;

  uint32 addend;

  DEVICE void set_zero(int row, int zero) {
    zero += Signed ? 8 : 0;
    if constexpr (kBf16) {
      const uint32 bits = __float_as_uint(static_cast<float>(zero) * -kGain);
      addend = __byte_perm(bits, 0, 0x3232);
    } else {  // -(1024 + zero) or -(64 + zero), by the same exponents.
      addend = row == 0 ? 0xe400e400 + zero * 0x00010001 : 0xd400d400 + zero * 0x00100010;
    }
  }

  DEVICE uint32 decode(uint32 word, int row, int half) const {
    constexpr uint32 kExponent = kBf16 ? 0 : 0x64006400;
    const uint32 shift = 4 * row;
    const uint32 bits =
        mask_and_flip(word >> 8 * half, 0x000f000f << shift, kExponent | (Signed ? 0x00080008 << shift : 0));
    const uint32 factor = kBf16 ? (row == 0 ? 0x7e807e80 : 0x7c807c80) : (row == 0 ? 0x3c003c00 : 0x2c002c00);
    return fma_pairs<T>(bits, factor, addend);
  }
};

/// Each byte's top bit, spread over the byte.
DEVICE uint32 top_bits(uint32 bytes) {
  asm("prmt.b32 %0, %0, 0, 0xba98;" : "+r"(bytes));
  return bytes;
}

/// From 4-bit integers to e4m3, whose codes 0 to 15 stand for that many times 2^-9. Four codes make a register.
/// Signed codes without a zero point only have to go from two's complement to sign and magnitude.
struct SymmetricInt4ToFp8 {
  static constexpr float kGain = 0x1p-9F;
  static constexpr int kBits = 4, kZeroBits = 0;

  DEVICE uint32 decode(uint32 word, int row, int) const {
    // A negative code is the complement of its low bits, plus 1, plus the sign. Each byte of the mask is 255 times its
    // flag, and 255 has an inverse modulo 2^32, so one multiplication adds both.
    constexpr uint32 kInverseOf255 = 0xfefefeff;
    const uint32 is_negative = top_bits(row == 0 ? word * 16 : word);
    return flip_and_mask(word >> 4 * row, is_negative, 0x07070707) + is_negative * (0x81 * kInverseOf255);
  }
};

/// The same with a zero point.
template <bool Signed>
struct Int4ToFp8 {
  static constexpr float kGain = -0x1p-9F;
  static constexpr int kBits = 4, kZeroBits = 4;

  uint32 up, down;

  DEVICE void set_zero(int, int zero) {
    const uint32 zeros = (zero + (Signed ? 8 : 0)) * 0x01010101U;
    up = 0x80808080 - zeros;
    down = 0x80808080 + zeros;
  }

  DEVICE uint32 decode(uint32 word, int row, int) const {
    const uint32 codes = mask_and_flip(word >> 4 * row, 0x0f0f0f0f, Signed ? 0x08080808 : 0);
    // Where code >= zero, `above` has its top bit set and is zero - code in sign and magnitude. Elsewhere `below` is,
    // once its top bit is cleared.
    const uint32 above = up + codes;
    const uint32 below = down - codes;
    const uint32 is_above = top_bits(above);
    return (above & is_above) | (below & 0x7f7f7f7f & ~is_above);
  }
};

}  // namespace fusemm::device
