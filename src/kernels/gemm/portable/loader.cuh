// Moves an operand from global to shared memory through registers, and dequantizes it on the way.
//
// The generated struct O (backends/native/gemm/portable/source.cpp) provides:
//   Data, Scale, Zero, Offset          its sources, or Absent
//   kHasConstantZero, constant_zero()  its value is (data - zero - constant_zero) * scale + offset
//   kHasTable, decoded()               what a code of the data stands for
//   kWidth, kTransposed                a thread moves runs of kWidth points, along the rows or else along K
#pragma once

#include "kernels/common/mma_sync.cuh"
#include "kernels/gemm/portable/source.cuh"
#include "kernels/gemm/portable/stage.cuh"

namespace fusemm::device::portable {

/// A step is moved in `Parts` parts, and registers hold `Sets` parts at a time.
template <class O, class Stage, class Arguments, class IndexK, int Threads, int Parts, int Sets>
class Loader {
 public:
  DEVICE Loader(const Arguments& p, int batch, int first_row, int rows) : p_(p), corner_{batch, first_row, rows, 0} {
    // Lanes lie along a line. Runs that take several stores go to as many lines in turn, which spreads their banks.
    constexpr int kTurns = O::kWidth / Stage::kChunk;
    const Spot spot = spot_at(threadIdx.x / (kTurns * kRunsInLine) * kTurns + threadIdx.x % kTurns,
                              threadIdx.x / kTurns % kRunsInLine * O::kWidth);
    origin_ = opaque(Stage::offset(spot.row, spot.k));
    first_run_ = {batch, opaque(first_row + spot.row), rows, opaque(spot.k)};
    // A thread's runs lie whole vectors apart, so one shift serves them all.
    if constexpr (O::Data::kRealigned) shift_ = opaque(Runs<typename O::Data>::shift_of(p, first_run_));
  }

  /// Starts the loads of one part of the step at `k`. Nothing is guarded: this is only for inner steps.
  DEVICE void fetch(int set, int part, IndexK k) {
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (part * kSlots + slot >= kRuns) continue;
      const Place<IndexK> first = moved(first_run_, spot_at((part * kSlots + slot) * kLinesAtOnce, 0), k);
      held_[set][slot].data.fetch(p_, first);
      held_[set][slot].scale.fetch(p_, first);
      held_[set][slot].zero.fetch(p_, first);
      held_[set][slot].offset.fetch(p_, first);
    }
  }

  /// Stores the part that a set holds.
  DEVICE void deliver(int set, int part, Stage& stage) {
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (part * kSlots + slot >= kRuns) continue;
      if constexpr (O::Data::kRealigned) held_[set][slot].data.realign(shift_);
      UNROLL
      for (int point = 0; point < O::kWidth; point += Stage::kChunk) {
        const Spot spot = spot_at((part * kSlots + slot) * kLinesAtOnce, point);
        stage.template at<Words<16>>(origin_, spot.row, spot.k) = chunk(held_[set][slot], point);
      }
    }
  }

  /// Moves a whole step element by element. It reads nothing from `end` on, and stores zeros there.
  DEVICE void move_edge(IndexK k, IndexK end, Stage& stage) const {
    constexpr int kCount = Stage::kLines * Stage::kLength / Threads;
    constexpr int kInFlight = least(kCount, kPlain ? 16 : 4);
    ROLLED
    for (int done = 0; done < kCount; done += kInFlight) {
      const auto spot_of = [&](int i) {
        return spot_at((done + i) * (Threads / Stage::kLength) + threadIdx.x / Stage::kLength,
                       threadIdx.x % Stage::kLength);
      };
      Value values[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        Place<IndexK> at = moved(corner_, spot_of(i), k);
        const bool exists = at.k < end;
        at.k = least(at.k, end - 1);
        const Value value = dequantize(Sources<Element>{{p_, at}, {p_, at}, {p_, at}, {p_, at}}, 0);
        values[i] = exists ? value : 0;
      }
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        stage.template at<typename Stored::Bits>(0, spot_of(i).row, spot_of(i).k) = Stored::encode(values[i]);
      }
    }
  }

 private:
  using Stored = typename Stage::Format;
  using Value = typename Stored::Value;

  static constexpr bool kPlain = kSame<typename O::Scale, Absent> && kSame<typename O::Zero, Absent> &&
                                 kSame<typename O::Offset, Absent> && !O::kHasConstantZero && !O::kHasTable;
  static constexpr int kRunsInLine = Stage::kLength / O::kWidth;
  static constexpr int kLinesAtOnce = Threads / kRunsInLine;
  static constexpr int kRuns = Stage::kLines / kLinesAtOnce;
  static constexpr int kSlots = ceil_div(kRuns, Parts);
  static_assert(O::kWidth % Stage::kChunk == 0 && Threads % Stage::kLength == 0 && kRuns > 0);

  template <class S>
  using Runs = Fetched<S, O::kWidth, O::kTransposed>;

  template <template <class> class Holder>
  struct Sources {
    Holder<typename O::Data> data;
    Holder<typename O::Scale> scale;
    Holder<typename O::Zero> zero;
    Holder<typename O::Offset> offset;
  };

  /// A point within the stage.
  struct Spot {
    int row, k;
  };

  static DEVICE Spot spot_at(int line, int along) { return O::kTransposed ? Spot{along, line} : Spot{line, along}; }

  static DEVICE Place<IndexK> moved(Place<IndexK> from, Spot by, IndexK k) {
    return {from.batch, from.row + by.row, from.rows, from.k + k + by.k};
  }

  template <class Held>
  DEVICE Value dequantize(const Held& held, int point) const {
    // Integers wrap.
    const auto number = [](auto x) {
      if constexpr (kSame<Value, int>) {
        return static_cast<uint32>(static_cast<int>(x));
      } else {
        return static_cast<Value>(x);
      }
    };
    auto value = number(O::decoded(p_, held.data[point]));
    if constexpr (!kSame<typename O::Zero, Absent>) value -= number(held.zero[point]);
    if constexpr (O::kHasConstantZero) value -= number(O::constant_zero());
    if constexpr (!kSame<typename O::Scale, Absent>) value *= number(held.scale[point]);
    if constexpr (!kSame<typename O::Offset, Absent>) value += number(held.offset[point]);
    if constexpr (kSame<Stored, tf32>) value = round_to_tf32(value);
    return value;
  }

  /// The 16 stored bytes that start at a point of a run.
  DEVICE Words<16> chunk(const Sources<Runs>& held, int point) const {
    using Data = typename O::Data::Format;
    constexpr bool kAsLoaded = kPlain && Runs<typename O::Data>::kDense;
    Words<16> result;
    if constexpr (kAsLoaded && kSame<Data, Stored>) {
      UNROLL
      for (int i = 0; i < 4; ++i) result.word[i] = held.data.words[point / Stage::kChunk * 4 + i];
    } else if constexpr (kAsLoaded && kSame<Stored, f16> && (kSame<Data, e4m3> || kSame<Data, e5m2>)) {
      UNROLL
      for (int i = 0; i < 4; ++i) result.word[i] = widen_pair<Data>(held.data.words[point / 4 + i / 2], i % 2);
    } else {
      Value values[Stage::kChunk];
      UNROLL
      for (int i = 0; i < Stage::kChunk; ++i) values[i] = dequantize(held, point + i);
      result = Run<Stored, Stage::kChunk>::of(values);
    }
    return result;
  }

  const Arguments& p_;
  Place<IndexK> corner_, first_run_;
  int origin_;  ///< The first run's offset in a stage.
  uint32 shift_ = 0;
  Sources<Runs> held_[Sets][kSlots];
};

}  // namespace fusemm::device::portable
