#include "tests/support/vendor.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <future>

#include "cuda/device.h"
#include "cuda/stream.h"
#include "fusemm/program.h"
#include "support/text.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

/// A program's buffers on the device, with results that hold large positive numbers.
class DeviceRun {
 public:
  DeviceRun(const Program& program, const std::vector<Tensor>& inputs) : program_(program), workspace_(program) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const BufferSpec& spec = program.parameters()[i];
      void* address = buffers_.emplace_back(spec.bytes).data();
      cuda::upload(address, spec.encode(inputs[i]));
      inputs_.push_back(address);
    }
    for (const BufferSpec& spec : program.results()) {
      outputs_.push_back(buffers_.emplace_back(spec.bytes).data());
      cuda::fill(outputs_.back(), std::byte{0x7e}, spec.bytes);
    }
  }

  void enqueue(void* stream) const { program_.run(inputs_, outputs_, workspace_.context(stream)); }

  std::vector<Tensor> results(void* stream) const {
    cuda::synchronize(stream);
    std::vector<Tensor> tensors;
    for (const BufferSpec& spec : program_.results()) {
      std::vector<std::byte> bytes(spec.bytes);
      cuda::download(bytes, outputs_[tensors.size()]);
      tensors.push_back(spec.decode(bytes));
    }
    return tensors;
  }

 private:
  Program program_;
  Workspace workspace_;
  std::vector<cuda::DeviceBuffer> buffers_;
  std::vector<const void*> inputs_;
  std::vector<void*> outputs_;
};

}  // namespace

std::string MatmulSpec::name() const {
  return format("{}*{}->{} {}x{}x{} batches {},{} {}{}{}", name_of(a), name_of(b), name_of(sum), m, n, k, a_batch,
                b_batch, transpose_a ? 'T' : 'N', transpose_b ? 'T' : 'N',
                precision == Precision::Highest ? " highest" : "");
}

Graph graph_of(const MatmulSpec& spec, const Epilogue& epilogue) {
  const bool is_batched = std::max(spec.a_batch, spec.b_batch) > 1;
  const auto shape = [&](int64_t batch, int64_t rows, int64_t columns, bool transposed) {
    if (transposed) std::swap(rows, columns);
    return is_batched ? Shape{batch, rows, columns} : Shape{rows, columns};
  };
  Graph graph;
  const Value a = graph.parameter({spec.a, shape(spec.a_batch, spec.m, spec.k, spec.transpose_a)}, spec.a_layout);
  const Value b = graph.parameter({spec.b, shape(spec.b_batch, spec.k, spec.n, spec.transpose_b)});
  const MatmulOptions options{spec.transpose_a, spec.transpose_b, spec.sum, spec.precision};
  const Value sum = is_batched ? batch_matmul(a, b, options) : matmul(a, b, options);
  graph.output(epilogue ? epilogue(graph, sum) : sum, spec.result_layout);
  return graph;
}

std::string offer_of(const std::string& backend, const Graph& graph, const std::string& target) {
  try {
    const Explanation explanation = explain(graph, {.target = target, .backend = backend, .use_tuning_records = false});
    if (explanation.steps.size() != 1) return "several steps:\n" + explanation.text();
    return explanation.steps[0].kernel;
  } catch (const Error& error) {
    return error.what();
  }
}

Case forced_case(const std::string& backend, const std::string& name, const Graph& graph) {
  return {.name = name, .graph = graph, .options = {.device = Device::Cuda, .backend = backend}};
}

Case with_nan(Case each) {
  each.name += " with NaN";
  each.inputs = random_inputs(each.graph);
  each.inputs.at(0).set(0, NAN);
  return each;
}

void expect_epilogue_left_to_a_map(const std::string& backend, const Graph& graph, const std::string& reason) {
  const Explanation forced = explain(graph, {.target = "sm_90", .backend = backend, .use_tuning_records = false});
  EXPECT_EQ(forced.steps.front().backend, backend);
  EXPECT_EQ(forced.steps.back().kind, "map");
  EXPECT_THAT(forced.json(), testing::HasSubstr(reason));
  const Explanation chosen = explain(graph, {.target = "sm_90", .cudnn_fusion_level = 2, .use_tuning_records = false});
  EXPECT_NE(chosen.steps.front().backend, backend);
  EXPECT_THAT(chosen.json(), testing::HasSubstr(reason));
}

void expect_runs_anywhere(const std::string& backend, const Graph& graph) {
  const Program program = compile(graph, {.device = Device::Cuda, .backend = backend, .use_tuning_records = false});
  const std::vector<Tensor> inputs = random_inputs(graph);
  const DeviceRun captured(program, inputs);
  const cuda::CapturedGraph replay([&](void* stream) { captured.enqueue(stream); });
  replay.launch(nullptr);
  const std::vector<Tensor> first = captured.results(nullptr);
  EXPECT_LT(first.at(0).at(0), 1e30) << "the library combined its maximum with what the buffer held";
  EXPECT_TRUE(first == program.run(inputs)) << "a replayed graph and a plain run differ";

  constexpr int kThreads = 4;
  std::vector<std::future<bool>> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    // The buffers and the stream are made here, so that the thread's first call to CUDA is the launch.
    threads.push_back(std::async(std::launch::async, [&, run = DeviceRun(program, inputs), stream = cuda::Stream()] {
      for (int repeat = 0; repeat < 20; ++repeat) run.enqueue(stream.get());
      return run.results(stream.get()) == first;
    }));
  }
  for (auto& thread : threads) EXPECT_TRUE(thread.get()) << "a run on another thread differs";
}

}  // namespace fusemm::test
