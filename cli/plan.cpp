// The commands that plan a program without running it.

#include <filesystem>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "cuda/device.h"
#include "cuda/info.h"
#include "fusemm/explain.h"
#include "fusemm/graph.h"
#include "fusemm/program.h"
#include "support/files.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

/// Someone who plans without a GPU wants to see what a GPU would do.
Options with_target(Options options) {
  if (options.target.empty() && options.backend != "cpu" && cuda::unavailable_reason()) options.target = "sm_90";
  return options;
}

void dump(const std::string& folder, std::span<const CompiledKernel> kernels) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("cannot create the folder {}: {}", folder, error.message());
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    const std::string stem = format("{}/{}_{}", folder, i, kernels[i].name);
    write_file_atomically(stem + ".cu", kernels[i].source);
    write_file_atomically(stem + ".cubin", kernels[i].cubin);
    write_file_atomically(stem + ".log", kernels[i].log);
  }
}

}  // namespace

void explain_command(const Arguments& arguments) {
  const Explanation explanation = explain(Graph::read(arguments.program), with_target(arguments.options));
  warn(explanation, arguments.options);
  if (arguments.json) return print(explanation.json());
  print(arguments.dot ? explanation.dot() : explanation.text());
}

void compile_command(const Arguments& arguments) {
  const Graph graph = Graph::read(arguments.program);
  const Options options = with_target(arguments.options);
  const Explanation explanation = explain(graph, options);
  warn(explanation, arguments.options);
  const std::vector<CompiledKernel> kernels = precompile(graph, options, show_progress);
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    print(format("{:>3}  {:<8}  {}", i, kernels[i].cached ? "cached" : "compiled", kernels[i].kernel));
  }
  if (!arguments.dump.empty()) dump(arguments.dump, kernels);
  print(format("{} for {}{}", counted(kernels.size(), "kernel"), explanation.target,
               arguments.dump.empty() ? "" : ", dumped in " + arguments.dump));
  if (const auto problem = cuda::kernel_cache_problem(); problem && !kernels.empty()) {
    complain("warning: no kernels are kept: " + *problem);
  }
}

}  // namespace fusemm::cli
