// Runs a generated epilogue over the results that a thread holds, whatever their arrangement.
//
// The generated struct E (backends/native/codegen/epilogue.h) provides:
//   Arguments                     the buffers' addresses and strides, and `state`, `rows` and `columns`
//   Row, Column, row(), column()  the values that are the same along a row, or along a column
//   kInputs, input()              the accumulators that an element needs
//   kRearranges                   whether it moves accumulators, shifts stores or has sections
//   kReach                        the aligned run of columns that a patch must hold, or 0
//   kBlocks, is_sum(), measure()  the sums and maxima over such a run, and what a span gives to each
//   apply()                       the rest, for a span of adjacent columns
//   kPrefetches, prefetch()       asks for the lines that `apply` will load
//   Maximum, kMaxima              the type and the number of the grid maxima
//   keeps(), slot()               the axes that each keeps, and where it gathers
//   finish()                      what follows from the maxima
#pragma once

#include "kernels/common/maxima.cuh"
#include "kernels/common/memory.cuh"

namespace fusemm::device {

inline constexpr int kKeepsBatch = 1, kKeepsRow = 2, kKeepsColumn = 4;

/// An accumulator of the element's row: that of a `part`, such as gate or up, in the column whose bits of `mask` are
/// `bits` and whose other bits are the element's own.
struct AccumulatorInput {
  int part, mask, bits;
};

/// `Width` adjacent columns of one row. It may hang over the edge: loads are then clamped and stores skipped.
template <int Width>
struct Span {
  int batch;
  int row;  ///< Clamped.
  int first_column;
  int columns;
  bool row_exists;
  bool is_first;  ///< Among the spans that the thread has of this row. No other can start a block.

  DEVICE int column(int i) const { return least(first_column + i, columns - 1); }

  /// `offset` maps a column to an element. Runs of `Vector` columns are adjacent, aligned and never cut by the edge.
  template <class T, int Vector, class Offset>
  DEVICE void load(typename T::Value (&values)[Width], const char* buffer, Offset offset) const {
    constexpr int kStep = least(Vector, Width);
    UNROLL
    for (int i = 0; i < Width; i += kStep) {
      load_run<T, kStep>(values + i, buffer, offset(least(first_column + i, columns - kStep)));
    }
  }

  template <class T, class Offset>
  DEVICE void prefetch(const char* buffer, Offset offset) const {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(buffer + byte_offset<T>(offset(column(0)))));
  }

  DEVICE bool lies_in(int begin, int end) const { return first_column >= begin && first_column < end; }

  /// Stores the columns below `end`.
  template <class T, int Vector, class Offset>
  DEVICE void store(const typename T::Value (&values)[Width], char* buffer, int end, Offset offset) const {
    constexpr int kStep = least(Vector, Width);
    UNROLL
    for (int i = 0; i < Width; i += kStep) {
      if (row_exists && first_column + i < end) store_run<T, kStep>(buffer, offset(first_column + i), values + i);
    }
  }

  /// The `end` for a store that only the first of every `block` columns does.
  DEVICE int end_for_block(int block) const {
    return is_first && first_column % block == 0 ? least(first_column + 1, columns) : 0;
  }
};

/// Where a tile of the result lies.
struct Tile {
  int batch, row, column;
  int row_end;  ///< Rows from here on do not exist, or are another expert's.
};

/// A tile's row and column values, in shared memory. They are worked out while the matmul runs.
template <class E, int Rows, int Columns>
struct TileVectors {
  alignas(16) typename E::Row rows[Rows];
  alignas(16) typename E::Column columns[Columns];

  /// Called by `threads` threads, numbered by `thread`.
  DEVICE void fill(const typename E::Arguments& arguments, Tile tile, int thread, int threads) {
    ROLLED
    for (int i = thread; i < greatest(Rows, Columns); i += threads) {
      // Both loads are in flight before either result is needed.
      const auto row = E::row(arguments, tile.batch, least(tile.row + least(i, Rows - 1), tile.row_end - 1));
      const auto column =
          E::column(arguments, tile.batch, least(tile.column + least(i, Columns - 1), arguments.columns - 1));
      if (i < Rows) rows[i] = row;
      if (i < Columns) columns[i] = column;
    }
  }

  /// Once all is filled. A load in the epilogue would otherwise keep the next kernel waiting for a trip to L2.
  DEVICE void prefetch(const typename E::Arguments& arguments, Tile tile, int thread, int threads) const {
    constexpr int kWidth = 16, kSpans = Columns / kWidth;
    ROLLED
    for (int i = thread; i < least(Rows, tile.row_end - tile.row) * kSpans; i += threads) {
      const Span<kWidth> span{tile.batch, tile.row + i / kSpans, tile.column + i % kSpans * kWidth, arguments.columns};
      E::prefetch(arguments, span, rows[i / kSpans]);
    }
  }
};

/// One thread's part in the epilogue, from its first tile to the end of the kernel.
template <class E>
class EpilogueRunner {
  using Maximum = typename E::Maximum;

 public:
  DEVICE explicit EpilogueRunner(const typename E::Arguments& arguments) : arguments_(arguments) {
    UNROLL
    for (Maximum& value : whole_) value = lowest<Maximum>();
  }

  /// Runs a patch of results. All lanes of the warp call it together. A Patch provides:
  ///   kRows, kSpans, kWidth    it has kRows rows, each with kSpans spans of kWidth columns
  ///   kRowLanes, kColumnLanes  the bits in which lanes that hold the same rows, or the same columns, differ
  ///   row(i), column(j)        positions within the tile
  ///   accumulator(i, j, w)     an accumulator; with two parts, also paired_accumulator(i, j, w)
  ///   moved(input, i, j, w)    an AccumulatorInput with a mask, if the kernel takes those
  /// With a reach, the lanes that hold a row must together hold one whole run of it.
  /// `stage(Index<n>, i, j, run)` takes the results of the n-th store that goes through shared memory, span by span.
  template <class Patch, class Vectors, class Stage>
  DEVICE void run(Tile tile, const Vectors& vectors, const Patch& patch, Stage stage) {
    constexpr int kWidth = Patch::kWidth;
    Maxima<Patch::kRows> along_rows;
    typename E::Row rows[Patch::kRows];
    UNROLL
    for (int i = 0; i < Patch::kRows; ++i) rows[i] = vectors.rows[patch.row(i)];
    // All read up front: the compiler cannot move them past the stores to shared memory that follow. But an epilogue
    // with sections has too many for the registers, and a patch needs only those of one.
    Columns<kWidth> copies[Patch::kSpans];
    const typename E::Column* columns[Patch::kSpans];
    UNROLL
    for (int j = 0; j < Patch::kSpans; ++j) {
      const auto& stored = *reinterpret_cast<const Columns<kWidth>*>(&vectors.columns[patch.column(j)]);
      if constexpr (!E::kRearranges) copies[j] = stored;
      columns[j] = E::kRearranges ? stored.at : copies[j].at;
    }
    float blocks[Patch::kRows][kBlockSlots];
    if constexpr (E::kBlocks > 0) {
      UNROLL
      for (int i = 0; i < Patch::kRows; ++i) measure_row(blocks[i], tile, patch, i, rows[i], columns);
    }

    UNROLL
    for (int j = 0; j < Patch::kSpans; ++j) {
      const int first_column = tile.column + patch.column(j);
      Maxima<kWidth> along_columns;
      UNROLL
      for (int i = 0; i < Patch::kRows; ++i) {
        const Span<kWidth> span = span_of(tile, patch, i, j);
        Maxima<kWidth> found;
        E::apply(arguments_, span, rows[i], columns[j], SpanAccumulators<Patch>(patch, i, j).of, blocks[i], found.of,
                 [&](auto store, auto run) { stage(store, i, j, run); });
        gather(found, span, along_rows, i, along_columns);
      }
      publish_columns<Patch>(along_columns, tile.batch, first_column);
    }
    publish_rows(along_rows, tile, patch);
  }

  template <class Patch, class Vectors>
  DEVICE void run(Tile tile, const Vectors& vectors, const Patch& patch) {
    run(tile, vectors, patch, [](auto...) {});
  }

  /// Called once, by the block's first `threads` threads, in every block. Unless they are all, they need a `barrier`.
  DEVICE void finish(int threads, int barrier = 0) {
    if constexpr (E::kMaxima > 0) {
      UNROLL
      for (int n = 0; n < E::kMaxima; ++n) {
        if (E::keeps(n) == 0) publish<31>(n, whole_[n], 0, 0, 0);
      }
      if (is_last_block(arguments_.state, threads, barrier)) E::finish(arguments_, threadIdx.x, threads);
    }
  }

 private:
  static constexpr int kSlots = greatest(E::kMaxima, 1);
  static constexpr int kBlockSlots = greatest(E::kBlocks, 1);

  template <int Width>
  struct alignas(least<int>(16, (Width * sizeof(typename E::Column)) & -(Width * sizeof(typename E::Column)))) Columns {
    typename E::Column at[Width];
  };

  template <int Count>
  struct Maxima {
    Maximum of[kSlots][Count];

    DEVICE Maxima() {
      UNROLL
      for (int i = 0; i < kSlots * Count; ++i) of[i / Count][i % Count] = lowest<Maximum>();
    }
  };

  template <class Patch>
  struct SpanAccumulators {
    typename E::Accumulator of[E::kInputs][Patch::kWidth];

    DEVICE SpanAccumulators(const Patch& patch, int i, int j) { take<0>(patch, i, j); }

    template <int N>
    DEVICE void take(const Patch& patch, int i, int j) {
      constexpr AccumulatorInput kInput = E::input(N);
      UNROLL
      for (int w = 0; w < Patch::kWidth; ++w) {
        if constexpr (kInput.mask != 0) {
          of[N][w] = patch.moved(kInput, i, j, w);
        } else if constexpr (kInput.part == 0) {
          of[N][w] = patch.accumulator(i, j, w);
        } else {
          of[N][w] = patch.paired_accumulator(i, j, w);
        }
      }
      if constexpr (N + 1 < E::kInputs) take<N + 1>(patch, i, j);
    }
  };

  template <class Patch>
  DEVICE Span<Patch::kWidth> span_of(Tile tile, const Patch& patch, int i, int j) const {
    const int row = tile.row + patch.row(i);
    return {tile.batch,         least(row, tile.row_end - 1), tile.column + patch.column(j),
            arguments_.columns, row < tile.row_end,           j == 0};
  }

  /// A first pass over row `i`, for its blocks. The compiler keeps what the second pass would work out again.
  template <class Patch>
  DEVICE void measure_row(float (&blocks)[kBlockSlots], Tile tile, const Patch& patch, int i,
                          const typename E::Row& row, const typename E::Column* const* columns) const {
    UNROLL
    for (int n = 0; n < E::kBlocks; ++n) blocks[n] = E::is_sum(n) ? 0 : negative_infinity();
    UNROLL
    for (int j = 0; j < Patch::kSpans; ++j) {
      E::measure(arguments_, span_of(tile, patch, i, j), row, columns[j], SpanAccumulators<Patch>(patch, i, j).of,
                 blocks);
    }
    UNROLL
    for (int n = 0; n < E::kBlocks; ++n) {
      blocks[n] = E::is_sum(n) ? sum_across<Patch::kRowLanes>(blocks[n]) : maximum_across<Patch::kRowLanes>(blocks[n]);
    }
  }

  template <int Width, int Rows>
  DEVICE void gather(const Maxima<Width>& found, const Span<Width>& span, Maxima<Rows>& along_rows, int i,
                     Maxima<Width>& along_columns) const {
    UNROLL
    for (int n = 0; n < E::kMaxima; ++n) {
      UNROLL
      for (int w = 0; w < Width; ++w) {
        const bool column_exists = span.first_column + w / E::kEvenColumns * E::kEvenColumns < span.columns;
        if ((E::keeps(n) & kKeepsColumn) == 0) {
          if (column_exists) along_rows.of[n][i] = maximum(along_rows.of[n][i], found.of[n][w]);
        } else if ((E::keeps(n) & kKeepsRow) == 0) {
          if (span.row_exists) along_columns.of[n][w] = maximum(along_columns.of[n][w], found.of[n][w]);
        } else if (span.row_exists && column_exists) {
          publish<0>(n, found.of[n][w], span.batch, span.row, span.first_column + w);
        }
      }
    }
  }

  template <class Patch>
  DEVICE void publish_columns(const Maxima<Patch::kWidth>& maxima, int batch, int first_column) const {
    UNROLL
    for (int n = 0; n < E::kMaxima; ++n) {
      if ((E::keeps(n) & ~kKeepsBatch) != kKeepsColumn) continue;
      UNROLL
      for (int w = 0; w < Patch::kWidth; ++w) {
        publish<Patch::kColumnLanes>(n, maxima.of[n][w], batch, 0, first_column + w);
      }
    }
  }

  template <class Patch>
  DEVICE void publish_rows(const Maxima<Patch::kRows>& maxima, Tile tile, const Patch& patch) {
    UNROLL
    for (int n = 0; n < E::kMaxima; ++n) {
      if (E::keeps(n) & kKeepsColumn) continue;
      Maximum all_rows = lowest<Maximum>();
      UNROLL
      for (int i = 0; i < Patch::kRows; ++i) {
        const int row = tile.row + patch.row(i);
        if (E::keeps(n) & kKeepsRow)
          publish<Patch::kRowLanes>(n, maxima.of[n][i], tile.batch, row < tile.row_end ? row : arguments_.rows, 0);
        if (row < tile.row_end) all_rows = maximum(all_rows, maxima.of[n][i]);
      }
      if (E::keeps(n) == kKeepsBatch) publish<31>(n, all_rows, tile.batch, 0, 0);
      if (E::keeps(n) == 0) whole_[n] = maximum(whole_[n], all_rows);
    }
  }

  template <int Lanes>
  DEVICE void publish(int n, Maximum value, int batch, int row, int column) const {
    value = maximum_across<Lanes>(value);
    if ((lane_index() & Lanes) == 0 && row < arguments_.rows && column < arguments_.columns) {
      raise_maximum(E::slot(arguments_, n, batch, row, column), value);
    }
  }

  const typename E::Arguments& arguments_;
  Maximum whole_[kSlots];
};

}  // namespace fusemm::device
