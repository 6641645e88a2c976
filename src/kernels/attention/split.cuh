// Which keys a block takes. All sequences are laid end to end and cut into equal shares, one for each block, whatever
// their lengths. Every warp works this out for itself, and no key is asked for until it has.
#pragma once

#include "kernels/attention/mask.cuh"

namespace fusemm::device::attention {

template <class C>
class Split {
 public:
  DEVICE explicit Split(const Problem& p) : p_(p), per_request_(p.kv_heads * p.row_tiles.value) {}

  /// Reads the lengths.
  DEVICE void start() {
    read_first_lengths();
    is_even() ? take_even_share() : take_share();
  }

  DEVICE bool is_done() const { return at_ >= end_; }

  DEVICE Segment next() {
    const uint32 units = units_of(extent_);
    if (is_even()) {
      const Division place = divide(blockIdx.x, p_.granule);
      const int blocks = least<int>(p_.granule.value, divide(units - 1, p_.least_share).quotient + 1);
      return take(place.quotient, 0, units, blockIdx.x - place.remainder, blocks);
    }
    const uint32 sequence = (at_ - request_start_) / units;
    const uint32 start = request_start_ + sequence * units;
    const int first_block = start / share_, last_block = (start + units - 1) / share_;
    Segment segment = take(sequence, start, units, first_block, last_block - first_block + 1);
    segment.ends_a_share = start + units == (last_block + 1) * share_;
    if (at_ == request_start_ + per_request_ * units && !is_done()) {
      request_start_ = at_;
      extent_ = extent_of(++request_);
    }
    return segment;
  }

 protected:
  /// The positions between which all that a request sees lies.
  struct Positions {
    uint32 begin, end;
  };

  DEVICE void read_first_lengths() {
    extent_ = extent_of(lane_index());
    if (threadIdx.x * 128 < p_.table_bytes)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(p_.page_table.data + threadIdx.x * 128));
  }

  /// A block's sequence is then known without a search, and positions count from the start of that one.
  DEVICE bool is_even() const { return C::kCluster > 1 || p_.is_even; }

  DEVICE void take_even_share() {
    const uint32 units = units_of(extent_);
    share_ = greatest<uint32>(divide(units, p_.granule).quotient, p_.least_share.value);
    at_ = divide(blockIdx.x, p_.granule).remainder * share_;
    end_ = least(at_ + share_, units);
  }

  DEVICE void take_share() {
    const Extent later = extent_of(lane_index() + 32);
    const uint32 weight = weight_of(lane_index(), extent_), total = total_weight(weight, later);
    share_ = greatest<uint32>(divide(total + p_.blocks.value - 1, p_.blocks).quotient, p_.least_share.value);
    at_ = blockIdx.x * share_;
    end_ = least(at_ + share_, total);
    if (at_ < end_) find_request(extent_, weight);
  }

  /// Of all requests, given each lane's weight among the first 32 and its extent among the next.
  DEVICE uint32 total_weight(uint32 weight, Extent later) const {
    uint32 total = weight + weight_of(lane_index() + 32, later);
    for (int request = lane_index() + 64; request < p_.requests; request += 32)
      total += weight_of(request, extent_of(request));
    return __reduce_add_sync(kAllLanes, total);
  }

  /// Moves on to the end of the share, or of the sequence whose `units` lie from `start`.
  DEVICE Segment take(uint32 sequence, uint32 start, uint32 units, int first_block, int blocks) {
    const Positions seen = positions_of(extent_);
    const int origin = seen.begin / C::kUnitKeys * C::kUnitKeys;
    const int first_key = origin + (at_ - start) * C::kUnitKeys;
    at_ = least(start + units, end_);
    const int end = least<int>(origin + (at_ - start) * C::kUnitKeys, seen.end);
    return segment_of(sequence, first_key, end, first_block, blocks);
  }

  DEVICE Segment segment_of(uint32 sequence, int first_key, int end, int first_block, int blocks) const {
    const Division head = divide(sequence, p_.row_tiles);
    const Tokens tokens = tokens_of(request_);
    const int rows = clamped(tokens.count * p_.group.value - head.remainder * C::kRows, C::kRows);
    return {request_,
            head.quotient,
            head.remainder,
            extent_,
            tokens,
            rows,
            first_key,
            C::kPacked && rows == 0 ? 0 : end,
            first_block,
            blocks,
            true};
  }

  DEVICE Extent extent_of(int request) const {
    const auto read = [&](const View& view) {
      return greatest(load<s32>(address_in(view, least(request, p_.requests - 1)), 0), 0);
    };
    return {C::kHasStarts ? read(p_.starts) : 0, p_.lengths.data == nullptr ? p_.capacity : read(p_.lengths)};
  }

  /// No query start counts as less than an earlier one, so that no two requests write the same token.
  DEVICE Tokens tokens_of(int request) const {
    if constexpr (!C::kPacked) return {request, 0, p_.tokens, p_.tokens};
    const auto read = [&](int i) { return clamped(load<s32>(address_in(p_.query_starts, i), 0), p_.packed_tokens); };
    const int next = read(request + 1);
    int first = 0;
    for (int i = lane_index(); i <= request; i += 32) first = greatest(first, read(i));
    first = __reduce_max_sync(kAllLanes, first);
    return {0, first, clamped(next - first, p_.tokens), request + 1 == p_.requests ? p_.packed_tokens : next};
  }

  DEVICE Positions positions_of(Extent extent) const {
    const uint32 capacity = p_.capacity, first = least(first_seen<C>(p_, extent, p_.tokens - 1), extent.length);
    if constexpr (!C::kRing) return {least(first, capacity), least<uint32>(extent.length, capacity)};
    const uint32 begin = first % capacity, end = begin + (extent.length - first);
    return end <= capacity ? Positions{begin, end} : Positions{0, capacity};
  }

  /// At least 1, since some block must write the zeros of an empty sequence.
  DEVICE uint32 units_of(Extent extent) const {
    const Positions seen = positions_of(extent);
    const uint32 units = ceil_div<uint32>(seen.end, C::kUnitKeys) - seen.begin / C::kUnitKeys + p_.overhead;
    return (divide(greatest(units, 1U) - 1, p_.granule).quotient + 1) * p_.granule.value;
  }

  /// How a sequence is cut in pieces. Its units count from `origin`.
  struct Cut {
    uint32 origin, end, units, pieces;
  };

  DEVICE Cut cut_of(Extent extent) const {
    const Positions seen = positions_of(extent);
    // Where no page's edge is in the way, padding before the first key moves no cut.
    const bool is_aligned = C::kRing || p_.page_table.data != nullptr;
    const uint32 origin = is_aligned ? seen.begin / C::kUnitKeys * C::kUnitKeys : seen.begin;
    const uint32 units = ceil_div<uint32>(seen.end - origin, C::kUnitKeys);
    return {origin, seen.end, units,
            least<uint32>(greatest(divide(units, p_.least_share).quotient, 1), p_.granule.value)};
  }

  DEVICE uint32 weight_of(int request, Extent extent) const {
    return request < p_.requests ? per_request_ * (C::kInPieces ? cut_of(extent).pieces : units_of(extent)) : 0;
  }

  /// Goes through the requests 32 at a time, given each lane's extent and weight among the first.
  DEVICE void find_request(Extent extent, uint32 weight) {
    for (;;) {
      const bool is_before = request_start_ + sum_below(weight, 1U << 30) + weight <= at_;
      const int before = __popc(__ballot_sync(kAllLanes, is_before));
      request_start_ += __reduce_add_sync(kAllLanes, is_before ? weight : 0);
      request_ += before;
      extent_ = {C::kHasStarts ? __shfl_sync(kAllLanes, extent.start, before) : 0,
                 __shfl_sync(kAllLanes, extent.length, before)};
      if (before < 32) return;
      extent = extent_of(request_ + lane_index());
      weight = weight_of(request_ + lane_index(), extent);
    }
  }

  const Problem& p_;
  const uint32 per_request_;
  uint32 share_, at_, end_;
  int request_ = 0;
  Extent extent_;
  uint32 request_start_ = 0;
};

}  // namespace fusemm::device::attention
