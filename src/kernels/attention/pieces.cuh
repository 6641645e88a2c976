// Which keys a block takes in batch-invariant mode. Each sequence is cut into *pieces* by its own length, and each
// piece has a record of its own. The blocks take the pieces of all sequences in turn, so which block has which changes
// no bit.
#pragma once

#include "kernels/attention/split.cuh"

namespace fusemm::device::attention {

template <class C>
class Pieces : Split<C> {
  using Base = Split<C>;
  using Base::at_, Base::end_, Base::extent_, Base::request_, Base::request_start_;

 public:
  DEVICE explicit Pieces(const Problem& p) : Base(p) {}

  using Base::is_done;

  DEVICE void start() {
    Base::read_first_lengths();
    const Extent later = Base::extent_of(lane_index() + 32);
    at_ = blockIdx.x;
    end_ = Base::total_weight(Base::weight_of(lane_index(), extent_), later);
  }

  DEVICE Segment next() {
    const Extent extent =
        Base::extent_of(request_ + lane_index());  // Read again, as the main loop needs the registers.
    Base::find_request(extent, Base::weight_of(request_ + lane_index(), extent));
    const auto cut = Base::cut_of(extent_);
    const uint32 sequence = (at_ - request_start_) / cut.pieces, own = (at_ - request_start_) % cut.pieces;
    const auto key_at = [&](uint32 piece) { return cut.origin + piece * cut.units / cut.pieces * C::kUnitKeys; };
    Segment segment = Base::segment_of(sequence, key_at(own), least(key_at(own + 1), cut.end), at_ - own, cut.pieces);
    segment.ends_a_share = end_ <= gridDim.x;
    segment.piece = at_;
    at_ += gridDim.x;
    return segment;
  }
};

template <class C>
DEVICE auto split_for(const Problem& p) {
  if constexpr (C::kInPieces) {
    return Pieces<C>(p);
  } else {
    return Split<C>(p);
  }
}

}  // namespace fusemm::device::attention
