#include "tests/support/reference.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "eval/evaluate.h"
#include "fusemm/evaluate.h"
#include "fusemm/program.h"
#include "host/memory.h"
#include "ir/dtype.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "support/parallel.h"
#include "support/text.h"
#include "tests/support/expected.h"
#include "tests/support/guarded.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using Bytes = std::vector<std::byte>;

// The first is NaN in every float type. The second gives away an integer that was never written.
constexpr std::byte kPoison{0xff};
constexpr std::byte kOtherPoison{0x5a};

Bytes image_of(const BufferSpec& spec, const Tensor& tensor, std::byte padding) {
  Bytes image(spec.bytes, padding);
  host::write_memory(tensor, spec.layout, image);
  return image;
}

void check_same(const Bytes& got, const Bytes& want, const std::string& what) {
  if (got != want) fail("{} was written at byte {}", what, std::ranges::mismatch(got, want).in1 - got.begin());
}

Tensor read_output(const BufferSpec& spec, const GuardedBuffer& buffer, std::byte padding, const std::string& name) {
  const Bytes bytes = buffer.read(name);
  Tensor tensor = host::from_memory(spec.type, spec.layout, bytes);
  Bytes image = image_of(spec, tensor, padding);
  // A spare last nibble is nobody's.
  if (ir::is_int4(spec.type.dtype) && ir::span_elements(spec.type.shape, spec.layout.strides) % 2 != 0) {
    image.back() = bytes.back();
  }
  check_same(bytes, image, "the padding of " + name);
  return tensor;
}

// One program with its buffers. Anything amiss throws an Error.
class Bench {
 public:
  Bench(const Program& program, std::span<const Tensor> inputs)
      : program_(program),
        workspace_(program.device(), program.workspace_bytes()),
        state_(program.device(), program.state_bytes()) {
    for (const BufferSpec& spec : program.parameters()) {
      images_.push_back(image_of(spec, inputs[images_.size()], kPoison));
      inputs_.emplace_back(program.device(), spec.bytes, spec.layout.alignment).write(images_.back());
      input_pointers_.push_back(inputs_.back().data());
    }
    for (const BufferSpec& spec : program.results()) {
      output_pointers_.push_back(outputs_.emplace_back(program.device(), spec.bytes, spec.layout.alignment).data());
    }
    state_.fill(std::byte{0});
    weights_ = program.pack(input_pointers_);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (!program.parameters()[i].constant) continue;
      std::ranges::fill(images_[i], kPoison);
      inputs_[i].write(images_[i]);
    }
  }

  std::vector<Tensor> run(std::byte poison, std::optional<int64_t> tokens = {}) {
    for (GuardedBuffer& output : outputs_) output.fill(poison);
    workspace_.fill(poison);
    program_.run(input_pointers_, output_pointers_,
                 {.weights = weights_,
                  .workspace = workspace_.data(),
                  .workspace_bytes = program_.workspace_bytes(),
                  .state = state_.data(),
                  .state_bytes = program_.state_bytes(),
                  .tokens = tokens});
    if (program_.device() == Device::Cuda) cuda::synchronize(nullptr);

    workspace_.read("the workspace");
    check_same(state_.read("the state"), Bytes(program_.state_bytes()), "the state, which must be left zero,");
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      check_same(inputs_[i].read(format("arg{}", i)), images_[i], format("arg{}", i));
    }
    std::vector<Tensor> results;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      results.push_back(read_output(program_.results()[i], outputs_[i], poison, format("out{}", i)));
    }
    return results;
  }

  void check_fewer_tokens(const std::vector<Tensor>& whole) {
    const int64_t all = program_.tokens(), tokens = all * 2 / 3;
    if (tokens == 0) return;
    const std::vector<Tensor> results = run(kPoison, tokens);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const BufferSpec& spec = program_.results()[i];
      if (!spec.by_token) continue;
      Tensor expected = host::from_memory(spec.type, spec.layout, Bytes(spec.bytes, kPoison));
      std::ranges::copy(whole[i].bytes().first(whole[i].bytes().size() / all * tokens), expected.bytes().begin());
      if (results[i] != expected)
        fail("out{} differs for {} of {} tokens: {}", i, tokens, all, to_string(compare(results[i], expected)));
    }
  }

 private:
  const Program& program_;
  std::vector<Bytes> images_;
  std::vector<GuardedBuffer> inputs_, outputs_;
  std::vector<const void*> input_pointers_;
  std::vector<void*> output_pointers_;
  GuardedBuffer workspace_, state_;
  PackedWeights weights_;
};

// A GPU that has faulted fails everything after, so runs take turns and only the first failure is told in full.
class Turns {
 public:
  std::array<std::vector<Tensor>, 2> run_twice(const Case& each, const Program& program,
                                               std::span<const Tensor> inputs) {
    const std::scoped_lock lock(mutex_);
    if (culprit_) fail("not run, because the GPU faulted in '{}'", *culprit_);
    try {
      Bench bench(program, inputs);
      std::array runs{bench.run(kPoison), bench.run(kOtherPoison)};
      if (each.tries_fewer_tokens) bench.check_fewer_tokens(runs[0]);
      return runs;
    } catch (const Error&) {
      if (program.device() == Device::Cuda && error_of([] { cuda::synchronize(nullptr); }) != "no error")
        culprit_ = each.name;
      throw;
    }
  }

 private:
  std::mutex mutex_;
  std::optional<std::string> culprit_;
};

std::string steps_of(const Explanation& explanation) {
  std::string text;
  const auto add = [&](std::string_view when, const Explanation::Step& step) {
    text += format("\n  {} {} {}x{}x{}x{} by {} {} {}", when, step.kind, step.batch, step.m, step.n, step.k,
                   step.backend, step.kernel, step.operands);
  };
  for (const Explanation::Step& step : explanation.prepare) add("prepare", step);
  for (const Explanation::Step& step : explanation.steps) add("run", step);
  return text;
}

struct Reference {
  std::once_flag computed;
  std::vector<Tensor> inputs;
  std::vector<Expected> expected;
};

void check(const Case& each, const Program& program, Reference& reference, Turns& turns) {
  auto& inputs = reference.inputs;
  auto& expected = reference.expected;
  std::call_once(reference.computed, [&] {
    inputs = each.inputs.empty() ? random_inputs(each.graph) : each.inputs;
    expected = expected_results(each.graph, inputs, program.device(), each.options.precision);
  });
  auto [first, second] = turns.run_twice(each, program, inputs);
  for (auto* outputs : {&first, &second}) eval::overwrite_unspecified(ir_of(each.graph), inputs, *outputs);
  if (const auto result = matches(first, expected); !result) fail("{}", result.message());
  for (std::size_t i = 0; i < first.size(); ++i) {
    if (first[i] != second[i]) fail("a second run changed out{}: {}", i, to_string(compare(second[i], first[i])));
  }
  const auto steps = std::ssize(program.explanation().steps);
  if (steps > each.most_steps.value_or(steps)) fail("{} steps, but at most {} are allowed", steps, *each.most_steps);
}

// Empty if the case holds.
std::string complaint_about(const Case& each, Reference& reference, Turns& turns) {
  std::string steps;
  try {
    Options options = each.options;
    options.use_tuning_records = false;
    const Program program = compile(each.graph, options);
    steps = steps_of(program.explanation());
    check(each, program, reference, turns);
    return "";
  } catch (const Error& error) {
    return format("{}{}{}{}", each.name, each.name.empty() ? "" : ": ", error.what(), steps);
  }
}

}  // namespace

void expect_matches_reference(const Graph& graph, const Options& options, std::vector<Tensor> inputs) {
  expect_all_match_reference({{.graph = graph, .options = options, .inputs = std::move(inputs)}});
}

void expect_all_match_reference(const std::vector<Case>& cases) {
  EXPECT_FALSE(cases.empty());
  Turns turns;
  std::vector<std::string> complaints(cases.size());
  std::map<std::string, Reference> shared;
  for (const Case& each : cases) shared[each.reference_key];
  parallel_for(std::ssize(cases), 1, [&](int64_t i, int64_t /*end*/) {
    Reference own;
    complaints[i] =
        complaint_about(cases[i], cases[i].reference_key.empty() ? own : shared.at(cases[i].reference_key), turns);
  });
  for (const std::string& complaint : complaints) {
    if (!complaint.empty()) ADD_FAILURE() << complaint;
  }
}

}  // namespace fusemm::test
