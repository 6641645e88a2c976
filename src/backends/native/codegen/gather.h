#pragma once

#include "backends/native/codegen/emitter.h"
#include "support/text.h"

namespace fusemm::native {

/// Text, in terms of `p` and `row`, for the row of a matmul's first operand that one of its own rows takes.
inline std::string gathered_row(Emitter& emitter, const plan::RowGather& gather) {
  if (gather.height == 1) return "0";
  const std::string buffer = emitter.arguments().pointer(gather.rows.buffer);
  const std::string offset = emitter.offset(gather.rows);
  return format("least(greatest(load<s32>({}, {}), 0), int({}))", buffer, offset,
                emitter.arguments().number(gather.height - 1));
}

}  // namespace fusemm::native
