#ifndef FUSEMM_CPU_ONLY

#include <gmock/gmock.h>

#include <cstring>

#include "compiler/lowering.h"
#include "cuda/jit.h"
#include "fusemm/attention.h"
#include "fusemm/ops.h"
#include "ir/public.h"

namespace fusemm::compiler {
namespace {

using testing::ElementsAre;

/// Whether the kernel's machine code has PREEXIT, which is what releases the next kernel.
bool triggers_early(const plan::Candidate& candidate) {
  constexpr std::uint64_t kPreexit = 0x82d, kPredicate = 0xf000;
  constexpr std::size_t kInstructionBytes = 16;
  const std::string code = cuda::compile(candidate.source(), plan::target_named("sm_90"))->code;
  for (std::size_t at = 0; at + kInstructionBytes <= code.size(); at += kInstructionBytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, &code[at], sizeof word);
    if (word != kPreexit && (word & ~kPredicate) == kPreexit) return true;
  }
  return false;
}

std::vector<bool> early_releases(const Graph& graph, Options options) {
  options.target = "sm_90";
  options.backend = "native";
  const Lowering lowering = lower(ir_of(graph), options, platform_to_plan_for(options));
  std::vector<bool> all;
  for (const Call& step : lowering.steps)
    all.push_back(triggers_early(lowering.jobs[step.job].choice.best().candidate));
  return all;
}

Graph chain(int layers) {
  Graph graph;
  Value x = graph.parameter({DType::BF16, {16, 256}});
  for (int i = 0; i < layers; ++i) x = dense(x, graph.parameter({DType::BF16, {256, 256}}));
  graph.output(x);
  return graph;
}

TEST(Overlap, NoKernelReleasesTheNextOneWhenItIsOff) {
  Graph map, attention;
  map.output(exp(map.parameter({DType::F32, {64}})));
  const Value cache = attention.parameter({DType::BF16, {2, 64, 1, 64}});
  attention.output(decode_attention(attention.parameter({DType::BF16, {2, 4, 64}}), cache, cache));
  const std::vector<std::pair<Graph, std::string>> kernels{
      {chain(1), "streamed"}, {chain(1), "tiled"}, {chain(1), "portable"}, {map, ""}, {attention, "attention"}};
  for (const auto& [graph, kernel] : kernels) {
    EXPECT_THAT(early_releases(graph, {.kernel = kernel}), ElementsAre(true)) << kernel;
    EXPECT_THAT(early_releases(graph, {.kernel = kernel, .overlap = false}), ElementsAre(false)) << kernel;
  }
}

TEST(Overlap, CanStopAtTheEndsOfARun) {
  EXPECT_THAT(early_releases(chain(3), {.overlap_neighbours = false}), ElementsAre(true, true, false));
  const plan::Backend telling = [](const plan::Request& request) -> plan::Offer {
    return {{{.kernel = request.pdl.starts_early ? "early" : "late"}}};
  };
  const Lowering lowering =
      lower(ir_of(chain(3)), {.overlap_neighbours = false}, {plan::target_named("sm_90"), {{"native", telling}}});
  std::vector<std::string> starts;
  for (const Call& step : lowering.steps) starts.push_back(lowering.jobs[step.job].choice.best().candidate.kernel);
  EXPECT_THAT(starts, ElementsAre("late", "early", "early"));
}

}  // namespace
}  // namespace fusemm::compiler

#endif
