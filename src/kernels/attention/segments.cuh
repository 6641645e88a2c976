// Which keys a block takes. A *sequence* is one request's keys for one tile of rows. All sequences are laid end to end
// and cut into equal shares, one for each block, whatever their lengths. Every warp works this out for itself,
// and no key is asked for until it has.
#pragma once

#include "kernels/attention/problem.cuh"
#include "kernels/common/math.cuh"
#include "kernels/common/memory.cuh"

namespace fusemm::device::attention {

DEVICE char* address_in(const View& view, uint32 a, uint32 b = 0, uint32 c = 0) {
  return view.data + a * view.strides[0] + b * view.strides[1] + c * view.strides[2];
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

template <class C>
class Segments {
 public:
  DEVICE explicit Segments(const Problem& p) : p_(p), per_request_(p.kv_heads * p.row_tiles.value) {}

  /// Reads the lengths.
  DEVICE void start() {
    length_ = length_of(least(lane_index(), p_.requests - 1));
    if (threadIdx.x * 128 < p_.table_bytes)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(p_.page_table.data + threadIdx.x * 128));
    is_even() ? take_even_share() : take_share();
  }

  DEVICE bool is_done() const { return at_ >= end_; }

  DEVICE Segment next() {
    const uint32 units = units_of(length_);
    if (is_even()) {
      const Division place = divide(blockIdx.x, p_.granule);
      const int blocks = least<int>(p_.granule.value, divide(units - 1, p_.least_share).quotient + 1);
      return take(place.quotient, 0, units, blockIdx.x - place.remainder, blocks);
    }
    const uint32 sequence = (at_ - request_start_) / units;
    const uint32 start = request_start_ + sequence * units;
    const int first_block = start / share_;
    const Segment segment = take(sequence, start, units, first_block, (start + units - 1) / share_ - first_block + 1);
    if (at_ == request_start_ + per_request_ * units && !is_done()) {
      request_start_ = at_;
      length_ = length_of(++request_);
    }
    return segment;
  }

 private:
  /// A block's sequence is then known without a search, and positions count from the start of that one.
  DEVICE bool is_even() const { return C::kCluster > 1 || p_.is_even; }

  DEVICE void take_even_share() {
    const uint32 units = units_of(length_);
    share_ = greatest<uint32>(divide(units, p_.granule).quotient, p_.least_share.value);
    at_ = divide(blockIdx.x, p_.granule).remainder * share_;
    end_ = least(at_ + share_, units);
  }

  DEVICE void take_share() {
    const int later_length = length_of(least(lane_index() + 32, p_.requests - 1));
    const uint32 weight = lane_index() < p_.requests ? weight_of(length_) : 0;
    uint32 total = weight + (lane_index() + 32 < p_.requests ? weight_of(later_length) : 0);
    for (int request = lane_index() + 64; request < p_.requests; request += 32) total += weight_of(length_of(request));
    total = __reduce_add_sync(kAllLanes, total);
    share_ = greatest<uint32>(divide(total + p_.blocks.value - 1, p_.blocks).quotient, p_.least_share.value);
    at_ = blockIdx.x * share_;
    end_ = least(at_ + share_, total);
    if (at_ < end_) find_request(length_, weight);
  }

  /// Moves on to the end of the share, or of the sequence whose `units` lie from `start`.
  DEVICE Segment take(uint32 sequence, uint32 start, uint32 units, int first_block, int blocks) {
    const int origin = oldest_key(length_) / kUnitKeys * kUnitKeys;
    const int first_key = origin + (at_ - start) * kUnitKeys;
    const Division head = divide(sequence, p_.row_tiles);
    at_ = least(start + units, end_);
    return {request_,
            head.quotient,
            head.remainder,
            length_,
            greatest<int>(first_key, oldest_key(length_)),
            least<int>(origin + (at_ - start) * kUnitKeys, end_key(length_)),
            first_key,
            first_block,
            blocks};
  }

  DEVICE int length_of(int request) const {
    return p_.lengths.data == nullptr ? p_.capacity : greatest(load<s32>(address_in(p_.lengths, request), 0), 0);
  }

  DEVICE uint32 end_key(int length) const { return least(length, p_.capacity); }
  DEVICE uint32 oldest_key(int length) const {
    return clamped(greatest(length - (p_.tokens - 1), 0) - p_.window, p_.capacity);
  }

  /// At least 1, since some block must write the zeros of an empty sequence.
  DEVICE uint32 units_of(int length) const {
    const uint32 units = ceil_div<uint32>(end_key(length), kUnitKeys) - oldest_key(length) / kUnitKeys + p_.overhead;
    return (divide(greatest(units, 1U) - 1, p_.granule).quotient + 1) * p_.granule.value;
  }

  DEVICE uint32 weight_of(int length) const { return per_request_ * units_of(length); }

  /// Goes through the requests 32 at a time, given each lane's length and weight among the first.
  DEVICE void find_request(int length, uint32 weight) {
    for (;;) {
      const bool is_before = request_start_ + sum_below(weight, 1U << 30) + weight <= at_;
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

/// A segment's scales of one sort, which have these formats. They stay as loaded, so that only their use waits for
/// them.
template <class... Formats>
struct Factors {
  DEVICE Factors(const View*, const Segment&) {}
  DEVICE float product() const { return 1; }
};

template <class First, class... Others>
struct Factors<First, Others...> {
  Run<First, 1> first;
  Factors<Others...> others;

  DEVICE Factors(const View* views, const Segment& segment)
      : first(Run<First, 1>::load(address_in(views[0], segment.request, segment.kv_head), 0)),
        others(views + 1, segment) {}

  DEVICE float product() const { return first[0] * others.product(); }
};

}  // namespace fusemm::device::attention
