#include "passes/analysis/index.h"

#include <gtest/gtest.h>

namespace fusemm::passes {
namespace {

const Frame kPoint = frame_of({1, 6, 256});

TEST(Index, DigitsSplitAndMergeAgain) {
  const Index flat = kPoint[Row] * 256 + kPoint[Column];
  const auto [block, within] = divide(flat, 128);
  EXPECT_EQ(block.blocks(), (Point{0, 1, 128}));
  EXPECT_EQ(within.most(), 127);
  EXPECT_EQ(block * 128 + within, flat);
}

TEST(Index, ReversedDigitsDivide) {
  EXPECT_EQ(divide(255 - kPoint[Column], 128).quotient, 1 - divide(kPoint[Column], 128).quotient);
}

TEST(Index, ACarryBetweenDigitsIsUnknown) {
  EXPECT_FALSE(divide(kPoint[Column] + 1, 128).quotient.is_known());
  EXPECT_FALSE((divide(kPoint[Row] * 256 + kPoint[Column], 3).remainder + 1).is_known());
}

TEST(Index, ProjectUndoesEmbed) {
  const Shape shape{4, 5, 64};
  EXPECT_EQ(project(shape, {2, 0}, embed(shape, {2, 0}, kPoint[Column])), kPoint[Column]);
}

}  // namespace
}  // namespace fusemm::passes
