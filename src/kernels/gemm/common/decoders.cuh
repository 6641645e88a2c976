// Decoders, which turn words of codes into the registers of an MMA's A operand. The host chooses one
// (backends/native/gemm/common/decoder.cpp), and its FragmentOrder lays out the words.
//
// A word has two sides, which usually are a thread's two rows. Its nibbles alternate between them, so that one mask
// picks a whole register, and its bytes lie in pairs. A decoder serves one row, and has:
//   kBits                     the width of a code
//   kGain                     a power of two by which its results are too large, or its negative
//   decode(word, side, half)  the word's register 2 * half + side, which holds (code - zero) * kGain exactly
//   set_zero(zero)            if its codes are integers: the zero point of one group
//   masked(word, side, half)  if so, the register before its FMA, in which signed codes count from the lowest
//   set_table(number_at)      if they are places in a table. Its `gain` and `inverse_gain` then stand for kGain
#pragma once

#include "kernels/common/mma_sync.cuh"

namespace fusemm::device {

/// From 4-bit integers to f16 or bf16, with one mask and one FMA for two codes.
///
/// Masked in place, a nibble is a whole number of last places: under an exponent that makes them 1 in f16, and as a
/// subnormal of 2^-133 each in bf16, whose mantissa is too short for that. The FMA rescales and subtracts the zero.
/// The f16 exponents and constants are those that FasterTransformer introduced and Marlin uses.
template <class T, bool Signed>
struct Int4ToHalf {
  static constexpr bool kBf16 = kSame<T, bf16>;
  static constexpr float kGain = kBf16 ? 0x1p-7F : 1.F;
  static constexpr int kBits = 4;

  uint32 addends[2];

  DEVICE void set_zero(int zero) {
    zero += Signed ? 8 : 0;
    if constexpr (kBf16) {
      const uint32 bits = __float_as_uint(static_cast<float>(zero) * -kGain);
      addends[0] = addends[1] = __byte_perm(bits, 0, 0x3232);
    } else {  // -(1024 + zero) or -(64 + zero), by the same exponents.
      addends[0] = 0xe400e400 + zero * 0x00010001;
      addends[1] = 0xd400d400 + zero * 0x00100010;
    }
  }

  DEVICE uint32 decode(uint32 word, int side, int half) const {
    const uint32 factor = kBf16 ? (side == 0 ? 0x7e807e80 : 0x7c807c80) : (side == 0 ? 0x3c003c00 : 0x2c002c00);
    return fma_pairs<T>(masked(word, side, half), factor, addends[side]);
  }

  static DEVICE uint32 masked(uint32 word, int side, int half) {
    constexpr uint32 kExponent = kBf16 ? 0 : 0x64006400;
    const uint32 shift = 4 * side;
    return mask_and_flip(word >> 8 * half, 0x000f000f << shift, kExponent | (Signed ? 0x00080008 << shift : 0));
  }
};

/// From 8-bit integers, in the same way. A whole byte fits, as bf16's first normal numbers go on in steps of 2^-133.
template <class T, bool Signed>
struct Int8ToHalf {
  static constexpr bool kBf16 = kSame<T, bf16>;
  static constexpr float kGain = kBf16 ? 0x1p-6F : 1.F;
  static constexpr int kBits = 8;

  uint32 addend;

  DEVICE void set_zero(int zero) {
    zero += Signed ? 128 : 0;
    addend = kBf16 ? __byte_perm(__float_as_uint(static_cast<float>(zero) * -kGain), 0, 0x3232)
                   : 0xe400e400 + zero * 0x00010001;
  }

  DEVICE uint32 decode(uint32 word, int side, int half) const {
    return fma_pairs<T>(masked(word, side, half), kBf16 ? 0x7f007f00 : 0x3c003c00, addend);
  }

  static DEVICE uint32 masked(uint32 word, int side, int) {
    return pick_bytes(word ^ (Signed ? 0x80808080 : 0), kBf16 ? 0 : 0x64, side == 0 ? 0x4140 : 0x4342);
  }
};

/// From e4m3 or e5m2. Only moving the bits would be shorter, but would make numbers of NaN and infinity.
template <class T, class Code>
struct Fp8ToHalf {
  static constexpr float kGain = 1;
  static constexpr int kBits = 8;

  static DEVICE uint32 decode(uint32 word, int side, int) {
    if constexpr (FUSEMM_ARCH < 890 && kSame<Code, e4m3>) return widen_e4m3_by_bits<T>(word, side);
    const uint32 halves = widen_pair<Code>(word, side);
    if constexpr (kSame<T, f16>) return halves;
    return __byte_perm(__float_as_uint(f16::decode(halves)), __float_as_uint(f16::decode(halves >> 16)), 0x7632);
  }
};

/// From e2m1, whose three low bits are those of a tiny f16 or bf16, be it normal or subnormal. They only have to move
/// there, and the sign to the top. With `Rescales`, an FMA then takes out the gain.
template <class T, bool Rescales>
struct E2m1ToHalf {
  static constexpr bool kBf16 = kSame<T, bf16>;
  static constexpr float kTiny = kBf16 ? 0x1p-126F : 0x1p-14F, kGain = Rescales ? 1 : kTiny;
  static constexpr int kBits = 4;

  static DEVICE uint32 decode(uint32 word, int side, int half) {
    const uint32 tiny = kBf16 ? tiny_bf16(word, side, half) : tiny_f16(word, side, half);
    return Rescales ? multiply_pairs<T>(tiny, twice_power<T>(1 / kTiny)) : tiny;
  }

 private:
  /// Both sides' signs move away from their magnitudes at once.
  static DEVICE uint32 tiny_bf16(uint32 word, int side, int half) {
    const uint32 apart = half == 0 ? blend(word << 8, word << 2, 0x88008800) : blend(word, word >> 6, 0x88008800);
    return apart << 4 * (1 - side) & 0x81c081c0;
  }

  /// There a sign would land on the other side's magnitude, so a run of ones carries it up. The factor is odd only to
  /// keep this a multiplication: a shift would go to the pipe that the masks fill.
  static DEVICE uint32 tiny_f16(uint32 word, int side, int half) {
    const uint32 nibbles = mask_and_flip(word >> 8 * half, 0x000f000f << 4 * side, 0);
    return (nibbles * ((0x200 >> 4 * side) + 1) + 0x70007000) & 0x8e008e00;
  }
};

/// From places in a table of 16 numbers. A place is a nibble, or a byte that is clamped.
template <class T, int Bits>
class TableToHalf {
 public:
  static constexpr int kBits = Bits;

  /// In f16, whose range is short, it brings the largest number between 1 and 2.
  float gain = 1, inverse_gain = 1;

  DEVICE void set_table(auto number_at) {
    float numbers[16], largest = 0x1p-100F;
    UNROLL
    for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(numbers[i] = number_at(i)));
    if constexpr (kSame<T, f16>) {
      inverse_gain = __uint_as_float(__float_as_uint(fminf(largest, 0x1p100F)) & 0x7f800000);
      gain = __uint_as_float(0x7f000000 - __float_as_uint(inverse_gain));
    }
    UNROLL
    for (int i = 0; i < 16; i += 4) {
      const auto pair = [&](int j) { return T::encode_pair(numbers[j] * gain, numbers[j + 1] * gain); };
      low_bytes_[i / 4] = pick_bytes(pair(i), pair(i + 2), 0x6420);
      high_bytes_[i / 4] = pick_bytes(pair(i), pair(i + 2), 0x7531);
    }
  }

  DEVICE uint32 decode(uint32 word, int side, int half) const {
    if constexpr (Bits == 4) {
      return look_up(pick_bytes(word, 0, half == 0 ? 0x20 : 0x31), side == 0 ? 0x6240 : 0x7351);
    } else {
      const uint32 places = __vminu4(word, 0x0f0f0f0f);
      return look_up(pick_bytes(places | places >> 4, 0, 0x20), side == 0 ? 0x5140 : 0x7362);
    }
  }

 private:
  /// Finds the low and the high bytes for four nibbles, which serve both sides, and joins two of them.
  DEVICE uint32 look_up(uint32 places, uint32 pair) const {
    return pick_bytes(bytes_at(low_bytes_, places), bytes_at(high_bytes_, places), pair);
  }

  static DEVICE uint32 bytes_at(const uint32 (&bytes)[4], uint32 places) {
    const uint32 among_eight = places & 0x7777;
    return pick_bytes(pick_bytes(bytes[0], bytes[1], among_eight), pick_bytes(bytes[2], bytes[3], among_eight),
                      mask_and_flip(places >> 1, 0x4444, 0x3210));
  }

  uint32 low_bytes_[4], high_bytes_[4];
};

/// From 4-bit integers to e4m3, whose codes 0 to 15 stand for that many times 2^-9. Four codes make a register.
/// Signed codes without a zero point only have to go from two's complement to sign and magnitude.
struct SymmetricInt4ToFp8 {
  static constexpr float kGain = 0x1p-9F;
  static constexpr int kBits = 4;

  DEVICE uint32 decode(uint32 word, int side, int) const {
    // A negative code is the complement of its low bits, plus 1, plus the sign. Each byte of the mask is 255 times its
    // flag, and 255 has an inverse modulo 2^32, so one multiplication adds both.
    constexpr uint32 kInverseOf255 = 0xfefefeff;
    const uint32 is_negative = top_bits(side == 0 ? word * 16 : word);
    return flip_and_mask(word >> 4 * side, is_negative, 0x07070707) + is_negative * (0x81 * kInverseOf255);
  }
};

/// The same with a zero point.
template <bool Signed>
struct Int4ToFp8 {
  static constexpr float kGain = -0x1p-9F;
  static constexpr int kBits = 4;

  uint32 up, down;

  DEVICE void set_zero(int zero) {
    const uint32 zeros = (zero + (Signed ? 8 : 0)) * 0x01010101U;
    up = 0x80808080 - zeros;
    down = 0x80808080 + zeros;
  }

  DEVICE uint32 decode(uint32 word, int side, int) const {
    const uint32 codes = mask_and_flip(word >> 4 * side, 0x0f0f0f0f, Signed ? 0x08080808 : 0);
    // Where code >= zero, `above` has its top bit set and is zero - code in sign and magnitude. Elsewhere `below` is,
    // once its top bit is cleared.
    const uint32 above = up + codes;
    const uint32 below = down - codes;
    const uint32 is_above = top_bits(above);
    return (above & is_above) | (below & 0x7f7f7f7f & ~is_above);
  }
};

}  // namespace fusemm::device
