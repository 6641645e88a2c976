// Scales that change along the depth, at most once in each slab of 128. They are too few and too loosely laid out for
// the copy engine, so the warps that fill the epilogue's vectors bring them in, a page of slabs at a time.
//
// C::LeftScales and C::RightScales provide:
//   Type, address()  where the scale of a row and a depth lies
//   kGranule         the rows of a tile that share a scale: 1, or a multiple of 8
//   kRowsAdjacent    whether neighbours in memory differ in their row, and not their depth
//   kPresent, kImmutable
#pragma once

#include "kernels/gemm/sm90/placement.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace fusemm::device {

inline constexpr int kScaleDepth = 128;

/// Two pages, with a line for each slab: the right tile's scales, then the left's.
template <class C>
struct ScalePages {
  static constexpr int kFirstLeft = C::kRight / C::RightScales::kGranule;
  /// An odd multiple of four, which spreads the lines over the banks.
  static constexpr int kLine = ceil_div(kFirstLeft + C::kLeft / C::LeftScales::kGranule, 4) * 4 | 4;
  static constexpr int kSlabsPerStep = C::kDepth / kScaleDepth;
  static constexpr int kSteps = C::kPageSlabs / kSlabsPerStep;

  alignas(16) float lines[2][C::kPageSlabs][kLine];
  Barrier full[2], empty[2];

  DEVICE void init() {
    UNROLL
    for (int page = 0; page < 2; ++page) {
      full[page].init(kVectorThreads);
      empty[page].init(C::kConsumers * kWarpgroup);
    }
  }
};

/// One thread's position in the pages, as a filler or as a consumer.
template <class C>
class BlockScales {
 public:
  using Pages = ScalePages<C>;

  DEVICE explicit BlockScales(Pages& pages) : pages_(pages) {}

  /// Brings in every page of a job. Called by kVectorThreads threads, numbered by `thread`.
  DEVICE void supply(const auto& arguments, const Schedule& schedule, const Work& work, int thread) {
    const int end = (work.first_step + work.steps) * Pages::kSlabsPerStep;
    const int left_end = C::kTransposed ? arguments.columns : work.token_end;
    const int right_end = C::kTransposed ? work.token_end : arguments.columns;
    ROLLED
    for (int first = work.first_step * Pages::kSlabsPerStep; first < end; first += C::kPageSlabs, ++turn_) {
      pages_.empty[page()].wait(parity() ^ 1);
      const Slabs slabs{work.batch, first, least(end, schedule.scale_slabs) - first, uint32(thread)};
      // On the first page, what is constant need not wait for the kernel before.
      ROLLED
      for (int waited = turn_ > 0; waited < 2; ++waited) {
        if (waited) wait_for_previous_kernel();
        if (waited != (turn_ == 0 && C::LeftScales::kImmutable)) {
          copy<typename C::LeftScales, typename C::Left>(arguments, slabs, Pages::kFirstLeft, work.left, left_end);
        }
        if (waited != (turn_ == 0 && C::RightScales::kImmutable)) {
          copy<typename C::RightScales, typename C::Right>(arguments, slabs, 0, work.right, right_end);
        }
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
      pages_.full[page()].arrive();
    }
  }

  /// Returns the next page's first line.
  DEVICE const float* acquire() const {
    pages_.full[page()].wait(parity());
    return pages_.lines[page()][0];
  }

  DEVICE void release() {
    pages_.empty[page()].arrive();
    ++turn_;
  }

  /// For a consumer that does not read this step's scales.
  DEVICE void skip(int step) {
    if (step % Pages::kSteps != 0) return;
    acquire();
    release();
  }

 private:
  struct Slabs {
    int batch, first;
    int count;  ///< Up to the end of the job, or of the depth, over which a last stage may hang.
    uint32 thread;
  };

  DEVICE uint32 page() const { return turn_ % 2; }
  DEVICE uint32 parity() const { return turn_ / 2 % 2; }

  /// The consumers wait for the first page, so this has no branches: rows and slabs past the end get zeros.
  template <class Scales, class Feed>
  DEVICE void copy(const auto& arguments, const Slabs& slabs, int first_entry, int first_row, int row_end) const {
    using Type = typename Scales::Type;
    constexpr uint32 kEntries = Feed::kParts * Feed::kPartRows / Scales::kGranule, kSlabs = C::kPageSlabs;
    constexpr int kTurns = ceil_div<int>(kEntries * kSlabs, kVectorThreads);
    // An f32 needs no register on its way. Of the others, a few are in flight together.
    constexpr int kBatch = ceil_div(kTurns, ceil_div(kTurns, kSame<Type, f32> ? 12 : 4));
    static_assert(kVectorThreads % kSlabs == 0);
    __builtin_assume(slabs.thread < kVectorThreads);
    pin(first_row);  // Or every address is kept from page to page, in more registers than these warps have.
    const auto visit = [&](uint32 turn, auto take) {
      const uint32 i = slabs.thread + turn * kVectorThreads;
      const uint32 entry =
          Scales::kRowsAdjacent ? i % kEntries : slabs.thread / kSlabs + turn * (kVectorThreads / kSlabs);
      const int slab = Scales::kRowsAdjacent ? i / kEntries : slabs.thread % kSlabs;
      const int part = Feed::kParts == 1 ? 0 : entry * Scales::kGranule / Feed::kPartRows;
      const int row = first_row + entry * Scales::kGranule - part * Feed::kPartRows;
      const char* from = Scales::address(arguments, part, slabs.batch, row, (slabs.first + slab) * kScaleDepth);
      if (i < kEntries * kSlabs)
        take(pages_.lines[page()][slab][first_entry + entry], from, slab < slabs.count && row < row_end);
    };
    ROLLED
    for (int first = 0; first < kTurns; first += kBatch) {
      const auto for_batch = [&](auto take) {
        UNROLL
        for (int n = 0; n < kBatch; ++n) visit(first + n, [&](auto&&... where) { take(n, where...); });
      };
      if constexpr (!Scales::kPresent) {
        for_batch([](int, float& into, const char*, bool) { into = 1; });
      } else if constexpr (kSame<Type, f32>) {
        for_batch([](int, float& into, const char* from, bool exists) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&into)), "l"(from),
                       "r"(exists ? 4 : 0)
                       : "memory");
        });
      } else {
        Run<Type, 1> runs[kBatch]{};
        for_batch([&](int n, float&, const char* from, bool exists) {
          if (exists) runs[n] = Run<Type, 1>::load(from, 0);
        });
        for_batch([&](int n, float& into, const char*, bool) { into = runs[n][0]; });
      }
    }
  }

  Pages& pages_;
  uint32 turn_ = 0;
};

/// What one slab's partial sums are multiplied by, for one chunk of a thread's accumulators.
template <class C>
class BlockFactors {
  static constexpr uint32 kLeftGranule = C::LeftScales::kGranule, kRightGranule = C::RightScales::kGranule;

 public:
  /// Whether there are registers to hold them while the tensor cores work.
  static constexpr bool kFew = kRightGranule > 1 || C::kChunk <= 64;
  /// Whether to read them a stage ahead. Otherwise ptxas has the warp wait for them between two of its MMAs.
  static constexpr bool kAhead = kRightGranule >= 32;

  DEVICE void read(const float* lines, int slab, int left_row, int right_row) {
    const float* line = lines + slab * ScalePages<C>::kLine;
    const uint32 thread = threadIdx.x % kWarpgroup;
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32 row = left_row + thread / 32 * 16 + (kLeftGranule % 16 == 0 ? 0 : thread % 32 / 4 + 8 * i);
      left_[i] = line[ScalePages<C>::kFirstLeft + row / kLeftGranule];
    }
    UNROLL
    for (int j = 0; j < C::kChunk / 8; ++j) {
      if constexpr (kRightGranule == 1) {
        right_[j] = reinterpret_cast<const float2*>(line + right_row + 8 * j)[thread % 4];
      } else {
        right_[j].x = right_[j].y = line[(right_row + 8 * j) / kRightGranule];
      }
    }
  }

  DEVICE float scaled(float partial, int i) const {
    return partial * (left_[i / 2 % 2] * (i % 2 == 0 ? right_[i / 4].x : right_[i / 4].y));
  }

 private:
  float left_[2];
  float2 right_[C::kChunk / 8];
};

/// Stands in where no scale varies along the depth.
struct NoBlockScales {
  struct Pages {
    DEVICE void init() {}
  };

  DEVICE explicit NoBlockScales(Pages&) {}
  DEVICE void supply(const auto&...) {}
  DEVICE void skip(int) {}
};

struct NoFactors {
  static constexpr bool kFew = true, kAhead = false;

  DEVICE void read(const float*, int, int, int) {}
  DEVICE float scaled(float partial, int) const { return partial; }
};

}  // namespace fusemm::device
