// How `streamed` adds up a split depth. The tile's tokens are dealt out to its blocks in octets; every block sends
// its partial sums to each octet's owner, which adds them in a fixed order. On the way they change from the
// accumulators' layout to one in which a thread has adjacent columns.
#pragma once

#include "kernels/hopper/dense_mainloop.cuh"
#include "kernels/memory.cuh"

namespace fusemm::device {

struct ExchangeBarriers {
  Barrier drained;   ///< All the tile's blocks are done with their rings, which now take the sums.
  Barrier received;  ///< The other blocks' are here.

  DEVICE void init(int split) {
    drained.init(split);
    received.init(1);
  }
};

/// Two tokens by spans of four columns, as a patch for the epilogue. Half a warp takes 64 columns with each span.
template <class Accumulator, int Parts, int Spans>
struct PairPatch {
  static constexpr int kRows = 2, kSpans = Spans, kWidth = 4;
  static constexpr int kRowLanes = 0b01111, kColumnLanes = 0b10000;

  struct alignas(16) Values {
    Accumulator of[kWidth][kRows];
  };

  int first_row, first_column;
  Values values[Parts][Spans];

  DEVICE int row(int i) const { return first_row + i; }
  DEVICE int column(int j) const { return first_column + j * 64; }
  DEVICE Accumulator sum(int i, int j, int w) const { return values[0][j].of[w][i]; }
  DEVICE Accumulator second_sum(int i, int j, int w) const { return values[1][j].of[w][i]; }
};

/// A patch has `Spans` times 64 columns.
template <class C, int Spans>
class Exchange {
  using Accumulator = typename C::Accumulator;
  using Patch = PairPatch<Accumulator, C::Left::kParts, Spans>;
  static constexpr int kPatchesAcross = C::Left::kPartRows / (64 * Spans);
  /// A line has both sums of a pair of tokens for each column. The padding spreads an octet's lines over the banks.
  static constexpr int kLineBytes = C::kLeft * 8 + 32;
  static constexpr int kOctetBytes = 4 * kLineBytes;

 public:
  /// `tokens` counts those of the tile that exist.
  DEVICE Exchange(ExchangeBarriers& barriers, char* memory, const Placement& place, int tokens)
      : barriers_(barriers),
        memory_(memory),
        place_(place),
        split_(place.split()),
        octets_(ceil_div(greatest(tokens, 0), 8)),
        owned_(divide(octets_ + split_ - 1 - place.part, place.schedule.split).quotient),
        sender_bytes_(divide(C::kRight / 8 + split_ - 1, place.schedule.split).quotient * kOctetBytes) {}

  /// Called by every consumer thread. Returns when this block has all the sums that it owns.
  DEVICE void share(const Sums<C>& sums, int warp) const {
    if (threadIdx.x == 0) barriers_.received.arrive_expecting((split_ - 1) * owned_ * C::kLeft * 32);
    if (place_.schedule.exchange_offset == 0) {
      sync_consumers();
      if (threadIdx.x < split_) barriers_.drained.arrive_in(rank_of(threadIdx.x));
      if (split_ > 1) barriers_.drained.wait(0);
    }

    // Packed weights have their rows g and g + 8 in adjacent columns.
    constexpr int kSecondColumn = C::Left::kInRegisters ? 1 : 8;
    const int column = warp * 16 + lane_index() / 4 * (kSecondColumn == 1 ? 2 : 1);
    char* place = memory_ + place_.part * sender_bytes_ + lane_index() % 4 * kLineBytes + column * 8;
    int owner = 0;
    UNROLL
    for (int octet = 0; octet < C::kRight / 8; ++octet) {
      if (octet >= octets_) break;
      UNROLL
      for (int i = 0; i < 2 * C::kBlocks; ++i) {
        deliver(owner, place + (i / 2 * Sums<C>::kBlockPitch + i % 2 * kSecondColumn) * 8,
                sums.at(i / 2, 4 * octet + i % 2 * 2), sums.at(i / 2, 4 * octet + i % 2 * 2 + 1));
      }
      if (++owner == split_) {
        owner = 0;
        place += kOctetBytes;
      }
    }
    sync_consumers();
    if (split_ > 1) barriers_.received.wait(0);
  }

  /// The owned sums come in this many patches for each thread of one warp.
  DEVICE int patches() const { return owned_ * 2 * kPatchesAcross; }

  DEVICE Patch patch(uint32 index) const {
    const int slot = index / kPatchesAcross / 2;
    const int pair = index / kPatchesAcross % 2 * 2 + lane_index() / 16;
    Patch patch{(slot * split_ + place_.part) * 8 + pair * 2,
                static_cast<int>(index % kPatchesAcross * 64 * Spans) + lane_index() % 16 * 4};
    UNROLL
    for (int i = 0; i < C::Left::kParts * Spans; ++i) {
      const int column = i / Spans * C::Left::kPartRows + patch.column(i % Spans);
      patch.values[i / Spans][i % Spans] = total(memory_ + slot * kOctetBytes + pair * kLineBytes + column * 8);
    }
    return patch;
  }

 private:
  static DEVICE void sync_consumers() { sync_threads(1, C::kConsumers * kWarpgroup); }

  DEVICE auto total(const char* first_senders) const {
    auto values = *reinterpret_cast<const typename Patch::Values*>(first_senders);
    ROLLED
    for (int sender = 1; sender < split_; ++sender) {
      const auto more = *reinterpret_cast<const typename Patch::Values*>(first_senders + sender * sender_bytes_);
      UNROLL
      for (int i = 0; i < 8; ++i) values.of[i / 2][i % 2] += more.of[i / 2][i % 2];
    }
    return values;
  }

  DEVICE int rank_of(int part) const { return cluster_rank() + (part - place_.part) * place_.team(); }

  DEVICE void deliver(int owner, char* place, Accumulator first, Accumulator second) const {
    const Words<8> pair{{reinterpret_cast<const uint32&>(first), reinterpret_cast<const uint32&>(second)}};
    if (owner == place_.part) {
      *reinterpret_cast<Words<8>*>(place) = pair;
    } else {
      send(in_block(shared_address(place), rank_of(owner)), pair.word[0], pair.word[1],
           in_block(barriers_.received.address(), rank_of(owner)));
    }
  }

  ExchangeBarriers& barriers_;
  char* const memory_;
  const Placement& place_;
  const int split_;
  const int octets_;
  const int owned_;
  const int sender_bytes_;
};

}  // namespace fusemm::device
