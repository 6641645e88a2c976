// The tile scheduler of a dense matmul whose blocks are persistent. Whole tiles come first, in waves. Where the last
// wave would leave clusters idle, it may be shared out by stream-K (tile_grid.cuh).
#pragma once

#include "kernels/gemm/common/scheduler.cuh"

namespace fusemm::device {

/// The partial sums that a work tile sends or awaits. Each has a slot, and those of a tile are in the order of K.
struct Partials {
  int tile;  ///< Among the shared ones.
  int first_slot;
  int awaited;
  bool is_sent;
};

template <class C>
struct StreamKScheduler : DenseScheduler<C> {
  using DenseScheduler<C>::place;

  DEVICE uint32 count() const {
    const StreamK& plan = place.grid.stream_k;
    const int turns = helps() ? tile_at(share_end() - 1) - tile_at(share_begin()) + 1
                              : cluster_index() < plan.helpers + plan.shared_tiles;
    return plan.whole_tiles + turns * cluster_count();
  }

  DEVICE int steps(uint32 index) const { return work(index).k_steps(); }

  DEVICE Work work(uint32 index) const {
    const StreamK& plan = place.grid.stream_k;
    int k_begin = 0, k_end = place.grid.k_steps;
    if (index >= plan.whole_tiles) {
      const int tile = shared_tile(index), tail = plan.tail.value;
      k_end -= tail;
      if (helps()) {
        k_begin = k_end + greatest(share_begin() - tile * tail, 0);
        k_end += least(share_end() - tile * tail, tail);
      }
      index = plan.whole_tiles + tile;
    }
    return {DenseScheduler<C>::work(index).tile, k_begin, k_end};
  }

  /// A helper's number plus a tile's is a slot that no other such pair has.
  DEVICE Partials partials(uint32 index) const {
    const StreamK& plan = place.grid.stream_k;
    if (index < plan.whole_tiles) return {};
    const int tile = shared_tile(index);
    if (helps()) return {tile, static_cast<int>(cluster_index()) + tile, 0, true};
    const int first = divide(tile * plan.tail.value, plan.share).quotient;
    const int last = divide((tile + 1) * plan.tail.value - 1, plan.share).quotient;
    return {tile, first + tile, last - first + 1, false};
  }

 private:
  DEVICE bool helps() const { return cluster_index() < place.grid.stream_k.helpers; }

  // A helper's place in the tails, laid end to end.
  DEVICE int share_begin() const { return cluster_index() * place.grid.stream_k.share.value; }
  DEVICE int share_end() const {
    const StreamK& plan = place.grid.stream_k;
    return least(share_begin() + plan.share.value, plan.shared_tiles * plan.tail.value);
  }
  DEVICE int tile_at(int step) const { return divide(step, place.grid.stream_k.tail).quotient; }

  DEVICE int shared_tile(uint32 index) const {
    const StreamK& plan = place.grid.stream_k;
    return helps() ? tile_at(share_begin()) + divide(index - plan.whole_tiles, place.grid.clusters).quotient
                   : cluster_index() - plan.helpers;
  }
};

}  // namespace fusemm::device
