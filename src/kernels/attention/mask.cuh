// Which keys a token sees.
#pragma once

#include "kernels/attention/segment.cuh"

namespace fusemm::device::attention {

/// The number of the first key that a token sees, if it has `later` tokens after it.
template <class C>
DEVICE int first_seen(const Problem& p, Extent extent, int later) {
  const int first = greatest(greatest(extent.length - later, 0) - p.window, extent.start);
  return C::kRing ? greatest(first, extent.length - p.capacity) : first;
}

/// A run of a segment's keys. In a ring it may go on from the last position to the first.
template <class C>
class Mask {
 public:
  Mask() = default;

  /// Those that any token from `first` to `last` sees.
  DEVICE Mask(const Problem& p, const Segment& segment, int first, int last)
      : capacity_(p.capacity), end_(segment.end) {
    const int begin = first_seen<C>(p, segment.extent, segment.tokens.count - 1 - first);
    const int end = segment.extent.length - (segment.tokens.count - 1 - last);
    first_ = C::kRing ? begin % p.capacity : begin;
    count_ = greatest(C::kRing ? end : least(end, segment.end), begin) - begin;
  }

  /// Those that any token sees. Nothing else in the cache may reach a product.
  DEVICE Mask(const Problem& p, const Segment& segment) : Mask(p, segment, 0, segment.tokens.count - 1) {}

  DEVICE bool has(int key) const { return offset_of(key) < count_ && (!C::kRing || key < end_); }

  /// In a ring, it may miss that it has them all.
  DEVICE bool has_all(int first_key, int count) const {
    return has(first_key) && count_ - offset_of(first_key) >= count && (!C::kRing || first_key + count <= end_);
  }

 private:
  DEVICE uint32 offset_of(int key) const { return key - first_ + (C::kRing && key < first_ ? capacity_ : 0); }

  int first_;
  uint32 count_;
  int capacity_, end_;
};

}  // namespace fusemm::device::attention
