#pragma once

#include <vector>

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

struct Option {
  Config config;
  Layout layout;
  double us = 0;
};

/// Every configuration worth trying. First is the best one that needs no other kernel than the rest of M's bucket
/// does; the others follow, quickest first by the cost model.
std::vector<Option> ranked_options(const Problem& problem);

}  // namespace fusemm::native::hopper
