#include <algorithm>
#include <cmath>

#include "cli/commands.h"
#include "cli/inputs.h"
#include "cli/terminal.h"
#include "eval/unspecified.h"
#include "fusemm/evaluate.h"
#include "fusemm/files.h"
#include "fusemm/program.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

constexpr std::int64_t kValuesShown = 4;

std::string summary_of(const Tensor& tensor) {
  const std::int64_t count = tensor.type().elements();
  if (count == 0) return "empty";
  std::vector<std::string> first;
  for (std::int64_t i = 0; i < std::min(count, kValuesShown); ++i) first.push_back(format("{:g}", tensor.at(i)));
  if (count <= kValuesShown) return join(first);

  double low = NAN, high = NAN;
  std::int64_t nans = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const double value = tensor.at(i);
    low = std::fmin(low, value);
    high = std::fmax(high, value);
    nans += std::isnan(value) ? 1 : 0;
  }
  return format("{}, ... (from {:g} to {:g}{})", join(first), low, high, nans > 0 ? format("; {} NaN", nans) : "");
}

void print_summary(const Program& program, std::span<const Tensor> outputs, bool random) {
  const Explanation& explanation = program.explanation();
  print(format("Ran {} on the {} in {}{}", explanation.name, explanation.card,
               counted(explanation.steps.size(), "step"), random ? ", with random inputs" : ""));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    print(format("  out{}  {}  {}", i, to_string(outputs[i].type()), summary_of(outputs[i])));
  }
}

void check(std::span<const Tensor> outputs, std::span<const Tensor> expected, bool quiet) {
  std::string failure;
  if (!quiet) print("Against the oracle");
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Comparison comparison = compare(outputs[i], expected[i]);
    const double tolerance = default_tolerance(outputs[i].type().dtype);
    const bool holds = comparison.within(tolerance);
    if (!quiet) {
      print(format("  out{}  relative error {:.1e}, tolerance {:g}: {}", i, comparison.relative_error, tolerance,
                   holds ? "ok" : "WRONG"));
    }
    if (!holds && failure.empty()) failure = format("out{} differs from the oracle: {}", i, to_string(comparison));
  }
  if (!failure.empty()) throw Error(failure);
}

}  // namespace

void run_command(const Arguments& arguments) {
  const Graph graph = Graph::read(arguments.program);
  const bool random = arguments.inputs.empty();
  const std::vector<Tensor> inputs = random ? random_inputs(graph) : read_inputs(arguments.inputs, graph);
  const Program program = compile(graph, arguments.options);
  warn(program.explanation().warnings);
  std::vector<Tensor> outputs = program.run(inputs);

  const bool quiet = arguments.output == "/dev/stdout";
  if (!quiet) print_summary(program, outputs, random);
  if (arguments.check) {
    std::vector<Tensor> specified = outputs;
    eval::overwrite_unspecified(ir_of(graph), inputs, specified);
    check(specified, evaluate(graph, inputs), quiet);
  }
  if (arguments.output.empty()) return;
  std::map<std::string, Tensor> named;
  for (std::size_t i = 0; i < outputs.size(); ++i) named.emplace(format("out{}", i), std::move(outputs[i]));
  save_tensors(arguments.output, named);
}

}  // namespace fusemm::cli
