#include <gmock/gmock.h>

#include <set>

#include "cuda/jit.h"
#include "fusemm/explain.h"
#include "support/parallel.h"
#include "support/text.h"
#include "tests/gemm/layers.h"

namespace fusemm::gemm_test {
namespace {

using enum DType;
using testing::HasSubstr;
using testing::Not;

std::vector<Layer> formats() {
  return {{.name = "precise"},
          {.name = "fast", .precision = Precision::Fast},
          {.a = BF16, .b = BF16},
          {.a = S8, .b = S8},
          {.a = BF16, .b = S4},
          {.a = F16, .b = U4, .groups = {.zero = U4}},
          {.a = E4M3, .b = S4},
          {.name = "block scales", .a_blocks = Blocks{}, .b_blocks = Blocks{.rows = 128}},
          {.a = BF16, .b = E2M1, .groups = {.size = 32, .scale = E8M0}},
          {.name = "unpacked", .a = BF16, .b = E4M3, .b_blocks = Blocks{.rows = 128}, .constant = false}};
}

std::string refusal_of(const Layer& layer, std::string_view target = "sm_90") {
  const plan::Offer offer = offer_for(layer, plan::target_named(target));
  return offer.candidates.empty() ? offer.refusal : "accepted";
}

std::string caveat_of(const Graph& graph, std::vector<int> constants = {}) {
  const Options options{.target = "sm_90", .constants = std::move(constants), .backend = "native"};
  return explain(graph, options).steps.back().caveat;
}

std::set<std::string> kernels_of_bucket(const plan::Offer& offer) {
  std::set<std::string> texts;
  for (const plan::Candidate& each : offer.candidates) {
    if (each.serves_bucket) texts.insert(each.source().text);
  }
  return texts;
}

TEST(HopperOffer, EveryTokenCountIsServedByTwelveKernels) {
  std::set<int64_t> counts{1, 2, 3, 5, 7};
  for (int64_t m = 8; m <= 8192; m *= 2) counts.insert({m, m + 1, m + m / 3, m + m / 2, 2 * m - 1, 2 * m});
  const std::vector<Layer> layers = formats();
  parallel_for(2 * std::ssize(layers), 1, [&](int64_t i, int64_t) {
    const Layer kind = layers[i / 2].with(i / 2 % 2 == 0 ? heavy : scaled);
    std::set<std::string> texts;
    for (const int64_t m : counts) {
      const plan::Offer offer = offer_for(kind.sized(m, i % 2 == 0 ? 6144 : 1280, 4096));
      const std::set<std::string> of_bucket = kernels_of_bucket(offer);
      EXPECT_TRUE(of_bucket.contains(offer.candidates.at(0).source().text)) << kind.description() << " at " << m;
      texts.insert(of_bucket.begin(), of_bucket.end());
    }
    EXPECT_LE(texts.size(), 12) << kind.description();
  });
}

TEST(HopperOffer, EveryCountOfABucketKnowsAllItsKernels) {
  for (const Layer& layer : formats()) {
    const auto kernels = [&](int64_t m) { return kernels_of_bucket(offer_for(layer.sized(m, 3072, 4096))); };
    for (const int64_t m : {65, 129, 200, 300, 641, 1100}) {
      EXPECT_TRUE(kernels(m) == kernels(plan::bucket_of(m))) << layer.description() << " at " << m;
    }
  }
}

TEST(HopperOffer, TheBottomAndTheTopOfABucketHaveTilesThatFitThem) {
  const auto kernel = [](int64_t m) {
    return offer_for({.a = BF16, .b = S4, .m = m, .n = 13824, .k = 5120}).candidates.at(0).kernel;
  };
  EXPECT_THAT(kernel(160), testing::StartsWith("tiled 160x"));
  EXPECT_THAT(kernel(256), testing::ContainsRegex("^tiled (128|256)x"));
}

// Within a layer the cost model would prefer it, and a step of an 8B model would lose 7%.
TEST(HopperOffer, FewTokensAreNotOfferedStreamK) {
  for (const int64_t m : {1, 16, 32}) {
    const plan::Offer offer = offer_for({.a = BF16, .b = S4, .m = m, .n = 4096, .k = 14336});
    ASSERT_FALSE(offer.candidates.empty());
    for (const plan::Candidate& each : offer.candidates)
      EXPECT_THAT(each.kernel, testing::Not(testing::HasSubstr("stream-k")));
  }
}

TEST(HopperOffer, NoCandidatesNameStartsAnother) {
  for (const Layer& layer : formats()) {
    std::multiset<std::string> names;
    for (const plan::Candidate& each : offer_for(layer.sized(300, 1024, 4096)).candidates) names.insert(each.kernel);
    const auto clash = std::ranges::adjacent_find(names, [](const auto& a, const auto& b) { return b.starts_with(a); });
    EXPECT_FALSE(names.empty()) << layer.description();
    EXPECT_TRUE(clash == names.end()) << *clash;
  }
}

TEST(HopperOffer, FindsTransposedTilesOfEveryRoundWidthByName) {
  for (const Layer& layer : {Layer{}, Layer{.a = BF16, .b = BF16, .gating = Gating::Stacked}}) {
    const plan::Offer offer = offer_for(layer.sized(2048, 4096, 4096));
    for (const int tokens : {64, 128, 192}) {
      const std::string name = format("tiled {}x{}x", tokens, layer.gating == Gating::None ? 128 : 256);
      EXPECT_TRUE(offer.unlisted(name +
                                 (layer.a == BF16 ? "64"
                                  : tokens == 64  ? "256"
                                                  : "128") +
                                 " warpgroups=2 transpose=on"))
          << name;
    }
  }
}

TEST(HopperOffer, RefusesOtherTypesAndSizes) {
  const Layer fp8{.m = 16, .n = 64, .k = 128};
  EXPECT_EQ(refusal_of(fp8), "accepted");
  EXPECT_THAT(refusal_of({.a = F32, .b = F32, .m = 16, .n = 64, .k = 128}), HasSubstr("do not multiply f32 by f32"));
  EXPECT_THAT(refusal_of({.a = BF16, .b = F16, .m = 16, .n = 64, .k = 128}), HasSubstr("do not multiply bf16 by f16"));
  EXPECT_THAT(refusal_of(fp8.sized(16, 64, 0)), HasSubstr("K is 0"));
  EXPECT_EQ(refusal_of(fp8.sized(1 << 20, 1 << 14, 1 << 12)), "accepted");
  EXPECT_THAT(refusal_of(fp8.sized((1 << 30) + 1, 16, 16)), HasSubstr("too large"));
  EXPECT_THAT(refusal_of({.m = 8, .n = 8, .k = 16, .a_batch = 1 << 28, .b_batch = 1 << 28}), HasSubstr("too large"));
}

TEST(HopperOffer, RefusesWhatTmaCannotRead) {
  const auto caveat = [](const Layout& tokens, const Layout& weights) {
    Graph graph;
    const Value x = graph.parameter({BF16, {16, 128}}, tokens);
    graph.output(dense(x, graph.parameter({BF16, {64, 128}}, weights)));
    return caveat_of(graph);
  };
  EXPECT_EQ(caveat({}, {}), "");
  EXPECT_THAT(caveat({{132, 1}}, {}), HasSubstr("first operand has a stride of 264 bytes"));
  EXPECT_THAT(caveat({}, {{}, 8}), HasSubstr("second operand does not start at a multiple of 16 bytes"));
  EXPECT_THAT(caveat({{256, 2}}, {}), HasSubstr("first operand is not contiguous along K"));
  EXPECT_THAT(caveat({{0, 1}}, {}), HasSubstr("first operand is not a strided matrix"));
}

TEST(HopperOffer, RefusesScalesAlongK) {
  Graph graph;
  const Value codes = graph.parameter({E4M3, {16, 96}});
  const Value x = dequantize(codes, graph.parameter({F32, {16, 4}}));
  graph.output(dense(x, graph.parameter({E4M3, {64, 96}})));
  EXPECT_THAT(caveat_of(graph), HasSubstr("first operand has scales that vary along K"));
}

TEST(HopperOffer, RefusesNarrowWeightsThatItCannotDecode) {
  const auto refusal = [](DType a, DType b, const Groups& groups, bool constant = true) {
    return refusal_of({.a = a, .b = b, .m = 16, .n = 64, .k = 768, .groups = groups, .constant = constant});
  };
  EXPECT_EQ(refusal(BF16, U4, {}), "accepted");
  EXPECT_EQ(refusal(BF16, U4, {}, /*constant=*/false), "accepted");
  EXPECT_EQ(refusal(F16, U4, {.size = 16, .zero = U4}), "accepted");
  EXPECT_THAT(refusal(E4M3, S4, {.size = 16}), HasSubstr("groups of 16, but an FP8 MMA adds 32 terms"));
  EXPECT_THAT(refusal(BF16, U4, {.size = 8}), HasSubstr("groups of 8, not 16, 32 or a multiple of 64"));
  EXPECT_THAT(refusal(BF16, U4, {.size = 48}), HasSubstr("groups of 48"));
  EXPECT_THAT(refusal(BF16, U8, {.scale = F32, .offset = true}), HasSubstr("with an offset would lose too much"));
  EXPECT_THAT(refusal(BF16, E2M1, {.constant_zero = 1}), HasSubstr("constant zero point, but are not integers"));
  EXPECT_THAT(refusal(BF16, U4, {.constant_zero = 17}), HasSubstr("zero point 17"));
  EXPECT_THAT(refusal(E4M3, U4, {.zero = U8}), HasSubstr("only a 4-bit zero point"));
  EXPECT_THAT(refusal(E4M3, S4, {.size = 192}), HasSubstr("no tile"));
}

#ifndef FUSEMM_CPU_ONLY
/// The number that follows `label`.
int number_after(const std::string& text, std::string_view label) {
  const std::size_t at = text.find(label);
  if (at == std::string::npos) fail("no '{}' in: {}", label, text);
  return std::stoi(text.substr(at + label.size(), 8));
}

TEST(HopperCompilation, FirstChoicesKeepWithinTheirRegisters) {
  constexpr auto kCounts = std::to_array<int64_t>({1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384});
  const std::vector<Layer> layers = formats();
  // Formats, token counts and epilogues take turns, in cycles of different lengths.
  parallel_for(3 * std::ssize(kCounts), 1, [&](int64_t i, int64_t) {
    const Layer layer =
        layers[i % layers.size()].sized(kCounts.at(i % kCounts.size()), 6144, 4096).with(i % 3 == 0 ? heavy : scaled);
    const plan::Candidate first = offer_for(layer).candidates.at(0);
    SCOPED_TRACE(format("{}, {}, {}", layer.description(), i % 3 == 0 ? "heavy" : "scaled", first.kernel));
    const plan::KernelSource source = first.source();
    const std::string log = cuda::compile(source, target())->log;
    EXPECT_THAT(log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
    EXPECT_THAT(log, Not(HasSubstr("C75")));
    EXPECT_THAT(log, Not(HasSubstr("warning")));

    // A warpgroup that asks for more registers than its block was given waits for ever.
    const int consumers = number_after(source.text, "kConsumers = ");
    EXPECT_LE(consumers * number_after(source.text, "kConsumerRegisters = ") +
                  number_after(source.text, "kProducerRegisters = "),
              (consumers + 1) * round_up(number_after(log, "Used "), 8));
  });
}
#endif

}  // namespace
}  // namespace fusemm::gemm_test
