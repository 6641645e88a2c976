#pragma once

#include <string>
#include <vector>

#include "backends/native/codegen/emitter.h"

namespace fusemm::native {

/// An epilogue as the `struct Epilogue` that kernels/common/epilogue.cuh runs.
struct EpilogueCode {
  std::string text;  ///< The members of the struct but for `Arguments`, which must be declared before it.
  int64_t row_bytes = 0, column_bytes = 0;  ///< Bounds on sizeof(Row) and sizeof(Column).
  int64_t state_bytes = 0;
  int reach = 0;  ///< These two are as in plan/features.h.
  bool rearranges = false;
  bool has_block_sums = false;
};

/// `staged` lists the stores, by position, whose results the kernel collects in shared memory instead.
EpilogueCode generate_epilogue(Emitter& emitter, const plan::Matmul& matmul, const std::vector<int>& staged = {});

EpilogueCode generate_attention_epilogue(Emitter& emitter);

/// What follows the preamble: `struct Arguments`, `struct Epilogue`, then `rest`.
std::string source_with_epilogue(const ArgumentList& arguments, const EpilogueCode& epilogue, std::string_view rest);

}  // namespace fusemm::native
