#pragma once

#include <string_view>

#include "fusemm/graph.h"

// The pointwise operations of HLO and StableHLO that the graph lacks, spelled with those that it has.

namespace fusemm::readers {

using Expansion = Value (*)(const Value&);

/// Of an operation with one operand and no attributes. Null if there is none.
Expansion expansion_of(std::string_view opcode);

Value reduce_precision(const Value& x, std::int64_t exponent_bits, std::int64_t mantissa_bits);

/// Integers that are ordered as -NaN < -inf < -0 < +0 < inf < NaN.
Value total_order_key(const Value& x);

}  // namespace fusemm::readers
