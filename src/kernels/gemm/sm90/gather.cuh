// Tokens whose rows an expert picks from anywhere. TMA cannot gather, so the producer's whole warp copies them with
// cp.async, into the layout that TMA would give them.
//
// Of the configuration it reads token(p, row), and Tokens with start(p), pitch(p) in units of 16 bytes, and bytes(p).
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace fusemm::device {

/// A DenseLoader that leaves its tile to a TokenGather.
template <class Dense>
struct GatheredLoader : Dense {
  static DEVICE void prepare(const auto&) {}
  static DEVICE int missing_bytes(const OperandParams&, int) { return 0; }
  static DEVICE void for_each_box(const auto&...) {}
};

/// Eight lanes copy a line, so one instruction takes four rows. Rows past the expert's last stay as they are.
template <class C>
class TokenGather {
  static constexpr int kRows = C::kTransposed ? C::kMmaN : C::kMmaM;
  static constexpr int kAtoms = C::B::kAtoms, kLine = C::B::kLine;

 public:
  DEVICE TokenGather(const auto& arguments, const WorkTile& work) : rows_(work.token_end - work.of_result<C>().row) {
    UNROLL
    for (int i = 0; i < ceil_div(kRows, 32); ++i) {
      const int row = work.token_end - greatest(rows_ - 32 * i - lane_index(), 1);
      starts_[i] = C::token(arguments, row) * C::Tokens::pitch(arguments);
    }
  }

  /// Starts the copies of one stage, which arrive at its barrier when they are done.
  DEVICE void load(const auto& arguments, const Pipeline<C>& pipeline, int step) const {
    const uint32 chunk = lane_index() % 8, line = lane_index() / 8;
    const uint32 place = (C::kTransposed ? pipeline.b() : pipeline.a()) + line * kLine + (chunk ^ line) * 16;
    const int first_byte = step * kAtoms * kLine + chunk * 16;
    const char* const first = C::Tokens::start(arguments) + first_byte;
    UNROLL
    for (int row = 0; row < kRows; row += 4) {
      if (row % 16 == 0 && row >= rows_) break;
      const char* const from = first + uint64{__shfl_sync(kAllLanes, starts_[row / 32], row % 32 + line)} * 16;
      UNROLL
      for (int atom = 0; atom < kAtoms; ++atom) {
        // What lies past K becomes zeros.
        const int bytes = least(greatest(C::Tokens::bytes(arguments) - first_byte - atom * kLine, 0), 16);
        copy((place ^ row % 8 * 16) + (atom * kRows + row) * kLine, from + atom * kLine, bytes,
             row + int(line) < rows_);
      }
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(pipeline.landed().address()) : "memory");
  }

 private:
  static DEVICE void copy(uint32 to, const char* from, int bytes, bool exists) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(uint32{exists})
                 : "memory");
  }

  int rows_;                            ///< From the tile's first to the expert's last.
  uint32 starts_[ceil_div(kRows, 32)];  ///< Of every 32nd row from this lane's.
};

}  // namespace fusemm::device
