// A *record* is a row's softmax over some of its keys. Threads share it in *parts* of four dimensions.
#pragma once

#include "kernels/attention/problem.cuh"
#include "kernels/common/maxima.cuh"

namespace fusemm::device::attention {

inline constexpr float kLog2E = 1.44269504F;
/// Finite, so that a row without keys has weights of 0 and not NaN.
inline constexpr float kNoScore = -3.4028234e38F;
/// A row's top score weighs 2 to this power, which keeps small weights out of f16's subnormals.
template <class C>
inline constexpr float kTopExponent = kSame<typename C::Half, f16> ? 12 : 0;

template <class C>
inline constexpr int kRecordFloats = C::kValueSize + kRecordExtra;

/// The top score and the total weight.
template <class C>
DEVICE float2& tail_of(float* record) {
  return *reinterpret_cast<float2*>(record + C::kValueSize);
}

DEVICE float4& sums_of(float* record, int dimension) { return *reinterpret_cast<float4*>(record + dimension); }

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Part {
  float4 sums{};
  float2 tail{kNoScore, 0};

  DEVICE void add(float4 more, float weight) {
    sums = {sums.x + more.x * weight, sums.y + more.y * weight, sums.z + more.z * weight, sums.w + more.w * weight};
  }

  /// Takes in `Count` parts. Every `Count` adjacent lanes have the same row, and lane i of them brings part i's tail.
  template <int Count>
  DEVICE void absorb(const float4 (&others)[Count], float2 other_tail) {
    const float top = fmaxf(tail.x, maximum_across<Count - 1>(other_tail.x));
    const float fading = power_of_two(tail.x - top), weight = power_of_two(other_tail.x - top);
    Part next{{}, {top, tail.y * fading + sum_across<Count - 1>(other_tail.y * weight)}};
    next.add(sums, fading);
    UNROLL
    for (int i = 0; i < Count; ++i) next.add(others[i], __shfl_sync(kAllLanes, weight, i, Count));
    *this = next;
  }
};

/// Rows are cut into *lines*, each of which adjacent lanes take together. This is where a thread's part of one lies.
template <class C>
struct Line {
  static constexpr int kLanes = C::kValueSize <= 64 ? 16 : 32;
  static constexpr int kPerRow = ceil_div(C::kValueSize, 4 * kLanes);
  static constexpr int kAtOnce = 32 * C::kWarps / kLanes;  ///< By a block.

  int row, dimension;
  bool exists;  ///< Otherwise the lane lies past the row's end, and repeats its last part.

  DEVICE explicit Line(uint32 index) : row(index / kPerRow) {
    const int own = 4 * (index % kPerRow * kLanes + threadIdx.x % kLanes);
    exists = C::kValueSize % (4 * kLanes) == 0 || own < C::kValueSize;
    dimension = exists ? own : C::kValueSize - 4;
  }

  /// The thread's own among kAtOnce.
  static DEVICE int own() { return threadIdx.x / kLanes; }
};

}  // namespace fusemm::device::attention
