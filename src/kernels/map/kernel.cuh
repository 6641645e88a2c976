// What generated map kernels are made of (backends/native/map/generate.h).
//
// A block works on a tile of rows and columns. Along each axis a thread has some runs of adjacent points; a run of
// rows by a run of columns is a cell. The thread fetches all its cells, then computes and stores them one by one.
// Runs divide the extents. Those beyond the edge repeat the last ones, and are neither stored nor summed.
#pragma once

#include "kernels/common/maxima.cuh"
#include "kernels/common/memory.cuh"

namespace fusemm::device {

/// A thread's points along one axis. The axis is shared by `Lanes` lanes that are `LaneStep` apart, in each of `Warps`
/// warps that are `WarpStep` apart. Beyond the edge the last `Period` points repeat: a run, or a block that is reduced.
template <class Integer, int RunLength, int Runs, int Lanes, int LaneStep, int Warps, int WarpStep, int Period>
class Spread {
 public:
  static constexpr int kRun = RunLength, kPoints = RunLength * Runs;
  static constexpr int kLanes = Lanes, kLaneStep = LaneStep, kWarps = Warps, kThreads = Lanes * Warps;
  using Unsigned = decltype(as_unsigned(Integer{}));

  DEVICE Spread(Unsigned tile, Integer extent) : first_(tile * kTile + thread() * kRun), extent_(extent) {}

  static DEVICE uint32 lane() { return threadIdx.x / LaneStep % Lanes; }
  static DEVICE uint32 warp() { return threadIdx.x / (32 * WarpStep) % Warps; }
  static DEVICE uint32 thread() { return warp() * Lanes + lane(); }
  static DEVICE Unsigned tiles(Integer extent) { return ceil_div<Unsigned>(extent, kTile); }

  DEVICE bool has_origin() const { return first_ == 0; }
  DEVICE bool has(int point) const { return run_start(point) < extent_; }
  DEVICE Integer operator[](int point) const {
    return least<Unsigned>(run_start(point), extent_ - Period + thread() % (Period / kRun) * kRun) + point % kRun;
  }

 private:
  static constexpr int kTile = kThreads * kPoints;

  DEVICE Unsigned run_start(int point) const { return first_ + point / kRun * kThreads * kRun; }

  Unsigned first_, extent_;
};

enum class Along { Neither, Rows, Columns };

/// The points that one load or store serves. They are adjacent elements along `Adjacent`, and otherwise the same one.
template <int Rows, int Columns, Along Adjacent>
struct Piece {
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kElements = Adjacent == Along::Rows ? Rows : Adjacent == Along::Columns ? Columns : 1;

  static DEVICE int element(int i, int j) { return (Adjacent == Along::Rows ? i : j) % kElements; }
};

/// One access's elements at all of a thread's points, still packed as in memory.
template <class T, class Piece, class Rows, class Columns>
class Fetched {
 public:
  template <class Offset>
  DEVICE Fetched(const Rows& rows, const Columns& columns, const char* buffer, Offset offset) {
    UNROLL
    for (int n = 0; n < kDown * kAcross; ++n) {
      const int64 first = offset(rows[n / kAcross * Piece::kRows], columns[n % kAcross * Piece::kColumns]);
      runs_[n] = Run<T, Piece::kElements>::load(buffer, first);
    }
  }

  template <class As = T>
  DEVICE typename As::Value at(int i, int j) const {
    return runs_[i / Piece::kRows * kAcross + j / Piece::kColumns].template as<As>(Piece::element(i, j));
  }

 private:
  static constexpr int kDown = Rows::kPoints / Piece::kRows, kAcross = Columns::kPoints / Piece::kColumns;

  Run<T, Piece::kElements> runs_[kDown * kAcross];
};

/// A value at each point of the cell that starts at the thread's point (i, j).
template <class V, int Height, int Width>
struct Cell {
  int i, j;
  V at[Height * Width];

  template <class T, class Piece, class Rows, class Columns, class Offset>
  DEVICE void store(const Rows& rows, const Columns& columns, char* buffer, Offset offset) const {
    UNROLL
    for (int n = 0; n < Height * Width; ++n) {
      if (Piece::element(n / Width, n % Width) != 0) continue;
      V values[Piece::kElements];
      UNROLL
      for (int e = 0; e < Piece::kElements; ++e) values[e] = at[n + e * (Piece::kRows > 1 ? Width : 1)];
      store_run<T, Piece::kElements>(buffer, offset(rows[i + n / Width], columns[j + n % Width]), values);
    }
  }

  /// Stores only where a block of columns starts. A cell lies within one block.
  template <class T, int Block, class Rows, class Columns, class Offset>
  DEVICE void store_by_block(const Rows& rows, const Columns& columns, char* buffer, Offset offset) const {
    if (as_unsigned(columns[j]) % Block != 0) return;
    UNROLL
    for (int n = 0; n < Height; ++n) device::store<T>(buffer, offset(rows[i + n], columns[j]), at[n * Width]);
  }
};

inline constexpr int kMapBarrier = 1;

/// Where the warps of a map's own kernel meet. All reductions of one size have the same memory.
struct OwnExchange {
  template <class V, int Count>
  static DEVICE V* area() {
    alignas(16) __shared__ V memory[Count];
    return memory;
  }
};

/// The same within another kernel's shared memory.
template <int Bytes>
struct GivenExchange {
  alignas(16) char memory[Bytes];

  template <class V, int Count>
  DEVICE V* area() {
    static_assert(sizeof(V) * Count <= Bytes);
    return reinterpret_cast<V*>(memory);
  }
};

/// Combines values over the threads that share `Axis`. They all get the same bits, whatever the timing.
template <class Axis, class Other, class V, int Count, class Combine, class Exchange = OwnExchange>
DEVICE void combine_across(V (&values)[Count], Combine combine, Exchange&& exchange = {}) {
  UNROLL
  for (int step = 1; step < Axis::kLanes; step *= 2) {
    UNROLL
    for (V& value : values) value = combine(value, __shfl_xor_sync(kAllLanes, value, step * Axis::kLaneStep));
  }
  if constexpr (Axis::kWarps > 1) {
    constexpr int kShare = Count * Axis::kWarps, kThreads = Axis::kThreads * Other::kThreads;
    V* const partials = exchange.template area<V, kShare * Other::kThreads>() + kShare * Other::thread();
    sync_threads(kMapBarrier, kThreads);  // Slower warps may still be reading the area's last contents.
    UNROLL
    for (int n = 0; n < Count; ++n) {
      if (Axis::lane() == 0) partials[n * Axis::kWarps + Axis::warp()] = values[n];
    }
    sync_threads(kMapBarrier, kThreads);
    UNROLL
    for (int n = 0; n < kShare; ++n) {
      V& value = values[n / Axis::kWarps];
      value = n % Axis::kWarps == 0 ? partials[n] : combine(value, partials[n]);
    }
  }
}

/// `Count` reductions of each of the thread's rows, whose columns all belong to this block.
template <class V, int Count, class Rows, class Columns>
class RowTotals {
 public:
  DEVICE explicit RowTotals(V identity) {
    UNROLL
    for (V& total : totals_) total = identity;
  }

  template <class Combine>
  DEVICE void add(int n, const Cell<V, Rows::kRun, Columns::kRun>& cell, const Columns& columns, Combine combine) {
    UNROLL
    for (int i = 0; i < Rows::kRun; ++i) {
      V part = cell.at[i * Columns::kRun];
      UNROLL
      for (int j = 1; j < Columns::kRun; ++j) part = combine(part, cell.at[i * Columns::kRun + j]);
      V& total = totals_[n * Rows::kPoints + cell.i + i];
      const V with_part = combine(total, part);
      total = columns.has(cell.j) ? with_part : total;
    }
  }

  template <class Combine>
  DEVICE void finish(Combine combine, auto& exchange) {
    combine_across<Columns, Rows>(totals_, combine, exchange);
  }

  DEVICE V at(int n, int i) const { return totals_[n * Rows::kPoints + i]; }

 private:
  V totals_[Count * Rows::kPoints];
};

/// A reduction of each block of columns. Neighbouring lanes of one warp hold a block, each with one run of it.
template <class V, int Block, class Rows, class Columns>
class BlockTotals {
 public:
  /// Called by the whole warp.
  template <class Combine>
  DEVICE void add(const Cell<V, Rows::kRun, Columns::kRun>& cell, Combine combine) {
    UNROLL
    for (int i = 0; i < Rows::kRun; ++i) {
      V total = cell.at[i * Columns::kRun];
      UNROLL
      for (int j = 1; j < Columns::kRun; ++j) total = combine(total, cell.at[i * Columns::kRun + j]);
      UNROLL
      for (int step = 1; step < Block / Columns::kRun; step *= 2) {
        total = combine(total, __shfl_xor_sync(kAllLanes, total, step));
      }
      totals_[cell.i + i][cell.j / Columns::kRun] = total;
    }
  }

  DEVICE V at(int i, int j) const { return totals_[i][j / Columns::kRun]; }

 private:
  V totals_[Rows::kPoints][Columns::kPoints / Columns::kRun];
};

/// A thread's part in a grid maximum. Points beyond the edge repeat real ones, so they need no mask.
template <class Rows, class Columns, bool KeepsRows, bool KeepsColumns>
class PartialMaximum {
 public:
  DEVICE PartialMaximum() {
    UNROLL
    for (float& value : values_) value = negative_infinity();
  }

  DEVICE void add(const Cell<float, Rows::kRun, Columns::kRun>& cell) {
    UNROLL
    for (int n = 0; n < Rows::kRun * Columns::kRun; ++n) {
      float& value = values_[(cell.i + n / Columns::kRun) % kDown * kAcross + (cell.j + n % Columns::kRun) % kAcross];
      value = maximum(value, cell.at[n]);
    }
  }

  /// Called by the whole block.
  template <class Slot>
  DEVICE void publish(const Rows& rows, const Columns& columns, Slot slot) {
    const auto larger = [](float a, float b) { return maximum(a, b); };
    if constexpr (!KeepsColumns) combine_across<Columns, Rows>(values_, larger);
    if constexpr (!KeepsRows) combine_across<Rows, Columns>(values_, larger);
    UNROLL
    for (int n = 0; n < kDown * kAcross; ++n) {
      const bool owns_row = KeepsRows ? rows.has(n / kAcross) : Rows::thread() == 0;
      const bool owns_column = KeepsColumns ? columns.has(n % kAcross) : Columns::thread() == 0;
      if (owns_row && owns_column) raise_maximum(slot(rows[n / kAcross], columns[n % kAcross]), values_[n]);
    }
  }

 private:
  static constexpr int kDown = KeepsRows ? Rows::kPoints : 1, kAcross = KeepsColumns ? Columns::kPoints : 1;

  float values_[kDown * kAcross];
};

}  // namespace fusemm::device
