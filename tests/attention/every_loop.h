#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>

#include "tests/attention/problems.h"

namespace fusemm::attention_test {

/// Some main loops and their tiles.
struct Loops {
  std::string name;
  std::vector<std::string> kernels;  ///< The starts of their names.
  /// Returns what must live while they run, or skips the test.
  std::function<std::shared_ptr<const void>()> set_up;

  friend std::ostream& operator<<(std::ostream& out, const Loops& loops) { return out << loops.name; }
};

/// The tests that every main loop must pass.
class GpuEveryLoop : public testing::TestWithParam<Loops> {
 protected:
  void SetUp() override;

  /// Those that fit.
  static std::vector<std::string> kernels_for(const Graph& graph);
  static void expect_right(const std::vector<Problem>& problems);

 private:
  std::shared_ptr<const void> setting_;
};

Options forcing(const std::string& kernel);

/// This also checks that old outputs do not matter, and that a second run gives the same bits.
void expect_every_kernel_right(const std::vector<Problem>& problems, const std::vector<std::string>& kernels);

}  // namespace fusemm::attention_test
