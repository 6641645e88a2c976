#pragma once

#include <vector>

#include "backends/native/gemm/sm90/config.h"

namespace fusemm::native::sm90 {

struct Option {
  Config config;
  Layout layout;
  double us = 0;
  bool serves_bucket = false;  ///< Set for the best option of each kernel that M's bucket uses untuned.
};

/// The kernels that are worth trying for M's bucket.
std::vector<Variant> variants_of(const Problem& problem);

/// The clusters and splits that suit a kernel, each with its best raster group and its longest pipeline.
std::vector<Option> options_of(const Problem& problem, const Variant& variant);

std::optional<Option> option_of(const Problem& problem, const Config& config);

}  // namespace fusemm::native::sm90
