#include <gmock/gmock.h>

#include "compiler/lowering.h"
#include "fusemm/ops.h"
#include "ir/public.h"
#include "tests/compiler/fixtures.h"

namespace fusemm::compiler {
namespace {

using Answer = std::variant<plan::Packing, std::string>;

Answer column_major(const plan::WeightUse& use) {
  if (use.weights.codes != DType::F32) return "it reads only f32";
  return plan::Packing{{{{plan::Row}, {plan::Column, use.n}}, use.k, use.n, "N-major"}};
}

Answer padded(const plan::WeightUse& use) {
  return plan::Packing{{{{plan::Row, use.k + 8}, {plan::Column}}, use.n, use.k + 8, "with padded rows"}};
}

plan::Offer both(const plan::Request& r) {
  return {{renamed(r, "first 1", 1), renamed(r, "second 1", 2), renamed(r, "any", 3)}};
}

/// What `explain` says of the weight's packing, where three families compete.
std::string packing_of(DType dtype, const std::string& kernel) {
  Graph graph;
  const Value x = graph.parameter({dtype, {4, 24}});
  graph.output(dense(x, graph.parameter({dtype, {16, 24}})));
  const std::vector<plan::Family> families{
      {{"first"}, both, column_major}, {{"second"}, both, padded}, {{"any"}, both}};
  const Options options{.constants = {1}, .kernel = kernel, .use_tuning_records = false};
  return lower(ir_of(graph), options, cpu_with({{"ours", both, "", families}})).plan.prepare.at(0).notes.at(0);
}

TEST(Families, TheFirstThatTakesAFormatPacksIt) {
  EXPECT_THAT(packing_of(DType::F32, ""), testing::EndsWith("is packed N-major."));
  EXPECT_THAT(packing_of(DType::BF16, ""), testing::EndsWith("is packed with padded rows."));
}

TEST(Families, AForcedOneGetsItsOwnPacking) {
  EXPECT_THAT(packing_of(DType::F32, "second 1"), testing::EndsWith("is packed with padded rows."));
  EXPECT_THAT(packing_of(DType::F32, "sec"), testing::EndsWith("is packed with padded rows."));
}

TEST(Families, OneThatReadsAnyLayoutSharesTheUsualPacking) {
  EXPECT_EQ(packing_of(DType::F32, "any"), packing_of(DType::F32, ""));
}

}  // namespace
}  // namespace fusemm::compiler
