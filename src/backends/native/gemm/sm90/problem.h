#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backends/native/codegen/epilogue.h"
#include "backends/native/gemm/common/decoder.h"
#include "backends/native/gemm/common/scheduler.h"
#include "backends/native/gemm/common/search.h"
#include "backends/native/gemm/sm90/packing.h"
#include "backends/native/map/generate.h"
#include "plan/backend.h"

namespace fusemm::native::sm90 {

/// The width of a swizzled line of shared memory.
inline constexpr int kLineBytes = 128;
/// The elements of K that share a block scale of FP8, at the least.
inline constexpr int64_t kScaleK = 128;

/// A batch of matrices as TMA can address them: `lines` of `length` adjacent elements.
struct TmaTensor {
  plan::BufferId buffer = 0;
  DType dtype = DType::F32;
  int64_t base = 0, length = 0, lines = 0, batches = 1;
  int64_t line_stride = 0, batch_stride = 0;
};

/// An operand that the tensor cores read as it is.
struct Dense {
  TmaTensor data;
  bool mn_major = false;  ///< Contiguous along M or N, and not along K.
  bool immutable = false;
};

/// Weights that are narrower than the activations, and are decoded in registers.
struct NarrowWeights {
  plan::WeightFormat format;
  Decoder decoder;
  bool is_packed = false;      ///< In fragment order, and not K-major.
  bool is_high_first = false;  ///< Of the nibbles of a K-major byte.
  TmaTensor codes;             ///< If packed, a line of 8-byte words for each unit of K.
  /// For those of `factors_of(format)` that TMA copies: a line for each group.
  std::array<std::optional<TmaTensor>, 3> factors;
  bool immutable = false;

  /// Whether every group nests with a stage.
  bool suits_tile_k(int tile_k) const;
};

using Weights = std::variant<Dense, NarrowWeights>;

/// A factor of narrow weights that TMA cannot copy (kernels/gemm/sm90/supplier.cuh).
struct SuppliedFactor {
  std::string buffer, offset;  ///< Text, in terms of `p`, `part`, `batch`, `row` and `column`, which is a group.
  std::string groups;          ///< Text, in terms of `p`.
  int vector = 1;
  bool immutable = true;
};

/// The type in which a stage holds such a factor.
inline DType supplied_type(DType stored) {
  return !ir::is_sub_byte(stored) ? stored : ir::is_float(stored) ? DType::F16 : DType::S8;
}

/// An FP8 operand's scales that vary along K (kernels/gemm/sm90/block_scales.cuh).
struct BlockScales {
  std::string address;  ///< Text, in terms of `p`, `part`, `batch`, `row` and `column`. Empty if there are none.
  plan::Factor factor;
  bool rows_adjacent = false;
  bool immutable = true;
};

/// An epilogue's text with the arguments that it reads.
struct BoundEpilogue {
  EpilogueCode code;
  ArgumentList arguments;
};

/// A prologue for each number of consumer warpgroups, which run it.
struct Prologue {
  int64_t rows_per_token = 1;
  std::vector<GuestMap> by_consumers;

  const GuestMap& for_consumers(int consumers) const { return by_consumers.at(consumers - 1); }
};

/// A combine for each number of consumer warpgroups, which have 64 columns each. It may not suit them all.
struct Combine {
  int64_t rows = 1;
  std::vector<std::optional<GuestMap>> by_consumers;

  bool suits(int consumers) const { return consumers <= std::ssize(by_consumers) && by_consumers[consumers - 1]; }
  const GuestMap& for_consumers(int consumers) const { return by_consumers.at(consumers - 1).value(); }
};

struct Variant;
struct Config;
struct Layout;

/// A matmul in the terms of the Hopper kernels.
struct Problem {
  using Variant = sm90::Variant;
  using Option = RatedConfig<Config, Layout>;

  int64_t batch = 1, m = 1, n = 1, k = 1;
  Dense tokens;
  std::vector<Weights> parts;  ///< The weights: one matrix, or gate and up.
  BlockScales token_scales, weight_scales;
  std::array<std::optional<SuppliedFactor>, 3> supplied;  ///< In the order of `factors_of`.
  std::string table;  ///< Text for its number `i`, in terms of `p` and `part`. Empty if the weights have none.
  std::optional<ExpertRows> expert_rows;
  std::string gathered_tokens;  ///< The members of gather.cuh's `Tokens`. Empty unless the rows are gathered.
  std::vector<TmaTensor> staged;
  std::vector<std::string> staged_addresses;  ///< For experts. Text, in terms of `p`, `batch`, `row` and `column`.
  DType accumulator = DType::F32;
  bool precise = false;  ///< FP8 accumulators must be promoted to f32 every 128 terms.
  /// `streamed` writes every result directly; `tiled` sends the `staged` ones through shared memory.
  BoundEpilogue direct_epilogue, staged_epilogue;
  int matrices = 0;         ///< That the epilogue reads and writes.
  double result_bytes = 0;  ///< Theirs, for each element.
  std::optional<Prologue> prologue;
  std::optional<Combine> combine;
  plan::Target target;
  plan::Pdl pdl;

  const NarrowWeights* narrow() const { return std::get_if<NarrowWeights>(&parts.front()); }
  const Dense* dense() const { return std::get_if<Dense>(&parts.front()); }
  int part_count() const { return static_cast<int>(parts.size()); }
  bool has_block_scales() const { return !token_scales.address.empty() || !weight_scales.address.empty(); }
  int reach() const { return direct_epilogue.code.reach; }
  bool gathers() const { return !gathered_tokens.empty(); }
  /// A prologue's two counters follow the epilogue's state, and then come a combine's, one for each strip.
  int64_t combine_state() const { return direct_epilogue.code.state_bytes + (prologue ? 8 : 0); }
  int64_t state_bytes() const { return combine_state() + (combine ? 4 * ceil_div(n, 64) : 0); }
  bool takes_fewer_rows() const { return !tokens.mn_major; }
  int weight_bits() const { return bits_of(narrow() ? narrow()->format.codes : dense()->data.dtype); }
  int token_bytes() const { return bits_of(tokens.data.dtype) / 8; }
};

/// The problem, or the reason why these kernels cannot take the matmul.
std::variant<Problem, std::string> describe(const plan::Matmul& matmul, const plan::Request& request);

}  // namespace fusemm::native::sm90
