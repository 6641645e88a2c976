#include "bench/calibration/matmuls.h"

#include <iostream>
#include <map>

#include "compiler/fusion_options.h"
#include "cuda/jit.h"
#include "ir/public.h"
#include "passes/fuse.h"
#include "passes/simplify/simplify.h"
#include "support/parallel.h"
#include "support/text.h"

namespace fusemm::bench {

namespace sm90 = native::sm90;

std::vector<Subject> matmuls_of(const std::string& suite) {
  const plan::Target target = plan::target_named("sm_90");
  std::vector<Subject> subjects;
  for (const Case& item : select_cases({.suite = suite}).cases) {
    const Graph graph = item.family->graph(item.size);
    const plan::Plan plan = passes::fuse(passes::simplify(ir_of(graph)),
                                         compiler::fusion_options(target, {.constants = item.family->constants()}));
    for (std::size_t step = 0; step < plan.steps.size(); ++step) {
      std::vector<plan::BufferId> ids;
      const compiler::Task task = compiler::isolate(plan.steps[step], plan, ids);
      if (task.matmul() == nullptr) continue;
      const auto described = sm90::describe(*task.matmul(), {task.step, task.buffers, target});
      const std::string name = format("{},{},{}", item.family->name, item.name(), step);
      if (const auto* refusal = std::get_if<std::string>(&described)) fail("{}: {}", name, *refusal);
      const auto& problem = std::get<sm90::Problem>(described);
      subjects.push_back({name, task, problem, native::ranked_options(problem)});
      if (problem.expert_rows) subjects.back().counts = item.family->inputs(item.size).back().values;
    }
  }
  return subjects;
}

void shortlist(std::vector<Subject>& subjects, int most, double slack) {
  for (Subject& subject : subjects) {
    const double limit = slack * subject.options.front().us;
    std::erase_if(subject.options, [&](const sm90::Option& option) { return option.us > limit; });
    subject.options.resize(std::min<std::size_t>(subject.options.size(), most));
  }
}

void compile_options(const std::vector<Subject>& subjects) {
  struct Kernel {
    std::string name;
    plan::KernelSource source;
  };
  std::map<std::string, int> seen;
  std::vector<Kernel> kernels;
  for (const Subject& subject : subjects) {
    for (const auto& [config, layout, us, serves_bucket] : subject.options) {
      const plan::KernelSource source = generate(subject.problem, config, layout);
      if (seen[source.text]++ == 0) kernels.push_back({subject.name + "," + name_of(config, layout), source});
    }
  }
  std::cerr << format("{} kernels\n", kernels.size());
  parallel_for(std::ssize(kernels), 1, [&](int64_t i, int64_t) {
    const std::string log = cuda::compile(kernels[i].source, subjects[0].problem.target)->log;
    const std::size_t spills = log.find("bytes stack frame");
    if (log.find(" 0 bytes spill stores") == std::string::npos || log.find("C75") != std::string::npos) {
      std::cerr << format("{} spills or is serialized: {}\n", kernels[i].name, log.substr(spills + 19, 24));
    }
  });
}

}  // namespace fusemm::bench
