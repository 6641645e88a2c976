// Ways to multiply decoded weights by their group's scale, in the activations' 16-bit type T. The host chooses the
// cheapest whose range suffices (backends/native/gemm/common/decoder.cpp). Each has:
//   kGain                     a power of two by which its results are too large
//   set(scales, row, factor)  takes up one of two rows' scales, times the factor that undoes the decoder's gain
//   apply(weights, offset)    two weights times that, plus the offset
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/gemm/common/decoders.cuh"

namespace fusemm::device {

template <class T>
struct OneFactor {
  static constexpr float kGain = 1;

  uint32 scale;

  DEVICE void set(const auto& scales, int row, float factor) { scale = twice<T>(scales[row] * factor); }
  DEVICE uint32 apply(uint32 weights, uint32 offset) const { return fma_pairs<T>(weights, scale, offset); }
};

/// An e8m0 scale is a bf16's exponent, but for its least value and for NaN. The decoder must have no gain.
struct E8m0Factor : OneFactor<bf16> {
  DEVICE void set(const Run<e8m0, 2>& scales, int row, float) {
    uint32 pair = pick_bytes(scales.word[0], 0, 0x4140) * 0x80;
    asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x00400040));
    scale = both_halves(fma_pairs<bf16>(pair, 0, pair), row);  // Infinity times 0 is NaN.
  }
};

/// An e4m3 scale is small enough to undo all but 2^-8 of e2m1's gain. There can be no offset.
template <class T>
struct E4m3Factor : OneFactor<T> {
  static constexpr float kGain = 0x1p-8F;

  DEVICE void set(const Run<e4m3, 2>& scales, int row, float factor) {
    const uint32 pair = Fp8ToHalf<T, e4m3>::decode(scales.word[0], 0, 0);
    this->scale = both_halves(multiply_pairs<T>(pair, twice<T>(factor * kGain)), row);
  }
};

/// For a scale that f16 may not hold, though it holds the weights: a power of two near its root, and the rest.
struct TwoFactors : OneFactor<f16> {
  uint32 power;

  DEVICE void set(const auto& scales, int row, float factor) {
    constexpr uint32 kExponent = 0x7f800000, kOne = 0x3f800000;
    const float whole = scales[row] * factor;
    const uint32 root = ((__float_as_uint(whole) & kExponent) + kOne) / 2 & kExponent;
    power = twice<f16>(__uint_as_float(root));
    scale = twice<f16>(whole * __uint_as_float(2 * kOne - root));
  }

  DEVICE uint32 apply(uint32 weights, uint32 offset) const {
    return OneFactor::apply(multiply_pairs<f16>(weights, power), offset);
  }
};

}  // namespace fusemm::device
