// Scales that change along K, at most once in each swizzle atom (128 of K). They are too few and too loosely laid out
// for TMA, so the warps that fill the epilogue's vectors bring them in, a buffer of atoms at a time.
//
// C::AScales and C::BScales provide:
//   Type, address()  where the scale of an element lies
//   kGranularity     the rows of a tile that share a scale: 1, or a multiple of 8
//   kRowsAdjacent    whether neighbours in memory differ in their row, and not K
//   kPresent, kImmutable
#pragma once

#include "kernels/common/barrier.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/common/scheduler.cuh"

namespace fusemm::device {

inline constexpr int kScaleK = 128;

/// Two buffers, with a line for each atom: B's scales, then A's.
template <class C>
struct ScaleBuffers {
  static constexpr int kFirstA = C::kMmaN / C::BScales::kGranularity;
  /// An odd multiple of four, which spreads the lines over the banks.
  static constexpr int kLine = ceil_div(kFirstA + C::kMmaM / C::AScales::kGranularity, 4) * 4 | 4;
  static constexpr int kAtomsPerStep = C::kTileK / kScaleK;
  static constexpr int kSteps = C::kBufferAtoms / kAtomsPerStep;

  alignas(16) float lines[2][C::kBufferAtoms][kLine];
  Barrier full[2], empty[2];

  DEVICE void init() {
    UNROLL
    for (int buffer = 0; buffer < 2; ++buffer) {
      full[buffer].init(C::kVectorThreads);
      empty[buffer].init(C::kConsumers * kWarpgroup);
    }
  }
};

/// One thread's position in the buffers, as a filler or as a consumer.
template <class C>
class BlockScales {
 public:
  using Buffers = ScaleBuffers<C>;

  DEVICE explicit BlockScales(Buffers& buffers) : buffers_(buffers) {}

  /// Brings in every buffer of a work tile. Called by C::kVectorThreads threads, numbered by `thread`.
  DEVICE void supply(const auto& arguments, const TileGrid& grid, const Work& work, int thread, const auto& prologue) {
    const int end = work.k_end * Buffers::kAtomsPerStep;
    if constexpr (C::kGathers) touch_tokens(arguments, work.tile.of_result<C>(), thread);
    const int a_end = C::kTransposed ? arguments.columns : work.tile.token_end;
    const int b_end = C::kTransposed ? work.tile.token_end : arguments.columns;
    ROLLED
    for (int first = work.k_begin * Buffers::kAtomsPerStep; first < end; first += C::kBufferAtoms, ++turn_) {
      buffers_.empty[buffer()].wait(parity() ^ 1);
      const Atoms atoms{work.tile.batch, first, least(end, grid.scale_blocks) - first, uint32(thread)};
      // On the first buffer, what is constant need not wait for the kernel before.
      ROLLED
      for (int waited = turn_ > 0; waited < 2; ++waited) {
        if (waited) {
          pdl_wait();
          prologue.wait();
        }
        if (waited != (turn_ == 0 && C::AScales::kImmutable)) {
          copy<typename C::AScales, typename C::A>(arguments, atoms, Buffers::kFirstA, work.tile.a_row, a_end);
        }
        if (waited != (turn_ == 0 && C::BScales::kImmutable)) {
          copy<typename C::BScales, typename C::B>(arguments, atoms, 0, work.tile.b_row, b_end);
        }
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
      buffers_.full[buffer()].arrive();
    }
  }

  /// Returns the next buffer's first line.
  DEVICE const float* acquire() const {
    buffers_.full[buffer()].wait(parity());
    return buffers_.lines[buffer()][0];
  }

  DEVICE void release() {
    buffers_.empty[buffer()].arrive();
    ++turn_;
  }

  /// For a consumer that does not read this step's scales.
  DEVICE void skip(int step) {
    if (step % Buffers::kSteps != 0) return;
    acquire();
    release();
  }

 private:
  struct Atoms {
    int batch, first;
    int count;  ///< Up to the end of the work tile, or of K, over which a last stage may hang.
    uint32 thread;
  };

  DEVICE uint32 buffer() const { return turn_ % 2; }
  DEVICE uint32 parity() const { return turn_ / 2 % 2; }

  /// Brings the numbers of a tile's tokens into L1 at once. `copy` would wait for one trip to L2 after another.
  static DEVICE void touch_tokens(const auto& arguments, Tile tile, int thread) {
    constexpr int kTokens = C::kTransposed ? C::kMmaN : C::kMmaM, kInSector = 8;
    pdl_wait();
    if (kTokens < 32) return;
    int token = C::token(arguments, least(tile.row + least(thread * kInSector, kTokens - 1), tile.row_end - 1));
    fence_operand(token);
  }

  /// The consumers wait for the first buffer, so this has no branches: rows and atoms past the end get zeros.
  template <class Scales, class Loader>
  DEVICE void copy(const auto& arguments, const Atoms& atoms, int first_entry, int first_row, int row_end) const {
    using Type = typename Scales::Type;
    constexpr uint32 kEntries = Loader::kParts * Loader::kPartRows / Scales::kGranularity, kAtoms = C::kBufferAtoms;
    constexpr int kTurns = ceil_div<int>(kEntries * kAtoms, C::kVectorThreads);
    // An f32 needs no register on its way, unless its row is looked up. Of the others, a few are in flight together.
    constexpr int kBatch = ceil_div(kTurns, ceil_div(kTurns, kSame<Type, f32> && !C::kGathers ? 12 : 4));
    static_assert(C::kVectorThreads % kAtoms == 0);
    __builtin_assume(atoms.thread < C::kVectorThreads);
    fence_operand(
        first_row);  // Or every address is kept from buffer to buffer, in more registers than these warps have.
    const auto visit = [&](uint32 turn, auto take) {
      const uint32 i = atoms.thread + turn * C::kVectorThreads;
      const uint32 entry =
          Scales::kRowsAdjacent ? i % kEntries : atoms.thread / kAtoms + turn * (C::kVectorThreads / kAtoms);
      const int atom = Scales::kRowsAdjacent ? i / kEntries : atoms.thread % kAtoms;
      const int part = Loader::kParts == 1 ? 0 : entry * Scales::kGranularity / Loader::kPartRows;
      const int row = first_row + entry * Scales::kGranularity - part * Loader::kPartRows;
      const char* from = Scales::address(arguments, part, atoms.batch, row, (atoms.first + atom) * kScaleK);
      if (i < kEntries * kAtoms)
        take(buffers_.lines[buffer()][atom][first_entry + entry], from, atom < atoms.count && row < row_end);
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

  Buffers& buffers_;
  uint32 turn_ = 0;
};

/// What one atom's partial sums are multiplied by, for one fragment of a thread's accumulators.
template <class C>
class BlockFactors {
  static constexpr uint32 kGranularityA = C::AScales::kGranularity, kGranularityB = C::BScales::kGranularity;

 public:
  /// Whether there are registers to hold them while the tensor cores work.
  static constexpr bool kFew = kGranularityB > 1 || C::kWgmmaN <= 64;
  /// Whether to read them a stage ahead. Otherwise ptxas has the warp wait for them between two of its MMAs.
  static constexpr bool kAhead = kGranularityB >= 32;

  DEVICE void read(const float* lines, int atom, int a_row, int b_row) {
    const float* line = lines + atom * ScaleBuffers<C>::kLine;
    const uint32 thread = threadIdx.x % kWarpgroup;
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32 row = a_row + thread / 32 * 16 + (kGranularityA % 16 == 0 ? 0 : thread % 32 / 4 + 8 * i);
      a_[i] = line[ScaleBuffers<C>::kFirstA + row / kGranularityA];
    }
    UNROLL
    for (int j = 0; j < C::kWgmmaN / 8; ++j) {
      if constexpr (kGranularityB == 1) {
        b_[j] = reinterpret_cast<const float2*>(line + b_row + 8 * j)[thread % 4];
      } else {
        b_[j].x = b_[j].y = line[(b_row + 8 * j) / kGranularityB];
      }
    }
  }

  DEVICE float scaled(float partial, int i) const {
    return partial * (a_[i / 2 % 2] * (i % 2 == 0 ? b_[i / 4].x : b_[i / 4].y));
  }

 private:
  float a_[2];
  float2 b_[C::kWgmmaN / 8];
};

/// Stands in where no scale varies along K.
struct NoBlockScales {
  struct Buffers {
    DEVICE void init() {}
  };

  DEVICE explicit NoBlockScales(Buffers&) {}
  DEVICE void supply(const auto&...) {}
  DEVICE void skip(int) {}
};

struct NoFactors {
  static constexpr bool kFew = true, kAhead = false;

  DEVICE void read(const float*, int, int, int) {}
  DEVICE float scaled(float partial, int) const { return partial; }
};

}  // namespace fusemm::device
