#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backends/native/codegen/epilogue.h"
#include "backends/native/gemm/common/fragment_order.h"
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

/// A line of values for each `group` of K; 0 is all of K.
struct GroupValues {
  TmaTensor data;
  int64_t group = 0;
};

struct Int4 {
  plan::Access codes;
  FragmentOrder order;
  std::optional<GroupValues> scale, zero, offset;
  int constant_zero = 0;
  bool immutable = false;

  /// Whether every group nests with a stage.
  bool suits_tile_k(int tile_k) const;
};

using Weights = std::variant<Dense, Int4>;

/// An FP8 operand's scales that vary along K (kernels/gemm/sm90/block_scales.cuh).
struct BlockScales {
  std::string address;  ///< Text, in terms of `p`, `part`, `batch`, `row` and `column`. Empty if there are none.
  DType dtype = DType::F32;
  int64_t rows = 0;  ///< That share a scale; 0 is all.
  bool rows_adjacent = false;
  bool immutable = true;
};

/// Token counts on the device (kernels/gemm/sm90/grouped_scheduler.cuh).
struct ExpertRows {
  bool masked = false;
  std::string count;                          ///< Text, in terms of `p` and `batch`.
  std::vector<std::string> staged_addresses;  ///< The same, with `row` and `column`.
};

/// An epilogue's text with the arguments that it reads.
struct BoundEpilogue {
  EpilogueCode code;
  ArgumentList arguments;
};

/// A matmul in the terms of the Hopper kernels.
struct Problem {
  int64_t batch = 1, m = 1, n = 1, k = 1;
  Dense tokens;
  std::vector<Weights> parts;  ///< The weights: one matrix, or gate and up.
  BlockScales token_scales, weight_scales;
  std::optional<ExpertRows> expert_rows;
  DType accumulator = DType::F32;
  bool precise = false;  ///< FP8 accumulators must move into f32 every 128 terms.
  /// `streamed` writes every result directly; `tiled` sends the `staged` ones through shared memory.
  BoundEpilogue direct_epilogue, staged_epilogue;
  std::vector<TmaTensor> staged;
  int matrices = 0;         ///< That the epilogue reads and writes.
  double result_bytes = 0;  ///< Theirs, for each element.
  plan::Target target;
  plan::Pdl pdl;

  const Int4* int4() const { return std::get_if<Int4>(&parts.front()); }
  const Dense* dense() const { return std::get_if<Dense>(&parts.front()); }
  int part_count() const { return static_cast<int>(parts.size()); }
  bool has_block_scales() const { return !token_scales.address.empty() || !weight_scales.address.empty(); }
  bool has_block_maxima() const { return direct_epilogue.code.block_maxima > 0; }
  int token_bytes() const { return bits_of(tokens.data.dtype) / 8; }
};

/// The problem, or the reason why these kernels cannot take the matmul.
std::variant<Problem, std::string> describe(const plan::Matmul& matmul, const plan::Request& request);

}  // namespace fusemm::native::sm90
