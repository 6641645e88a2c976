// Brings a segment's keys and values into a pipeline, by TMA. A box is C::kBoxKeys keys of one slab, which lie in one
// page. One warp does this beside its other work: a warp of its own would leave the others too few registers.
#pragma once

#include "kernels/attention/segment.cuh"
#include "kernels/attention/tma/tile.cuh"
#include "kernels/common/tma.cuh"

namespace fusemm::device::attention {

/// Over dimension, key, KV head and page.
struct CacheMaps {
  TensorMap keys, values;

  template <class C>
  DEVICE void prefetch() const {
    if (threadIdx.x == 0) prefetch_map(keys);
    if (threadIdx.x == 0 && !C::kLatent) prefetch_map(values);
  }
};

template <class C>
class CacheLoader {
  using Tiles = CacheTiles<C, C::Cache::kBits>;

 public:
  DEVICE CacheLoader(const Problem& p, const CacheMaps& maps, const Segment& segment)
      : p_(p), maps_(maps), segment_(segment), pages_(p, segment), next_entry_(entry_of(0)) {}

  /// Called by a whole warp, for every step in turn. Past the end it does nothing.
  DEVICE void fetch_next(char* stage, Barrier& full) {
    if (key_of(box_) >= segment_.end) return;
    // Each lane has the page of one box in 32, and asks for the next long before it is needed.
    if (box_ % 32 == 0) {
      page_ = pages_.page_in(next_entry_);
      next_entry_ = entry_of(box_ + 32);
    }
    if (is_elected()) full.arrive_expecting(Tiles::kBytes);
    ROLLED
    for (int line = 0; line < C::kKeys; line += C::kBoxKeys, ++box_) {
      const int4 at{0, pages_.slot_of(key_of(box_)), segment_.kv_head, __shfl_sync(kAllLanes, page_, box_ % 32)};
      const uint32 to = shared_address(stage) + 128 * line;
      if (is_elected()) {
        copy<typename Tiles::Keys>(to, maps_.keys, at, full);
        if (!C::kLatent) copy<typename Tiles::Values>(to + Tiles::kValueOffset, maps_.values, at, full);
      }
    }
  }

 private:
  DEVICE int key_of(uint32 box) const { return segment_.first_key + box * C::kBoxKeys; }
  DEVICE int entry_of(uint32 first_box) const { return pages_.entry_of(key_of(first_box + lane_index())); }

  template <class Tile>
  DEVICE void copy(uint32 to, const TensorMap& map, int4 at, Barrier& full) const {
    UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab, at.x += Tile::kSlabSize) {
      tma_load(to + slab * Tile::kSlabBytes, map, at, full, p_.cache_policy);
    }
  }

  const Problem& p_;
  const CacheMaps& maps_;
  const Segment& segment_;
  const Pages pages_;
  uint32 box_ = 0;
  int page_, next_entry_;
};

}  // namespace fusemm::device::attention
