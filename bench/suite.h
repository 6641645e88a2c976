#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bench/families.h"

namespace fusemm::bench {

struct Case {
  const Family* family = nullptr;
  Size size;

  /// Its sizes, as its family's form has them.
  std::string name() const;
  bool operator==(const Case&) const = default;
};

struct Selection {
  std::string suite;                  ///< The path of a CSV file with the columns `family` and `case`. May be empty.
  std::vector<std::string> families;  ///< By default those of the suite; without a suite, all.
  std::vector<std::string> sizes;     ///< They replace the suite's. Each goes to the families of its form.
};

struct Suite {
  /// Those with the same weights are adjacent.
  std::vector<Case> cases;
  /// Families in the file that this build does not have.
  std::vector<std::string> skipped;
};

/// A family that is named but has no case in the file gets its sibling's, or else every size of its form.
Suite select_cases(const Selection& selection);

}  // namespace fusemm::bench
