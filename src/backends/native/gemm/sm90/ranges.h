#pragma once

#include <vector>

#include "backends/native/gemm/sm90/config.h"

namespace fusemm::native::sm90 {

/// The kernels that a layer uses in M's bucket.
///
/// A tile that suits the top of a bucket may be half empty near its bottom, so each quarter of the larger buckets
/// chooses for itself. Where a layer would then need more than eleven, those that gain least are given up. Its twelfth
/// kernel is for M = 1, whose source has no strides between rows.
std::vector<Variant> variants_for_bucket(const Problem& problem);

}  // namespace fusemm::native::sm90
