#include <algorithm>
#include <cmath>

#include "cli/commands.h"
#include "cli/inputs.h"
#include "cli/terminal.h"
#include "eval/check.h"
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

std::string_view outcome_of(const eval::Verdict& verdict) {
  if (verdict.is_excused) return "ok, as the program's own roundings to 16 bits make that much difference";
  return verdict.holds() ? "ok" : "WRONG";
}

void report(std::span<const eval::Verdict> verdicts, bool quiet) {
  std::string failure;
  if (!quiet) print("Against the reference");
  for (std::size_t i = 0; i < verdicts.size(); ++i) {
    const eval::Verdict& verdict = verdicts[i];
    if (!quiet) {
      print(format("  out{}  relative error {:.1e}, tolerance {:g}: {}", i, verdict.comparison.relative_error,
                   verdict.tolerance, outcome_of(verdict)));
    }
    if (verdict.holds() || !failure.empty()) continue;
    failure = format("out{} differs from the reference: {}", i, to_string(verdict.comparison));
  }
  if (!failure.empty()) throw Error(failure);
}

}  // namespace

void run_command(const Arguments& arguments) {
  const Graph graph = Graph::read(arguments.program);
  const bool random = arguments.inputs.empty();
  const std::vector<Tensor> inputs = random ? random_inputs(graph) : read_inputs(arguments.inputs, graph);
  const Program program = compile(graph, arguments.options);
  warn(program.explanation(), arguments.options);
  std::vector<Tensor> outputs = program.run(inputs);

  const bool quiet = arguments.output == "/dev/stdout";
  if (!quiet) print_summary(program, outputs, random);
  if (arguments.check) report(eval::Checker(ir_of(graph), inputs).judge(outputs), quiet);
  if (arguments.output.empty()) return;
  std::map<std::string, Tensor> named;
  for (std::size_t i = 0; i < outputs.size(); ++i) named.emplace(format("out{}", i), std::move(outputs[i]));
  save_tensors(arguments.output, named);
}

}  // namespace fusemm::cli
