// Joins the parts of a row's softmax: first those of a block's warps, then those of the blocks that share a sequence.
// The order is fixed, whichever block happens to do it.
#pragma once

#include "kernels/attention/inbox.cuh"
#include "kernels/attention/softmax.cuh"

namespace fusemm::device::attention {

/// Four dimensions of a record.
struct Part {
  float4 acc{};
  float2 tail{kNoScore, 0};  ///< The top score and the total weight.

  DEVICE void add(float4 more, float weight) {
    acc = {acc.x + more.x * weight, acc.y + more.y * weight, acc.z + more.z * weight, acc.w + more.w * weight};
  }

  /// Takes in `Count` parts. Every `Count` adjacent lanes have the same row, and lane i of them brings part i's tail.
  template <int Count>
  DEVICE void absorb(const float4 (&others)[Count], float2 other_tail) {
    const float top = fmaxf(tail.x, maximum_across<Count - 1>(other_tail.x));
    const float fading = power_of_two(tail.x - top), weight = power_of_two(other_tail.x - top);
    Part next{{}, {top, tail.y * fading + sum_across<Count - 1>(other_tail.y * weight)}};
    next.add(acc, fading);
    UNROLL
    for (int i = 0; i < Count; ++i) next.add(others[i], __shfl_sync(kAllLanes, weight, i, Count));
    *this = next;
  }
};

/// Each thread has the same four dimensions of every kRowsAtOnce-th row.
template <class C>
class Merge {
  static constexpr int kPitch = C::kHeadSize + kRecordExtra;
  static constexpr int kTileFloats = C::kRows * kPitch;
  static constexpr int kThreads = 32 * C::kWarps;
  static constexpr int kRowsAtOnce = kThreads / (C::kHeadSize / 4);
  static constexpr int kRowsInFlight = least(ceil_div(C::kRows, kRowsAtOnce), 4);
  static constexpr int kWarpTiles = C::Orientation::kWarpsShareKeys ? 1 : C::kWarps;
  static constexpr int kWarpFloats = C::kWarpBytes / 4;

 public:
  /// Where a warp's records go, in the block's shared memory. A warp with its own pipeline overwrites that.
  static DEVICE float* records_of(char* memory, int warp) {
    return reinterpret_cast<float*>(memory) + warp * (kWarpTiles == 1 ? 16 * kPitch : kWarpFloats);
  }

  DEVICE Merge(const Problem& p, const Segment& segment)
      : p_(p), segment_(segment), value_factors_(p.value_factors, segment) {}

  /// Called by all threads, once the warps' records are in `memory`.
  DEVICE void run(const float* memory, Inbox<C>& inbox) const {
    if constexpr (C::kCluster > 1) {
      join_warps(memory, [&](const Part& part, int row) { inbox.post(row, dimension(), part.acc, part.tail); });
      return join_cluster(inbox);
    }
    if (segment_.blocks == 1)
      return join_warps(memory, [&](const Part& part, int row) { finish(part, output_of(row)); });
    join_warps(memory, [&](const Part& part, int row) { publish(part, row); });
    // Only one sequence that starts in a block can go on beyond it, so that block's counter is the sequence's.
    if (is_last_to_arrive(p_.arrivals + segment_.first_block, segment_.blocks, kThreads)) join_blocks();
  }

 private:
  struct Output {
    char* line;
    Row row;
  };

  static DEVICE int first_row() { return threadIdx.x / (C::kHeadSize / 4); }
  static DEVICE int dimension() { return threadIdx.x % (C::kHeadSize / 4) * 4; }
  DEVICE int rows() const { return least<int>(C::kRows, p_.tokens * p_.group.value - segment_.row_tile * C::kRows); }

  /// A sequence's tiles are adjacent, and end before those of the next, which starts no earlier than this one ends.
  DEVICE float* record_of(int block, int row) const {
    return p_.records + (segment_.first_block + block) * kTileFloats + row * kPitch;
  }

  DEVICE void publish(const Part& part, int row) const {
    float* record = record_of(blockIdx.x, row);
    *reinterpret_cast<float4*>(record + dimension()) = part.acc;
    if (dimension() == 0) *reinterpret_cast<float2*>(record + C::kHeadSize) = part.tail;
  }

  /// `Count` records of one row in shared memory, `stride` floats apart.
  template <int Count>
  static DEVICE Part joined(const float* records, int stride) {
    const auto tail = [&](int i) { return *reinterpret_cast<const float2*>(records + i * stride + C::kHeadSize); };
    const auto acc = [&](int i) { return *reinterpret_cast<const float4*>(records + i * stride + dimension()); };
    if (Count == 1) return {acc(0), tail(0)};
    Part whole;
    UNROLL
    for (int i = 0; i < Count; ++i) whole.tail.x = fmaxf(whole.tail.x, tail(i).x);
    UNROLL
    for (int i = 0; i < Count; ++i) {
      const float weight = power_of_two(tail(i).x - whole.tail.x);
      whole.add(acc(i), weight);
      whole.tail.y += tail(i).y * weight;
    }
    return whole;
  }

  DEVICE void join_warps(const float* memory, auto take) const {
    ROLLED
    for (int top = 0; top < rows(); top += kRowsInFlight * kRowsAtOnce) {
      Part wholes[kRowsInFlight];
      UNROLL
      for (int r = 0; r < kRowsInFlight; ++r) {
        const int row = least(top + r * kRowsAtOnce + first_row(), C::kRows - 1);
        wholes[r] = joined<kWarpTiles>(memory + row * kPitch, kWarpFloats);
      }
      for_each_row(wholes, top, take);
    }
  }

  DEVICE void join_cluster(Inbox<C>& inbox) const {
    const int own_rows = inbox.expect(rows());
    ROLLED
    for (int top = 0; top < own_rows; top += kRowsAtOnce) {
      const int own = top + first_row();
      const Output output = output_of(own * C::kCluster + cluster_rank());
      inbox.arrived.wait(0);
      const Part whole = joined<C::kCluster>(inbox.records[least(own, own_rows - 1)][0], kPitch);
      if (own < own_rows) finish(whole, output);
    }
  }

  DEVICE void for_each_row(const Part (&parts)[kRowsInFlight], int top, auto take) const {
    UNROLL
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (const int row = top + r * kRowsAtOnce + first_row(); row < rows()) take(parts[r], row);
    }
  }

  /// Its time is that of its trips to L2, so each trip takes as many parts as the registers hold.
  DEVICE void join_blocks() const {
    constexpr int kPartsInFlight = C::kWarps == 4 || C::kRows > 8 ? 32 : 16;
    constexpr int kBlocksInFlight = least(kPartsInFlight / kRowsInFlight, 16);
    ROLLED
    for (int top = 0; top < rows(); top += kRowsInFlight * kRowsAtOnce) {
      const int row = top + first_row();
      Part wholes[kRowsInFlight];
      ROLLED
      for (int block = 0; block < segment_.blocks; block += kBlocksInFlight) {
        float4 acc[kRowsInFlight][kBlocksInFlight]{};
        float2 tails[kRowsInFlight];
        UNROLL
        for (int r = 0; r < kRowsInFlight; ++r) {
          const float* record = record_of(segment_.first_block + block, row) + r * kRowsAtOnce * kPitch;
          const int count = row + r * kRowsAtOnce < rows() ? segment_.blocks - block : 0;
          const int own = threadIdx.x % kBlocksInFlight;
          tails[r] = own < count ? __ldcg(reinterpret_cast<const float2*>(record + own * kTileFloats + C::kHeadSize))
                                 : Part{}.tail;
          UNROLL
          for (int b = 0; b < kBlocksInFlight; ++b) {
            if (b < count) acc[r][b] = __ldcg(reinterpret_cast<const float4*>(record + b * kTileFloats + dimension()));
          }
        }
        UNROLL
        for (int r = 0; r < kRowsInFlight; ++r) wholes[r].absorb(acc[r], tails[r]);
      }
      for_each_row(wholes, top, [&](const Part& part, int index) { finish(part, output_of(index)); });
    }
  }

  DEVICE Output output_of(int index) const {
    const Row row(p_, segment_, C::kRows, index);
    return {address_in(p_.result, segment_.request, row.token, row.head), row};
  }

  DEVICE void finish(const Part& part, const Output& output) const {
    using Result = typename C::Result;
    const auto& [line, row] = output;
    const float total = part.tail.y;
    const float factor = quick_divide(value_factors_.product(), total);
    float values[4]{part.acc.x, part.acc.y, part.acc.z, part.acc.w};
    UNROLL
    for (float& value : values) value = total == 0 ? 0 : value * factor;
    if constexpr (C::kResultInFours) {
      store_run<Result, 4>(line, dimension(), values);
    } else {
      UNROLL
      for (int i = 0; i < 4; ++i) store<Result>(line + (dimension() + i) * p_.result.strides[3], 0, values[i]);
    }
    if (p_.log_sum_exp.data != nullptr && dimension() == 0) {
      store<f32>(address_in(p_.log_sum_exp, segment_.request, row.token, row.head), 0,
                 (part.tail.x + (__log2f(total) - kTopExponent)) * (1 / kLog2E));
    }
  }

  const Problem& p_;
  const Segment& segment_;
  const typename C::ValueFactors value_factors_;
};

}  // namespace fusemm::device::attention
