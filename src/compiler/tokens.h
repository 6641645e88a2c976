#pragma once

#include <vector>

#include "compiler/lowering.h"

namespace fusemm::compiler {

/// How a program computes only the first rows of its results, from the same rows of some parameters.
struct Tokens {
  int64_t count = 0;                    ///< The leading dimension of all results. 0 if the program runs only whole.
  std::vector<int> parameters;          ///< Those that have a row for each token. It reads the others whole.
  std::vector<int64_t> rows_per_token;  ///< For each run step; 0 for one that runs whole.
};

/// Proves that the rows are independent, and that the best candidate of each step can stop after any of them.
Tokens tokens_of(const Lowering& lowering);

}  // namespace fusemm::compiler
