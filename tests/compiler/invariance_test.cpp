// What batch-invariant mode decides for a GPU. tests/python/test_batch_invariance.py compares the bits.

#include <gmock/gmock.h>

#include <set>

#include "fusemm/fusemm.h"

namespace fusemm {
namespace {

using testing::HasSubstr;
using testing::SizeIs;

Explanation::Step only_step(const Graph& graph, Options options) {
  options.batch_invariant = true;
  return explain(graph, options).steps.at(0);
}

Graph linear(int64_t m, int64_t k, DType dtype = DType::BF16) {
  Graph graph;
  const Value x = graph.parameter({dtype, {m, k}});
  graph.output(dense(x, graph.parameter({dtype, {4096, k}})));
  return graph;
}

/// The distinct kernels for a range of token counts.
std::set<std::string> kernels_of(int64_t k, const Options& options, DType dtype = DType::BF16) {
  std::set<std::string> kernels;
  for (const int64_t m : {1, 2, 17, 65, 2000}) kernels.insert(only_step(linear(m, k, dtype), options).kernel);
  return kernels;
}

TEST(BatchInvariance, NoLibraryRuns) {
  EXPECT_EQ(only_step(linear(4096, 4096, DType::F32), {.target = "sm_90"}).backend, "native");
  for (const char* backend : {"cublaslt", "cudnn"}) {
    EXPECT_THAT([&] { only_step(linear(16, 64), {.target = "sm_90", .backend = backend}); },
                testing::ThrowsMessage<Error>(HasSubstr("is not batch invariant")));
  }
}

TEST(BatchInvariance, PortableKeepsOneTile) {
  EXPECT_THAT(kernels_of(4096, {.target = "sm_90"}, DType::F32), testing::ElementsAre("portable 64x64"));
  // A lone row has no pitch that could be misaligned.
  EXPECT_THAT(kernels_of(4100, {.target = "sm_90"}), testing::ElementsAre("portable 64x64"));
}

TEST(BatchInvariance, MmaKeepsItsStagesAndTeamsAlongK) {
  const std::set<std::string> kernels = kernels_of(4096, {.target = "a100"});
  EXPECT_GT(kernels.size(), 1);
  EXPECT_THAT(kernels, testing::Each(testing::MatchesRegex("mma .*x64 warps=.x.x4 residents=. split=1 .*")));
}

TEST(BatchInvariance, HopperKeepsItsSplitOfK) {
  EXPECT_THAT(kernels_of(14336, {.target = "sm_90"}), testing::Each(HasSubstr(" split=2 ")));
}

/// `tiled` would add a head's squares in another order, and so would a map.
TEST(BatchInvariance, ANormOfHeadsStaysInTheEpilogueOfStreamed) {
  using enum DType;
  for (const int64_t head : {128, 256}) {
    for (const int64_t m : {8, 64, 2048}) {
      constexpr int64_t kN = 12288, kK = 1024;
      Graph graph;
      const QuantizedValue x{graph.parameter({E4M3, {m, kK}}), graph.parameter({F32, {m, 1}})};
      const QuantizedWeights weights{graph.parameter({S4, {kN, kK}}), graph.parameter({BF16, {kN, kK / 128}})};
      graph.output(rms_norm(reshape(fusemm::linear(x, weights, {.result_type = F32}), {m, kN / head, head})));
      const auto steps = explain(graph, {.target = "sm_90", .constants = {2, 3}, .batch_invariant = true}).steps;
      EXPECT_THAT(steps.back().kernel, testing::StartsWith("streamed")) << m << " tokens, heads of " << head;
    }
  }
}

TEST(BatchInvariance, AttentionKeepsItsTile) {
  for (const int64_t group : {4, 32}) {
    std::set<std::string> tiles;
    for (const auto& [requests, capacity] : {std::pair{1, 128}, {1, 32768}, {7, 1024}, {256, 4096}}) {
      Graph graph;
      const Value query = graph.parameter({DType::BF16, {requests, 4 * group, 128}});
      const Value keys = graph.parameter({DType::BF16, {requests, capacity, 4, 128}});
      graph.output(decode_attention(query, keys, graph.parameter(keys.type())));
      const std::string kernel = only_step(graph, {.target = "sm_90"}).kernel;
      tiles.insert(kernel.substr(0, kernel.find(" blocks=")));
    }
    EXPECT_THAT(tiles, SizeIs(1));
  }
}

}  // namespace
}  // namespace fusemm
