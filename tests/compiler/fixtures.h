#pragma once

#include <gmock/gmock.h>

#include <optional>
#include <string>
#include <vector>

#include "compiler/platform.h"
#include "fusemm/error.h"
#include "fusemm/graph.h"
#include "fusemm/program.h"
#include "tests/support/gpu.h"

namespace fusemm::compiler {

/// x[M,K] times w[N,K].
Value project(const Value& x, const Value& w, Precision precision = Precision::Precise);

/// relu(x times w, plus a bias) in bf16. Its parameters are x, w and the bias.
Graph dense_layer(int64_t m, int64_t n, int64_t k, const Layout& x_layout = {}, const Layout& out_layout = {});
/// FP8 x and w, two scales, ReLU, amax and an FP8 result. The weight is [K,N], so packing it takes a step.
Graph fp8_layer(int64_t m, int64_t n, int64_t k);
/// `layers` matmuls of width 64, each with a weight of its own. Parameter 0 is the input.
Graph chain(int64_t m, int layers);
/// A matmul, then a softmax, which no epilogue takes.
Graph softmax_layer(int64_t m, int64_t n, int64_t k);

std::vector<Tensor> random_inputs(const Graph& graph);
/// Compares with the reference.
void expect_right(const Graph& graph, std::span<const Tensor> inputs, std::span<const Tensor> outputs);

/// The CPU, with back ends of a test's own making.
Platform cpu_with(std::vector<Backend> backends);
/// The CPU back end's candidate under another name and estimate.
plan::Candidate renamed(const plan::Request& request, std::string kernel, double estimated_us);

inline auto FailsWith(const std::string& part) { return testing::ThrowsMessage<Error>(testing::HasSubstr(part)); }

/// Points FUSEMM_TUNING_FILE into a folder of its own while it lives.
class PrivateTuningFile {
 public:
  PrivateTuningFile();
  PrivateTuningFile(const PrivateTuningFile&) = delete;
  PrivateTuningFile& operator=(const PrivateTuningFile&) = delete;
  ~PrivateTuningFile();

  const std::string& folder() const { return folder_; }
  std::string path() const { return folder_ + "/tuning.json"; }

 private:
  std::string folder_;
  std::optional<std::string> earlier_;
};

}  // namespace fusemm::compiler
