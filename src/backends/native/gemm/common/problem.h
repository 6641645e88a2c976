#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backends/native/codegen/epilogue.h"
#include "backends/native/gemm/common/guests.h"
#include "backends/native/gemm/common/operands.h"
#include "backends/native/gemm/common/scheduler.h"
#include "plan/backend.h"

namespace fusemm::native {

/// A factor that cannot be copied as it lies (kernels/gemm/common/weight_tile.cuh).
struct SuppliedFactor {
  plan::Factor factor;
  std::string buffer, offset;  ///< Text, in terms of `p`, `part`, `batch`, `row` and `column`, which is a group.
  std::string groups;          ///< Text, in terms of `p`.
  int vector = 1;
  bool immutable = true;
};

/// The type in which a stage holds such a factor.
inline DType supplied_type(DType stored) {
  return !ir::is_sub_byte(stored) ? stored : ir::is_float(stored) ? DType::F16 : DType::S8;
}

/// An epilogue's text with the arguments that it reads.
struct BoundEpilogue {
  EpilogueCode code;
  ArgumentList arguments;
};

/// A matmul in the terms that all tuned families share.
struct GemmProblem {
  int64_t batch = 1, m = 1, n = 1, k = 1;
  Dense tokens;
  std::vector<Weights> parts;                             ///< The weights: one matrix, or gate and up.
  std::array<std::optional<SuppliedFactor>, 3> supplied;  ///< In the order of `factors_of`.
  std::string table;  ///< Text for its number `i`, in terms of `p` and `part`. Empty if the weights have none.
  std::optional<ExpertRows> expert_rows;
  DType accumulator = DType::F32;
  bool precise = false;           ///< FP8 accumulators must be promoted to f32 every 128 terms.
  BoundEpilogue direct_epilogue;  ///< Which writes every result itself.
  int matrices = 0;               ///< That the epilogue reads and writes.
  double result_bytes = 0;        ///< Theirs, for each element.
  std::optional<Prologue> prologue;
  std::optional<Combine> combine;
  plan::Target target;
  plan::Pdl pdl;
  bool batch_invariant = false;  ///< Every M must add up K in the same way.

  const NarrowWeights* narrow() const { return std::get_if<NarrowWeights>(&parts.front()); }
  const Dense* dense() const { return std::get_if<Dense>(&parts.front()); }
  int part_count() const { return static_cast<int>(parts.size()); }
  int reach() const { return direct_epilogue.code.reach; }
  bool gathers() const { return expert_rows && !expert_rows->token.empty(); }
  bool shares_rows() const { return expert_rows && !expert_rows->masked; }
  /// A prologue's two counters follow the epilogue's state, and then come a combine's, one for each strip.
  int64_t combine_state() const { return direct_epilogue.code.state_bytes + (prologue ? 8 : 0); }
  int64_t state_bytes() const { return combine_state() + (combine ? 4 * ceil_div(n, 64) : 0); }
  /// Over all batches, where M alone makes `tiles`. With experts, as many as any counts can make.
  int64_t most_token_tiles(int64_t tiles) const { return shares_rows() ? std::min(batch + tiles, m) : batch * tiles; }
  bool takes_fewer_rows() const { return !tokens.mn_major; }
  int weight_bits() const { return bits_of(narrow() ? narrow()->format.codes : dense()->data.dtype); }
  int token_bytes() const { return bits_of(tokens.data.dtype) / 8; }
};

/// The problem, or the reason why no tuned kernel can take the matmul. A family may add to the arguments of `emitter`,
/// which is the epilogue's, and then take them as `direct_epilogue`'s.
std::variant<GemmProblem, std::string> describe_gemm(const plan::Matmul& matmul, const plan::Request& request,
                                                     Emitter& emitter);

/// One matrix, or gate and up.
std::vector<plan::Operand> weights_of(const plan::Matmul& matmul);

/// Text, in terms of `p`, `batch`, `row` and `column`.
std::string address_of(Emitter& emitter, const plan::Access& access);

/// For one of `factors_of` the parts, which have `k` columns.
SuppliedFactor supplied_factor(Emitter& emitter, std::span<const plan::Operand> parts, std::size_t which, int64_t k,
                               std::span<const plan::Buffer> buffers);

}  // namespace fusemm::native
