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
  int begin, end;           ///< The keys that any of its rows may see.
  int first_key;            ///< `begin`, rounded down to a unit.
  int first_block, blocks;  ///< Those that share the sequence.
};

class Segments {
 public:
  DEVICE explicit Segments(const Problem& p) : p_(p), per_request_(p.kv_heads * p.row_tiles) {
    uint32 total = 0;
    for (int request = lane_index(); request < p.requests; request += 32) total += weight_of(request);
    total = __reduce_add_sync(kAllLanes, total);
    share_ = greatest<uint32>(ceil_div(total, gridDim.x), p.least_share);
    at_ = blockIdx.x * share_;
    end_ = least(at_ + share_, total);
    if (at_ < end_) find_request();
  }

  DEVICE bool is_done() const { return at_ >= end_; }

  DEVICE Segment next() {
    const int length = length_of(request_);
    const uint32 units = units_of(length);
    const uint32 sequence = (at_ - request_start_) / units;
    const uint32 start = request_start_ + sequence * units;
    const uint32 stop = least(start + units, end_);
    const int origin = oldest_key(length) / kUnitKeys * kUnitKeys;
    const int first_key = origin + (at_ - start) * kUnitKeys;
    const Segment segment{request_,
                          static_cast<int>(sequence / p_.row_tiles),
                          static_cast<int>(sequence % p_.row_tiles),
                          length,
                          greatest(first_key, oldest_key(length)),
                          least<int>(origin + (stop - start) * kUnitKeys, end_key(length)),
                          first_key,
                          static_cast<int>(start / share_),
                          static_cast<int>((start + units - 1) / share_ - start / share_ + 1)};
    at_ = stop;
    if (at_ == request_start_ + per_request_ * units) {
      request_start_ = at_;
      ++request_;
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
    return ceil_div<uint32>(greatest(units, 1U), p_.granule) * p_.granule;
  }

  DEVICE uint32 weight_of(int request) const { return per_request_ * units_of(length_of(request)); }

  DEVICE void find_request() {
    for (;; request_ += 32) {
      const uint32 weight = request_ + lane_index() < p_.requests ? weight_of(request_ + lane_index()) : 0;
      const bool is_before = request_start_ + sum_below(weight, 1U << 30) + weight <= at_;
      request_start_ += __reduce_add_sync(kAllLanes, is_before ? weight : 0);
      const uint32 before = __ballot_sync(kAllLanes, is_before);
      if (before != kAllLanes) {
        request_ += __popc(before);
        return;
      }
    }
  }

  const Problem& p_;
  const uint32 per_request_;
  uint32 share_, at_, end_;
  int request_ = 0;
  uint32 request_start_ = 0;
};

/// One of a segment's rows.
struct Row {
  int token, head;
  bool exists;

  DEVICE Row(const Problem& p, const Segment& segment, int rows_per_tile, int index) {
    const uint32 row = segment.row_tile * rows_per_tile + index;
    exists = row < p.tokens * p.group;
    token = least<int>(row / p.group, p.tokens - 1);
    head = segment.kv_head * p.group + row % p.group;
  }
};

DEVICE float product_of(const View (&factors)[kMostFactors], const Segment& segment) {
  float product = 1;
  UNROLL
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
