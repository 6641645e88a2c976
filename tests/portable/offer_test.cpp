#include <gmock/gmock.h>

#include "cuda/jit.h"
#include "plan/verify.h"
#include "support/parallel.h"
#include "tests/portable/matmuls.h"

namespace fusemm::portable_test {
namespace {

using enum DType;
using testing::HasSubstr;

plan::Offer offer_of(const MatmulSpec& matmul, std::string_view target = "sm_90") {
  return offer_for(plan_of(matmul), plan::target_named(target));
}

MatmulSpec bf16(int64_t m, int64_t n, int64_t k) { return {"", 1, m, n, k, {{BF16}}, {{BF16}}}; }

TEST(PortableOffer, TakesEveryMatmulOnEveryTarget) {
  for (const MatmulSpec& matmul : matmuls()) {
    SCOPED_TRACE(matmul.name);
    plan::verify(plan_of(matmul));
    for (const char* target : {"sm_80", "sm_86", "sm_90", "sm_120"}) {
      const plan::Offer offer = offer_of(matmul, target);
      EXPECT_EQ(offer.refusal, "");
      EXPECT_GE(offer.candidates.size(), 2);
    }
  }
}

TEST(PortableOffer, FitsTheTileToTheProblem) {
  EXPECT_EQ(offer_of(bf16(4095, 4095, 4095)).candidates.at(0).kernel, "portable 128x256");
  EXPECT_EQ(offer_of(bf16(128, 4096, 4096)).candidates.at(0).kernel, "portable 64x64");
  EXPECT_EQ(offer_of(bf16(3, 4096, 4096)).candidates.at(0).kernel, "portable 16x32");
}

TEST(PortableOffer, LeavesOutTilesThatSharedMemoryCannotHold) {
  EXPECT_EQ(offer_of(bf16(4095, 4095, 4095), "sm_89").candidates.at(0).kernel, "portable 128x128");
}

TEST(PortableOffer, TokenCountsOfABucketShareAKernel) {
  for (const int64_t m : {2, 9, 17, 33, 65, 129, 257, 513, 1025, 2049, 4097}) {
    const auto text = [](int64_t rows) { return offer_of(bf16(rows, 1000, 777)).candidates.at(0).source().text; };
    EXPECT_EQ(text(m), text(plan::bucket_of(m))) << m;
  }
}

TEST(PortableOffer, RefusesSizesPastItsCoordinates) {
  EXPECT_FALSE(offer_of(bf16(INT32_MAX, 1, 1)).candidates.empty());
  const plan::Offer offer = offer_of(bf16(int64_t{INT32_MAX} + 1, 1, 1));
  EXPECT_TRUE(offer.candidates.empty());
  EXPECT_THAT(offer.refusal, HasSubstr("at most 2147483647"));
}

#ifndef FUSEMM_CPU_ONLY
TEST(PortableCompilation, NothingSpills) {
  const std::array targets{"sm_80", "sm_89", "sm_90", "sm_100", "sm_120"};
  std::vector<MatmulSpec> all = matmuls();
  all.push_back(bf16(2, 2, int64_t{1} << 32));
  // Targets and tile shapes take turns, in cycles of different lengths.
  parallel_for(std::ssize(all), 1, [&](int64_t i, int64_t) {
    const char* target = targets.at(i % targets.size());
    const plan::Offer offer = offer_of(all[i], target);
    const plan::Candidate& candidate = offer.candidates.at((i + 1) % offer.candidates.size());
    SCOPED_TRACE(all[i].name + ", " + candidate.kernel + ", " + target);
    const std::string log = cuda::compile(candidate.source(), plan::target_named(target))->log;
    EXPECT_THAT(log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
    EXPECT_THAT(log, testing::Not(HasSubstr("warning")));
  });
}
#endif

}  // namespace
}  // namespace fusemm::portable_test
