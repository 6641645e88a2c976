// Which keys a block takes. A *sequence* is one request's keys for one tile of rows. All sequences are laid end to end
// and cut into equal shares, one for each block, whatever their lengths. Every warp works this out for itself.
#pragma once

#include "kernels/attention/problem.cuh"
#include "kernels/math.cuh"
#include "kernels/memory.cuh"

namespace fusemm::device::attention {

DEVICE char* address_in(const View& view, int64 a, int64 b = 0, int64 c = 0, int64 d = 0) {
  return view.data + a * view.strides[0] + b * view.strides[1] + c * view.strides[2] + d * view.strides[3];
}

DEVICE int clamped(int value, int most) { return least(greatest(value, 0), most); }

/// The part of one sequence that lies in a block's share.
struct Segment {
  int request, kv_head, row_tile;
  int length;
  int begin, end;              ///< The keys that any of its rows may see.
  int first_key;               ///< `begin`, rounded down to a unit.
  uint32 start, units, share;  ///< Where the whole sequence lies, and how much each block takes.
};

class Segments {
 public:
  DEVICE explicit Segments(const Problem& p) : p_(p), per_request_(p.kv_heads * p.row_tiles.value) {
    if (threadIdx.x * 128 < p.table_bytes)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(p.page_table.data + threadIdx.x * 128));
    const int length = length_of(least(lane_index(), p.requests - 1));
    const uint32 weight = lane_index() < p.requests ? weight_of(length) : 0;
    uint32 total = weight;
    for (int request = lane_index() + 32; request < p.requests; request += 32) total += weight_of(length_of(request));
    total = __reduce_add_sync(kAllLanes, total);
    share_ = greatest(divide(total + p.blocks.value - 1, p.blocks).quotient, p.least_share);
    at_ = blockIdx.x * share_;
    end_ = least(at_ + share_, total);
    if (at_ < end_) find_request(length, weight);
  }

  DEVICE bool is_done() const { return at_ >= end_; }

  DEVICE Segment next() {
    const int length = length_;
    const uint32 units = units_of(length);
    const uint32 sequence = (at_ - request_start_) / units;
    const uint32 start = request_start_ + sequence * units;
    const uint32 stop = least(start + units, end_);
    const int origin = oldest_key(length) / kUnitKeys * kUnitKeys;
    const int first_key = origin + (at_ - start) * kUnitKeys;
    const Division head = divide(sequence, p_.row_tiles);
    const Segment segment{request_,
                          head.quotient,
                          head.remainder,
                          length,
                          greatest(first_key, oldest_key(length)),
                          least<int>(origin + (stop - start) * kUnitKeys, end_key(length)),
                          first_key,
                          start,
                          units,
                          share_};
    at_ = stop;
    if (at_ == request_start_ + per_request_ * units && !is_done()) {
      request_start_ = at_;
      length_ = length_of(++request_);
    }
    return segment;
  }

 private:
  DEVICE int length_of(int request) const {
    return p_.lengths.data == nullptr ? p_.capacity : greatest(load<s32>(address_in(p_.lengths, request), 0), 0);
  }

  DEVICE int end_key(int length) const { return least(length, p_.capacity); }
  DEVICE int oldest_key(int length) const {
    return clamped(greatest(length - (p_.tokens - 1), 0) - p_.window, p_.capacity);
  }

  /// At least 1, since some block must write the zeros of an empty sequence.
  DEVICE uint32 units_of(int length) const {
    const uint32 units = ceil_div(end_key(length), kUnitKeys) - oldest_key(length) / kUnitKeys + p_.overhead;
    return (divide(greatest(units, 1U) - 1, p_.granule).quotient + 1) * p_.granule.value;
  }

  DEVICE uint32 weight_of(int length) const { return per_request_ * units_of(length); }

  /// Goes through the requests 32 at a time, given each lane's length and weight among the first.
  DEVICE void find_request(int length, uint32 weight) {
    for (;;) {
      const bool is_before = p_.requests > 1 && request_start_ + sum_below(weight, 1U << 30) + weight <= at_;
      const int before = __popc(__ballot_sync(kAllLanes, is_before));
      request_start_ += __reduce_add_sync(kAllLanes, is_before ? weight : 0);
      request_ += before;
      length_ = __shfl_sync(kAllLanes, length, before);
      if (before < 32) return;
      length = length_of(least(request_ + lane_index(), p_.requests - 1));
      weight = request_ + lane_index() < p_.requests ? weight_of(length) : 0;
    }
  }

  const Problem& p_;
  const uint32 per_request_;
  uint32 share_, at_, end_;
  int request_ = 0, length_;
  uint32 request_start_ = 0;
};

/// One of a segment's rows.
struct Row {
  int token, head;
  bool exists;

  DEVICE Row(const Problem& p, const Segment& segment, int rows_per_tile, int index) {
    const Division row = divide(segment.row_tile * rows_per_tile + index, p.group);
    exists = row.quotient < p.tokens;
    token = least(row.quotient, p.tokens - 1);
    head = segment.kv_head * p.group.value + row.remainder;
  }
};

DEVICE float product_of(const View (&factors)[kMostFactors], const Segment& segment) {
  float product = 1;
  ROLLED
  for (const View& factor : factors) {
    if (factor.data == nullptr) break;
    const char* from = address_in(factor, segment.request, segment.kv_head);
    product *= factor.type == Float::F32    ? load<f32>(from, 0)
               : factor.type == Float::BF16 ? load<bf16>(from, 0)
                                            : load<f16>(from, 0);
  }
  return product;
}

}  // namespace fusemm::device::attention
