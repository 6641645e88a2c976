#include "backends/native/gemm/common/fragment_order.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace fusemm::plan {
namespace {

using native::FragmentOrder;

Access access_of(const FragmentOrder& order) { return {.dtype = DType::U4, .terms = order.terms()}; }

TEST(FragmentOrder, FillsItsUnitsExactlyOnce) {
  for (const FragmentOrder& order : {FragmentOrder{1, 1, 1, false}, FragmentOrder{3, 130, 96, false},
                                     FragmentOrder{1, 64, 64, true}, FragmentOrder{2, 75, 200, true}}) {
    const Access access = access_of(order);
    const int64_t rows = order.row_units() * FragmentOrder::kUnitRows;
    const int64_t depth = order.depth_units() * FragmentOrder::kUnitDepth;
    std::vector<int> visits(order.elements());
    for (int64_t i = 0; i < order.batch * rows * depth; ++i) {
      ++visits.at(access.offset({i / depth / rows, i / depth % rows, i % depth}));
    }
    EXPECT_EQ(std::ranges::count(visits, 1), order.elements()) << order.rows << "x" << order.depth;
  }
}

// In wgmma's register operand, thread 32 w + 4 g + q holds rows 16 w + g and 16 w + g + 8 in its even and its odd
// registers. Each register has `width` adjacent elements from K `width` q on, and the second two are 4 `width`
// deeper. The decoders take a register's elements from one word, evenly spaced, and the odd registers' from the high
// nibbles.
TEST(FragmentOrder, GivesEachThreadItsRegistersOfWgmma) {
  constexpr int64_t kWordCodes = 8, kThreadCodes = 32, kUnitCodes = 64 * 64;
  for (const bool fp8 : {false, true}) {
    const FragmentOrder order{2, 128, 192, fp8};
    const Access access = access_of(order);
    const int64_t width = fp8 ? 4 : 2;
    for (int64_t offset = 0; offset < order.elements(); ++offset) {
      const int64_t unit = offset / kUnitCodes;
      const int64_t thread = offset % kUnitCodes / kThreadCodes;
      const int64_t word = offset % kThreadCodes / kWordCodes;
      const int64_t nibble = offset % kWordCodes;
      const int64_t instruction = fp8 ? word / 2 : word;
      const int64_t reg = 2 * (fp8 ? word % 2 : nibble / 2 % 2) + nibble % 2;
      const int64_t element = nibble / (kWordCodes / width);

      const int64_t depth = instruction * 8 * width + reg / 2 * 4 * width + thread % 4 * width + element;
      const int64_t row = thread / 32 * 16 + thread % 32 / 4 * 2 + reg % 2;  // Rows g and g + 8 become neighbours.
      ASSERT_EQ(access.offset({unit / 6, unit % 2 * 64 + row, unit / 2 % 3 * 64 + depth}), offset) << "fp8: " << fp8;
    }
  }
}

}  // namespace
}  // namespace fusemm::plan
