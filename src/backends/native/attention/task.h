#pragma once

#include "backends/native/codegen/epilogue.h"
#include "plan/attention.h"
#include "plan/backend.h"

namespace fusemm::native::attention {

/// A step, with what the kernels need of its request.
struct Task : plan::Attention {
  int query_run = 1;  ///< How many of its elements are adjacent and aligned, up to 8.
  EpilogueCode code;
  ArgumentList arguments;  ///< The epilogue's.
  plan::Target target;
  plan::Pdl pdl;
  /// That loop has never run on its GPUs, so it is offered only when asked for, and alone.
  bool wants_tcgen05 = false;
  bool batch_invariant = false;

  /// Those that share a KV head.
  int64_t rows() const { return tokens * group; }
  /// In memory, with its value.
  int64_t key_bytes() const { return ir::bytes_of(keys.dtype, elements_per_key()); }
};

}  // namespace fusemm::native::attention
