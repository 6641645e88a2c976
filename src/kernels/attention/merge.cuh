// Joins the parts of a row's softmax: first those of a block's warps, then those of the blocks that share a sequence.
// The order is fixed, whichever block happens to do it.
#pragma once

#include "kernels/attention/softmax.cuh"

namespace fusemm::device::attention {

/// Four dimensions of a record.
struct Part {
  float4 sums;
  float2 tail;  ///< The greatest score and the total weight.

  DEVICE void add(const Part& other, float weight) {
    sums = {sums.x + other.sums.x * weight, sums.y + other.sums.y * weight, sums.z + other.sums.z * weight,
            sums.w + other.sums.w * weight};
    tail.y += other.tail.y * weight;
  }
};

/// `read(i)` gives part i. `Batch` of them are in flight together.
template <int Batch>
DEVICE Part joined(int count, auto read) {
  Part whole{{}, {kNoScore, 0}};
  ROLLED
  for (int first = 0; first < count; first += Batch) {
    Part parts[Batch];
    Part next{{}, {whole.tail.x, 0}};
    UNROLL
    for (int i = 0; i < Batch; ++i) {
      parts[i] = read(least(first + i, count - 1));
      next.tail.x = fmaxf(next.tail.x, parts[i].tail.x);
    }
    next.add(whole, power_of_two(whole.tail.x - next.tail.x));
    UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (first + i < count) next.add(parts[i], power_of_two(parts[i].tail.x - next.tail.x));
    }
    whole = next;
  }
  return whole;
}

template <class C>
class Merge {
  static constexpr int kPitch = C::kHeadSize + kRecordExtra;
  static constexpr int kTileFloats = C::kRows * kPitch;
  static constexpr int kThreads = 32 * C::kWarps;

 public:
  static constexpr int kWarpTiles = C::Orientation::kWarpsShareKeys ? 1 : C::kWarps;

  /// Where a warp's records go, in the block's shared memory.
  static DEVICE float* records_of(float* memory, int warp) {
    return memory + warp * (kWarpTiles == 1 ? 16 * kPitch : kTileFloats);
  }

  DEVICE Merge(const Problem& p, const Segment& segment)
      : p_(p), segment_(segment), value_factor_(product_of(p.value_factors, segment)) {}

  /// Called by all threads, once the warps' records are in `memory`.
  DEVICE void run(const float* memory) const {
    for_each_part([&](int row, int dimension) {
      const Part part = joined<kWarpTiles>(kWarpTiles, [&](int warp) {
        const float* record = memory + warp * kTileFloats + row * kPitch;
        return Part{*reinterpret_cast<const float4*>(record + dimension),
                    *reinterpret_cast<const float2*>(record + C::kHeadSize)};
      });
      if (segment_.blocks == 1) return finish(part, row, dimension);
      float* record = tile_of(blockIdx.x) + row * kPitch;
      *reinterpret_cast<float4*>(record + dimension) = part.sums;
      if (dimension == 0) *reinterpret_cast<float2*>(record + C::kHeadSize) = part.tail;
    });
    // Only one sequence that starts in a block can go on beyond it, so that block's counter is the sequence's.
    if (segment_.blocks == 1 || !is_last_to_arrive(p_.arrivals + segment_.first_block, segment_.blocks, kThreads))
      return;
    for_each_part([&](int row, int dimension) {
      const Part part = joined<16>(segment_.blocks, [&](int i) {
        const float* record = tile_of(segment_.first_block + i) + row * kPitch;
        return Part{__ldcg(reinterpret_cast<const float4*>(record + dimension)),
                    __ldcg(reinterpret_cast<const float2*>(record + C::kHeadSize))};
      });
      finish(part, row, dimension);
    });
  }

 private:
  DEVICE void for_each_part(auto visit) const {
    constexpr uint32 kParts = C::kHeadSize / 4;
    const uint32 rows = least(C::kRows, p_.tokens * p_.group - segment_.row_tile * C::kRows);
    ROLLED
    for (uint32 i = threadIdx.x; i < rows * kParts; i += kThreads) visit(i / kParts, i % kParts * 4);
  }

  /// A block has one tile for a sequence that goes on from the block before, and one for a sequence that it starts.
  DEVICE float* tile_of(int block) const {
    return p_.records + (2 * block + (block == segment_.first_block)) * kTileFloats;
  }

  DEVICE void finish(const Part& part, int index, int dimension) const {
    const Row row(p_, segment_, C::kRows, index);
    const float total = part.tail.y;
    const float sums[4]{part.sums.x, part.sums.y, part.sums.z, part.sums.w};
    const float factor = quick_divide(value_factor_, total);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      char* const to = address_in(p_.result, segment_.request, row.token, row.head, dimension + i);
      const float value = total == 0 ? 0 : sums[i] * factor;
      if (p_.result.type == Float::F32) store<f32>(to, 0, value);
      if (p_.result.type == Float::BF16) store<bf16>(to, 0, value);
      if (p_.result.type == Float::F16) store<f16>(to, 0, value);
    }
    if (dimension == 0 && p_.log_sum_exp.data != nullptr) {
      store<f32>(address_in(p_.log_sum_exp, segment_.request, row.token, row.head), 0,
                 (part.tail.x + (log2f(total) - kTopExponent)) * (1 / kLog2E));
    }
  }

  const Problem& p_;
  const Segment& segment_;
  const float value_factor_;
};

}  // namespace fusemm::device::attention
