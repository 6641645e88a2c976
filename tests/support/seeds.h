#pragma once

#include <random>
#include <vector>

#include "ir/graph.h"

// What the tests of random graphs share.
namespace fusemm::test {

/// From 0 up to `end`, unless FUSEMM_TEST_SEEDS asks for END, FIRST:END or FIRST:END:STEP.
std::vector<int> seeds(int end, int step = 1);

/// A generator's source of choices.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::uint64_t draw() { return random_(); }
  int64_t below(int64_t count) { return static_cast<int64_t>(draw() % count); }
  bool one_in(int64_t count) { return below(count) == 0; }
  template <class T>
  T pick(const std::vector<T>& items) {
    return items[below(std::ssize(items))];
  }
  template <class T>
  T pick(std::initializer_list<T> items) {
    return pick(std::vector<T>(items));
  }

 private:
  std::mt19937_64 random_;
};

/// Fusion may skip such an overflow, and then the reference's infinities and NaNs say nothing about the right result.
bool overflows_f16(ir::Graph graph);

}  // namespace fusemm::test
