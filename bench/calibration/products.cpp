#include "bench/calibration/products.h"

#include <iostream>
#include <map>

#include "backends/native/hopper/source.h"
#include "cuda/jit.h"
#include "ir/public.h"
#include "passes/fuse.h"
#include "support/parallel.h"
#include "support/text.h"

namespace fusemm::bench {

namespace hopper = native::hopper;

std::vector<Product> products_of(const std::string& suite) {
  const plan::Target target = plan::target_named("sm_90");
  std::vector<Product> products;
  for (const Case& item : select_cases({.suite = suite}).cases) {
    const Graph graph = item.family->graph(item.size);
    const plan::Plan plan =
        passes::fuse(passes::simplify(ir_of(graph)), {.target = target, .constants = item.family->constants()});
    for (std::size_t step = 0; step < plan.steps.size(); ++step) {
      std::vector<plan::BufferId> ids;
      const compiler::Task task = compiler::isolate(plan.steps[step], plan, ids);
      if (task.matmul() == nullptr) continue;
      const auto described = hopper::describe(*task.matmul(), {task.step, task.buffers, target});
      const std::string name = format("{},{},{}", item.family->name, item.name(), step);
      if (const auto* refusal = std::get_if<std::string>(&described)) fail("{}: {}", name, *refusal);
      const auto& problem = std::get<hopper::Problem>(described);
      products.push_back({name, task, problem, hopper::ranked_options(problem)});
      if (problem.groups) products.back().counts = item.family->inputs(item.size).back().values;
    }
  }
  return products;
}

void shortlist(std::vector<Product>& products, int most, double slack) {
  for (Product& product : products) {
    const double limit = slack * product.options.front().us;
    std::erase_if(product.options, [&](const hopper::Option& option) { return option.us > limit; });
    product.options.resize(std::min<std::size_t>(product.options.size(), most));
  }
}

void compile_options(const std::vector<Product>& products) {
  struct Kernel {
    std::string name;
    plan::KernelSource source;
  };
  std::map<std::string, int> seen;
  std::vector<Kernel> kernels;
  for (const Product& product : products) {
    for (const auto& [config, layout, us, serves_bucket] : product.options) {
      const plan::KernelSource source = generate(product.problem, config, layout);
      if (seen[source.text]++ == 0) kernels.push_back({product.name + "," + name_of(config, layout), source});
    }
  }
  std::cerr << format("{} kernels\n", kernels.size());
  parallel_for(std::ssize(kernels), 1, [&](int64_t i, int64_t) {
    const std::string log = cuda::compile(kernels[i].source, products[0].problem.target)->log;
    const std::size_t spills = log.find("bytes stack frame");
    if (log.find(" 0 bytes spill stores") == std::string::npos || log.find("C75") != std::string::npos) {
      std::cerr << format("{} spills or is serialized: {}\n", kernels[i].name, log.substr(spills + 19, 24));
    }
  });
}

}  // namespace fusemm::bench
