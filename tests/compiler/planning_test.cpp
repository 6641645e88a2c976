#include <random>

#include "backends/cpu/backend.h"
#include "compiler/explain/explain.h"
#include "compiler/kernels.h"
#include "compiler/placement.h"
#include "compiler/static_layout.h"
#include "fusemm/quantized.h"
#include "ir/public.h"
#include "support/text.h"
#include "tests/compiler/fixtures.h"

namespace fusemm::compiler {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Not;

plan::Candidate unloadable(const plan::Request& request, std::string kernel, double estimated_us) {
  plan::Candidate candidate = renamed(request, std::move(kernel), estimated_us);
  candidate.load = []() -> plan::Launcher { fail("no such engine"); };
  return candidate;
}

plan::Offer ours(const plan::Request& r) { return {{renamed(r, "tiled 128", 5), renamed(r, "portable", 1)}}; }
plan::Offer quick(const plan::Request& r) { return {{renamed(r, "library", 4)}}; }
plan::Offer broken(const plan::Request& r) { return {{unloadable(r, "engine 1", 2), renamed(r, "engine 2", 9)}}; }
plan::Offer hopeless(const plan::Request& r) { return {{unloadable(r, "engine 1", 2), unloadable(r, "engine 2", 3)}}; }
plan::Offer picky(const plan::Request&) { return plan::Offer::refuse("K is odd"); }

Lowering lowered(const Graph& graph, std::vector<Backend> backends, const Options& options = {}) {
  return lower(ir_of(graph), options, cpu_with(std::move(backends)));
}

class Choosing : public testing::Test {
 protected:
  const Graph graph = dense_layer(4, 8, 8);
  const PrivateTuningFile file;
};

TEST_F(Choosing, FirstCandidatesCompeteOnTheirEstimates) {
  const auto step = explanation_of(lowered(graph, {{"ours", ours}, {"quick", quick}, {"picky", picky}})).steps.at(0);
  EXPECT_EQ(step.kernel, "library");
  EXPECT_THAT(step.declined,
              ElementsAre(FieldsAre("ours", "estimated at 5.00 us, against 4.00 us"), FieldsAre("picky", "K is odd")));
}

TEST_F(Choosing, KernelPrefixForcesOrListsWhatWasOffered) {
  const std::vector<Backend> backends{{"ours", ours}, {"quick", quick}};
  EXPECT_EQ(explanation_of(lowered(graph, backends, {.kernel = "port"})).steps.at(0).kernel, "portable");
  EXPECT_THAT([&] { lowered(graph, backends, {.kernel = "streamed"}); }, FailsWith("it offers tiled 128, portable"));
}

TEST_F(Choosing, ForcedBackendFailsWithItsOwnReasonAlone) {
  const std::vector<Backend> backends{{"ours", ours, "picky was asked for"}, {"picky", picky}};
  EXPECT_THAT([&] { lowered(graph, backends); },
              testing::ThrowsMessage<Error>(
                  testing::AllOf(HasSubstr("M=4 N=8 K=8"), HasSubstr("picky: K is odd"), Not(HasSubstr("ours")))));
}

TEST_F(Choosing, MapsStayWithTheFirstBackend) {
  const Explanation explanation =
      explanation_of(lowered(softmax_layer(4, 8, 8), {{"ours", ours, "quick was asked for"}, {"quick", quick}}));
  EXPECT_EQ(explanation.steps.front().backend, "quick");
  EXPECT_EQ(explanation.steps.back().backend, "ours");
}

TEST_F(Choosing, BestCandidateThatDoesNotLoadGivesWay) {
  Lowering lowering = lowered(graph, {{"ours", ours}, {"broken", broken}});
  EXPECT_EQ(explanation_of(lowering).steps.at(0).kernel, "engine 1");
  EXPECT_TRUE(load_best_candidates(lowering).at(0));
  const Explanation::Step step = explanation_of(lowering).steps.at(0);
  EXPECT_EQ(step.kernel, "tiled 128");
  EXPECT_THAT(step.declined, Contains(FieldsAre("broken", "engine 1 did not load: no such engine")));

  Lowering doomed = lowered(graph, {{"hopeless", hopeless}});
  EXPECT_THAT([&] { load_best_candidates(doomed); }, FailsWith("no such engine"));
}

TEST_F(Choosing, IdenticalLayersAreOfferedOnce) {
  const Lowering lowering = lowered(chain(8, 1000), {{"cpu", cpu::offer}});
  EXPECT_EQ(lowering.steps.size(), 1000);
  EXPECT_LE(lowering.jobs.size(), 3);  // The first, the last, and those between.
  EXPECT_LT(explanation_of(lowering).text().size(), 2000);
}

TEST_F(Choosing, LayersThatDifferInOneConstantDoNotShare) {
  Graph layers;
  const Value x = layers.parameter({DType::F32, {4, 8}});
  for (const double floor : {0.0, -0.0, 1.0})
    layers.output(maximum(project(x, layers.parameter({DType::F32, {8, 8}})), floor));
  EXPECT_EQ(lowered(layers, {{"cpu", cpu::offer}}).jobs.size(), 3);
}

TEST_F(Choosing, CudnnFollowsItsFusionLevelUnlessForced) {
  const auto is_excluded = [](const Options& options) {
    return !platform_to_plan_for(options).backends.back().exclusion.empty();
  };
  EXPECT_TRUE(is_excluded({.target = "sm_100"}));
  EXPECT_TRUE(is_excluded({.target = "sm_90", .cudnn_fusion_level = 1}));
  EXPECT_FALSE(is_excluded({.target = "sm_100", .cudnn_fusion_level = 1}));
  EXPECT_FALSE(is_excluded({.target = "sm_80", .cudnn_fusion_level = 2}));
  EXPECT_FALSE(is_excluded({.target = "sm_90", .backend = "cudnn"}));
}

TEST_F(Choosing, PrecisionOverridesOnlyFp8) {
  const Options fast{.device = Device::Cpu, .precision = Precision::Fast};
  EXPECT_THAT(explain(fp8_layer(4, 16, 16), fast).steps.back().operands, HasSubstr("(fast)"));
  Graph exact;
  const Value x = exact.parameter({DType::F32, {4, 8}});
  exact.output(project(x, exact.parameter({DType::F32, {8, 8}}), Precision::Highest));
  EXPECT_EQ(lowered(exact, {{"cpu", cpu::offer}}, fast).jobs.at(0).task.matmul()->precision, Precision::Highest);
}

TEST_F(Choosing, StrictNamesWhatWasLeftOut) {
  EXPECT_THAT([] { explain(softmax_layer(4, 8, 8), {.strict = true}); }, FailsWith("left outside a matmul"));
  EXPECT_EQ(explain(fp8_layer(4, 16, 16), {.constants = {1}, .strict = true}).steps.size(), 1);
}

TEST(Packing, FingerprintIgnoresOnlyTheTokenCount) {
  const auto fingerprint = [](const Graph& graph, const std::string& target = "sm_90") {
    const Options options{.target = target, .constants = {1, 2}};
    return StaticLayout(lower(ir_of(graph), options, platform_to_plan_for(options))).whole.packing;
  };
  const std::string usual = fingerprint(fp8_layer(5, 128, 256));
  for (const int64_t m : {1, 200, 16384}) EXPECT_EQ(fingerprint(fp8_layer(m, 128, 256)), usual) << m;
  EXPECT_NE(fingerprint(fp8_layer(5, 256, 128)), usual);
  EXPECT_NE(fingerprint(fp8_layer(5, 128, 256), "cpu"), usual);
}

TEST(Packing, ALiteralScaleIsPackedWithItsOwnCodes) {
  const auto layout_of = [](int count) {
    Graph graph;
    Options options{.target = "sm_90"};
    Value x = graph.parameter({DType::BF16, {16, 256}});
    for (int layer = 1; layer <= count; ++layer) {
      const Value scale = graph.constant(Tensor::random({DType::BF16, {256, 2}}, count - layer));
      x = linear(x, {.codes = graph.parameter({DType::S4, {256, 256}}), .scale = scale});
      options.weights.push_back({layer});
    }
    graph.output(x);
    return StaticLayout(lower(ir_of(graph), options, platform_to_plan_for(options)));
  };
  const StaticLayout alone = layout_of(1), both = layout_of(2);
  EXPECT_EQ(alone.whole.packed_bytes, 256 * 256 / 2 + 256 * 2 * 2);
  EXPECT_EQ(both.weights[1].packing, alone.whole.packing);
  EXPECT_NE(both.weights[0].packing, alone.whole.packing);
}

TEST(Packing, WeightsOfOneSizeAreReorderedApart) {
  const auto layout_of = [](int count) {
    Graph graph;
    Options options{.target = "sm_90"};
    Value x = graph.parameter({DType::BF16, {16, 256}});
    for (int first = 1; first < 3 * count; first += 3) {
      x = linear(x, {.codes = graph.parameter({DType::S4, {256, 256}}),
                     .scale = graph.parameter({DType::BF16, {256, 2}}),
                     .order = graph.parameter({DType::S32, {256}})});
      options.weights.push_back({first, first + 1, first + 2});
    }
    graph.output(x);
    return StaticLayout(lower(ir_of(graph), options, platform_to_plan_for(options)));
  };
  const std::string alone = layout_of(1).whole.packing;
  EXPECT_EQ(layout_of(2).whole.packing, alone + alone);
}

TEST(Packing, WeightsOfOneSizeAreQuantizedApart) {
  const auto layout_of = [](int count) {
    Graph graph;
    Options options{.target = "sm_90"};
    Value x = graph.parameter({DType::BF16, {16, 256}});
    for (int weight = 1; weight <= count; ++weight) {
      x = linear(x, quantize_weights(graph.parameter({DType::BF16, {256, 256}}), {.symmetric = false}));
      options.weights.push_back({weight});
    }
    graph.output(x);
    return StaticLayout(lower(ir_of(graph), options, platform_to_plan_for(options)));
  };
  const std::string alone = layout_of(1).whole.packing;
  EXPECT_EQ(layout_of(2).whole.packing, alone + alone);
}

TEST(Packing, ACopiedConstantIsKnownByItsTypeAndLayout) {
  const auto digest_of = [](DType dtype, const Layout& layout) {
    Graph graph;
    const Value x = graph.parameter({DType::F32, {8, 8}});
    graph.output(x + convert(graph.parameter({dtype, {8, 8}}, layout), DType::F32));
    const Options options{.target = "sm_90", .constants = {1}};
    return StaticLayout(lower(ir_of(graph), options, platform_to_plan_for(options))).whole.packing;
  };
  EXPECT_EQ(digest_of(DType::BF16, {}), digest_of(DType::BF16, {{8, 1}}));
  EXPECT_NE(digest_of(DType::BF16, {}), digest_of(DType::F16, {}));
  EXPECT_NE(digest_of(DType::BF16, {}), digest_of(DType::BF16, {{1, 8}}));
}

TEST(Placement, FusedStepNeedsNoTemporary) {
  const Explanation explanation =
      explain(fp8_layer(4096, 4096, 4096), {.target = "sm_90", .constants = {1}, .backend = "native"});
  EXPECT_EQ(explanation.steps.size(), 1);
  EXPECT_LT(explanation.workspace_bytes, 4096 * 4096 / 64);
}

TEST(Placement, TemporariesAndScratchShareTheWorkspace) {
  constexpr int64_t kLayerBytes = 8 * 64 * 2;
  EXPECT_EQ(explain(chain(8, 20), {.device = Device::Cpu}).workspace_bytes, 2 * kLayerBytes);

  const plan::Backend needy = [](const plan::Request& request) {
    plan::Offer offer = cpu::offer(request);
    offer.candidates[0].scratch_bytes = kLayerBytes;
    offer.candidates[0].state_bytes = 64;
    return offer;
  };
  const Lowering lowering = lowered(chain(8, 20), {{"needy", needy}});
  const Placement placement = place(lowering, lowering.steps);
  EXPECT_EQ(placement.workspace_bytes, 3 * kLayerBytes);
  EXPECT_EQ(placement.state_bytes, 64);
  for (std::size_t i = 0; i < lowering.steps.size(); ++i) {
    for (const plan::BufferId id : lowering.steps[i].buffers)
      EXPECT_NE(placement.temporaries[id], placement.scratch[i]);
  }
}

TEST(Arena, NeverOverlapsAndMergesWhatIsReleased) {
  std::mt19937 random(1);
  Arena arena;
  std::map<int64_t, int64_t> live;
  for (int i = 0; i < 2000; ++i) {
    if (live.size() > random() % 40) {
      const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
      arena.release(victim->first, victim->second);
      live.erase(victim);
      continue;
    }
    const auto bytes = static_cast<int64_t>(1 + random() % 5000);
    ASSERT_TRUE(live.emplace(arena.allocate(bytes), bytes).second);
    int64_t end = 0;
    for (const auto& [offset, size] : live) {
      ASSERT_TRUE(offset >= end && offset % 256 == 0);
      end = offset + size;
    }
    ASSERT_LE(end, arena.size());
  }
  for (const auto& [offset, size] : live) arena.release(offset, size);
  EXPECT_LE(arena.size(), 40 * 5120);
  EXPECT_EQ(arena.allocate(arena.size() + 256), 0);
}

}  // namespace
}  // namespace fusemm::compiler
