// Joins the records of a row's softmax: first those of a block's warps, then those of the blocks that share a sequence.
// The order is fixed, whichever block happens to do it.
#pragma once

#include "kernels/attention/inbox.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/attention/rendezvous.cuh"

namespace fusemm::device::attention {

template <class C>
class Merge {
  static constexpr int kPitch = kRecordFloats<C>;
  static constexpr int kTileFloats = C::kRows * kPitch;
  static constexpr int kThreads = 32 * C::kWarps;
  static constexpr int kAtOnce = Line<C>::kAtOnce;
  static constexpr int kMostLinesInFlight = least(ceil_div(C::kRows * Line<C>::kPerRow, kAtOnce), 4);
  static constexpr int kPartsInFlight = C::kWarps * C::kResidents > 8 ? 16 : 32;  ///< As many as the registers hold.
  static constexpr int kWarpTiles = C::Orientation::kWarpsShareKeys ? 1 : C::kWarps;

 public:
  DEVICE Merge(const Problem& p, const Segment& segment, const Output<C>& output)
      : p_(p), segment_(segment), output_(output), lines_(segment.rows * Line<C>::kPerRow) {}

  /// Called by all threads, once the records are in `memory`: a tile of them, or one for each warp, C::kWarpBytes
  /// apart.
  DEVICE void run(float* memory, Inbox<C>& inbox) const {
    if constexpr (C::kCluster > 1) {
      join_warps(memory, [&](const Part& part, const Line<C>& line) { inbox.post(part, line); });
      return join_cluster(inbox);
    }
    if (segment_.blocks == 1)
      return join_warps(memory, [&](const Part& part, const Line<C>& line) { output_.finish(part, line); });
    join_warps(memory, [&](const Part& part, const Line<C>& line) { publish(part, line); });
    __syncthreads();
    meet_and_join(*reinterpret_cast<Rendezvous::Slices*>(memory));
  }

 private:
  /// A sequence's tiles are adjacent, and end before those of the next, which starts no earlier than this one ends.
  DEVICE float* record_of(int block, int row) const {
    if constexpr (C::kInPieces) return p_.records + int64{block} * kTileFloats + row * kPitch;
    return p_.records + (segment_.first_block + block) * kTileFloats + row * kPitch;
  }

  DEVICE void publish(const Part& part, const Line<C>& line) const {
    float* record = record_of(block_of<C>(segment_), line.row);
    if (line.exists) sums_of(record, line.dimension) = part.sums;
    if (line.dimension == 0) tail_of<C>(record) = part.tail;
  }

  /// `Count` records of one row in shared memory, `stride` floats apart.
  template <int Count>
  static DEVICE Part joined(float* records, int stride, int dimension) {
    const auto tail = [&](int i) { return tail_of<C>(records + i * stride); };
    if (Count == 1) return {sums_of(records, dimension), tail(0)};
    Part whole;
    UNROLL
    for (int i = 0; i < Count; ++i) whole.tail.x = fmaxf(whole.tail.x, tail(i).x);
    UNROLL
    for (int i = 0; i < Count; ++i) {
      const float weight = power_of_two(tail(i).x - whole.tail.x);
      whole.add(sums_of(records + i * stride, dimension), weight);
      whole.tail.y += tail(i).y * weight;
    }
    return whole;
  }

  template <int Lines>
  static DEVICE void for_each_line(const Part (&parts)[Lines], int first, int end, auto take) {
    UNROLL
    for (int r = 0; r < Lines; ++r) {
      if (const int index = first + r * kAtOnce; index < end) take(parts[r], Line<C>(index));
    }
  }

  DEVICE void join_warps(float* memory, auto take) const {
    ROLLED
    for (int top = 0; top < lines_; top += kMostLinesInFlight * kAtOnce) {
      Part wholes[kMostLinesInFlight];
      UNROLL
      for (int r = 0; r < kMostLinesInFlight; ++r) {
        const Line<C> line(least(top + r * kAtOnce + Line<C>::own(), C::kRows * Line<C>::kPerRow - 1));
        wholes[r] = joined<kWarpTiles>(memory + line.row * kPitch, C::kWarpBytes / 4, line.dimension);
      }
      for_each_line(wholes, top + Line<C>::own(), lines_, take);
    }
  }

  DEVICE void join_cluster(Inbox<C>& inbox) const {
    const int own_lines = inbox.expect(segment_.rows) * Line<C>::kPerRow;
    ROLLED
    for (int top = 0; top < own_lines; top += kAtOnce) {
      Line<C> line(least(top + Line<C>::own(), own_lines - 1));
      float* const records = inbox.records[line.row][0];
      line.row = line.row * C::kCluster + cluster_rank();
      const auto place = output_.place_of(line);
      inbox.arrived.wait(0);
      const Part whole = joined<C::kCluster>(records, kPitch, line.dimension);
      if (top + Line<C>::own() < own_lines) output_.finish(whole, place);
    }
  }

  DEVICE int slices() const {
    if (C::kInPieces && !segment_.ends_a_share) return 1;  // A block that waited would hold up its next piece.
    if (segment_.blocks * segment_.rows * 4 * C::kValueSize <= kLoneMergeBytes) return 1;
    return least(segment_.blocks - (segment_.ends_a_share ? 0 : 1), lines_);
  }

  DEVICE void meet_and_join(Rendezvous::Slices& own) const {
    // Only one sequence that starts in a block can go on beyond it, so that block's counter is the sequence's.
    const int sequence = (segment_.request * p_.kv_heads + segment_.kv_head) * p_.row_tiles.value + segment_.row_tile;
    uint32* const counter = p_.arrivals + (C::kInPieces ? sequence : segment_.first_block);
    const int count = slices();
    Rendezvous rendezvous(counter, segment_.blocks, count);
    if (threadIdx.x == 0)
      own = count > 1 ? rendezvous.arrive() : Rendezvous::Slices{0, is_last_of(counter, segment_.blocks)};
    const int length = ceil_div(lines_, count);
    __syncthreads();
    const int begin = own.begin * length, end = least(own.end * length, lines_);
    constexpr int kFew = least(kPartsInFlight / kMostLinesInFlight, 16), kMany = least(kPartsInFlight, Line<C>::kLanes);
    if (kMostLinesInFlight > 2 && segment_.blocks > kFew) {
      join_blocks<kPartsInFlight / kMany, kMany>(begin, end);
    } else {
      join_blocks<kMostLinesInFlight, bit_floor(kFew)>(begin, end);
    }
    if (threadIdx.x == 0 && count > 1) rendezvous.leave();
  }

  static DEVICE constexpr int bit_floor(int value) { return value < 2 ? value : 2 * bit_floor(value / 2); }

  /// Each trip takes the records of `Blocks` blocks for `Lines` lines of each thread.
  template <int Lines, int Blocks>
  DEVICE void join_blocks(int begin, int end) const {
    ROLLED
    for (int top = begin; top < end; top += Lines * kAtOnce) {
      const int first = top + Line<C>::own();
      Part wholes[Lines];
      ROLLED
      for (int block = 0; block < segment_.blocks; block += Blocks) {
        float4 sums[Lines][Blocks]{};
        float2 tails[Lines];
        UNROLL
        for (int r = 0; r < Lines; ++r) {
          const Line<C> line(first + r * kAtOnce);
          float* record = record_of(segment_.first_block + block, line.row);
          const int count = first + r * kAtOnce < end ? segment_.blocks - block : 0;
          const int own = threadIdx.x % Blocks;
          tails[r] = own < count ? __ldcg(&tail_of<C>(record + own * kTileFloats)) : Part{}.tail;
          UNROLL
          for (int b = 0; b < Blocks; ++b) {
            if (b < count) sums[r][b] = __ldcg(&sums_of(record + b * kTileFloats, line.dimension));
          }
        }
        UNROLL
        for (int r = 0; r < Lines; ++r) wholes[r].absorb(sums[r], tails[r]);
      }
      for_each_line(wholes, first, end, [&](const Part& part, const Line<C>& line) { output_.finish(part, line); });
    }
  }

  const Problem& p_;
  const Segment& segment_;
  const Output<C>& output_;
  const int lines_;
};

}  // namespace fusemm::device::attention
