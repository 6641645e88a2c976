// Ways to multiply decoded weights by their group's scale, in the activations' 16-bit type T. The host chooses the
// cheapest whose range suffices (backends/native/gemm/common/decoder.cpp). Each has:
//   kGain                        a power of two by which its results are too large
//   factors                      words with a half for each of a thread's two rows
//   of(scales, undo)             makes them from those rows' scales, and the inverse of the decoder's gain
//   apply(weights, row, offset)  two weights of a row times its scale, plus the offset
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/gemm/common/decoders.cuh"

namespace fusemm::device {

template <class T>
struct OneFactor {
  static constexpr float kGain = 1;

  uint32 factors[1];

  static DEVICE OneFactor of(const auto& scales, float undo) {
    if constexpr (kSame<T, bf16> && kSame<decltype(scales), const Run<bf16, 2>&>) {
      return {multiply_pairs<T>(scales.word[0], twice_power<T>(undo))};
    } else {
      return {T::encode_pair(scales[0] * undo, scales[1] * undo)};
    }
  }

  DEVICE uint32 apply(uint32 weights, int row, uint32 offset) const {
    return fma_pairs<T>(weights, both_halves(factors[0], row), offset);
  }
};

/// For a scale that f16 may not hold, though it holds the weights: a power of two near its root, and the rest.
struct TwoFactors {
  static constexpr float kGain = 1;

  uint32 factors[2];

  static DEVICE TwoFactors of(const auto& scales, float undo) {
    constexpr uint32 kExponent = 0x7f800000, kOne = 0x3f800000;
    float powers[2], rests[2];
    UNROLL
    for (int row = 0; row < 2; ++row) {
      const float whole = scales[row] * undo;
      const uint32 root = ((__float_as_uint(whole) & kExponent) + kOne) / 2 & kExponent;
      powers[row] = __uint_as_float(root);
      rests[row] = whole * __uint_as_float(2 * kOne - root);
    }
    return {f16::encode_pair(powers[0], powers[1]), f16::encode_pair(rests[0], rests[1])};
  }

  DEVICE uint32 apply(uint32 weights, int row, uint32 offset) const {
    return fma_pairs<f16>(multiply_pairs<f16>(weights, both_halves(factors[0], row)), both_halves(factors[1], row),
                          offset);
  }
};

/// For symmetric integers in bf16, which count from a power of two. That times the scale is exact, so one FMA takes
/// masked codes to scaled weights, with the same single rounding as OneFactor. Masked codes are subnormal, so this
/// needs scales from 2^-114 to 64. Trained weights have no others, and a warp that meets one goes on with OneFactor.
template <int Bits>
struct SymmetricFactor : OneFactor<bf16> {
  static constexpr float kGain = 0x1p-12F;

  static DEVICE SymmetricFactor of(const auto& scales, float) {
    if constexpr (kSame<decltype(scales), const Run<bf16, 2>&>) {
      return {{scales.word[0]}};
    } else {
      return {{bf16::encode_pair(scales[0], scales[1])}};
    }
  }

  /// 0, unless the gain loses bits of a scale, or its factor overflows and so makes this NaN.
  DEVICE uint32 misfit() const {
    const uint32 restored = multiply_pairs<bf16>(times(kGain), twice_power<bf16>(1 / kGain));
    return fma_pairs<bf16>(times(0x1p121F), 0, restored) ^ factors[0];
  }

  DEVICE uint32 apply_to_masked(uint32 codes, int side, int row) const {
    return fma_pairs<bf16>(codes, both_halves(times(Bits == 4 && side == 1 ? 0x1p117F : 0x1p121F), row),
                           both_halves(times(-kGain * (1 << (Bits - 1))), row));
  }

 private:
  DEVICE uint32 times(float power) const { return multiply_pairs<bf16>(factors[0], twice_power<bf16>(power)); }
};

/// An e4m3 scale is small enough to undo all but 2^-8 of e2m1's gain. There can be no offset.
template <class T>
struct Nvfp4Factor : OneFactor<T> {
  static constexpr float kGain = 0x1p-8F;

  static DEVICE Nvfp4Factor of(const Run<e4m3, 2>& scales, float undo) {
    return {multiply_pairs<T>(Fp8ToHalf<T, e4m3>::decode(scales.word[0], 0, 0), twice_power<T>(kGain * undo))};
  }
};

/// An e8m0 scale only has to move into the exponent, unless it is too large to undo e2m1's gain as well. Trained
/// weights have none such, so the factor is capped, and the main loop branches to multiply by what is left.
template <class T>
struct Mxfp4Factor : OneFactor<T> {
  static constexpr bool kBf16 = kSame<T, bf16>;
  /// As much as leaves the least weight exact. It raises the cap from 2 to 64.
  static constexpr float kGain = kBf16 ? 0x1p-5F : 1, kCap = 2 / kGain;

  static DEVICE Mxfp4Factor of(const Run<e8m0, 2>& scales, float) {
    const uint32 capped = __vminu2(exponents(scales), kCapExponents);
    if constexpr (kBf16) return {capped * 0x80 + (254 * kBoth - kCapExponents) * 0x80};
    // Under an f16 exponent of 0 every weight rounds to 0.
    constexpr uint32 kLeast = kCapExponents - 30 * kBoth;
    return {__vmaxu2(capped, kLeast) * 0x400 - kLeast * 0x400};
  }

  static DEVICE bool is_capped(const Run<e8m0, 2>& scales) {
    return __vminu2(exponents(scales), kCapExponents) != exponents(scales);
  }

  static DEVICE uint32 rest_of(float scale) { return twice<T>(scale <= kCap ? 1 : scale / kCap); }

 private:
  static constexpr uint32 kBoth = 0x00010001, kCapExponents = (kBf16 ? 133 : 128) * kBoth;

  static DEVICE uint32 exponents(const Run<e8m0, 2>& scales) { return pick_bytes(scales.word[0], 0, 0x4140); }
};

}  // namespace fusemm::device
