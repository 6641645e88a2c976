#include "tests/random/programs.h"

#include <algorithm>
#include <map>

#include "ir/public.h"
#include "support/text.h"
#include "tests/attention/problems.h"
#include "tests/experts/routed_layers.h"
#include "tests/random/generators.h"
#include "tests/support/seeds.h"

namespace fusemm::test {
namespace {

enum class Kind : std::uint8_t { Layer, Graph, Flow, Experts, Attention };

Kind kind_of(const Draw& draw) {
  using enum Kind;
  constexpr std::array kTurns{Layer, Attention, Layer, Graph, Layer, Experts, Layer, Attention, Layer, Flow, Layer};
  return kTurns[draw.form % kTurns.size()];
}

Case random_experts(const Draw& draw) {
  Dice form(draw.form);
  experts_test::RoutedSpec spec = experts_test::random_routed_spec(form, /*is_large=*/true);
  spec.tokens -= Dice(draw.variant).below(ceil_div(spec.tokens, 2));
  if (spec.width > 384) std::tie(spec.experts, spec.inner) = std::pair(6, 128);  // The reference is slow on weights.
  spec.inner = std::min<int64_t>(spec.inner, 256);
  return routed_case(spec, {});
}

Case random_attention(const Draw& draw) {
  attention_test::Problem problem = attention_test::random_problem(static_cast<int>(draw.form));
  Dice dice(draw.variant);
  for (double& length : problem.lengths) length = static_cast<double>(dice.below(dice.pick({3, 200, 200, 2000})));
  problem.lengths[0] += 1;
  if (problem.window != 0) problem.window = 1 + dice.below(400);
  return case_of(problem);
}

Case drawn(const Draw& draw) {
  switch (kind_of(draw)) {
    case Kind::Layer: return random_layer(draw);
    case Kind::Graph: return {.graph = graph_from(random_graph(draw.variant))};
    case Kind::Flow: return random_flow(draw);
    case Kind::Experts: return random_experts(draw);
    case Kind::Attention: return random_attention(draw);
  }
  fail("unknown kind");
}

/// The first job whose kernel `Options::kernel` can force.
const compiler::Job* main_job(const compiler::Lowering& lowering) {
  const auto found = std::ranges::find_if(lowering.jobs, [](const compiler::Job& job) {
    return job.task.matmul() != nullptr || job.task.attention() != nullptr;
  });
  return found == lowering.jobs.end() ? nullptr : &*found;
}

/// The form picks the source, and the variant picks how it is launched. The least hash wins, so that a form keeps its
/// source where other token counts are offered other kernels beside it.
std::string any_kernel(const compiler::Job& job, const Draw& draw) {
  std::vector<compiler::Contender> offered = job.choice.contenders();
  // Few sizes are offered stream-K, and then as one way among many.
  const auto lacks_stream_k = [](const auto& each) {
    return each.candidate.kernel.find("stream-k") == std::string::npos;
  };
  if (draw.variant % 4 != 0 && !std::ranges::all_of(offered, lacks_stream_k)) std::erase_if(offered, lacks_stream_k);
  std::map<std::size_t, std::vector<std::string>> by_hash;
  for (const auto& [backend, candidate] : offered)
    by_hash[std::hash<std::string>()(format("{}{}", draw.form, candidate.source().text))].push_back(candidate.kernel);
  return Dice(draw.variant).pick(by_hash.begin()->second);
}

/// The cost model has a say only where several matmuls do not all take the kernel that was picked for the first.
Case with_any_kernel(Case each, const Draw& draw) {
  std::vector<std::string> names{"tiled", "streamed", "mma", "portable"};
  std::ranges::rotate(names, names.begin() + Dice(~draw.form).pick({0, 0, 0, 1, 1, 1, 2, 2, 3}));
  std::ranges::stable_partition(names.begin() + 1, names.end(), [](const auto& name) { return name != "portable"; });
  if (kind_of(draw) == Kind::Attention) names = {"attention"};
  for (const std::string& name : names) {
    each.options.kernel = name;
    const std::optional<compiler::Lowering> lowering = lowering_of(each);
    if (!lowering) continue;
    if (const compiler::Job* job = main_job(*lowering)) each.options.kernel = any_kernel(*job, draw);
    if (!lowering_of(each)) each.options.kernel = name;
    return each;
  }
  each.options.kernel = "";
  return each;
}

std::vector<std::string> libraries_for(const Draw& draw) {
  if (kind_of(draw) != Kind::Layer && kind_of(draw) != Kind::Graph) return {};
  if (draw.variant % kSeedsPerForm != 0) return {"cublaslt"};  // Each plan of cuDNN's takes seconds.
  return {"cublaslt", "cudnn"};
}

}  // namespace

bool is_refusal(std::string_view message) { return message.starts_with("cannot run the matmul"); }

std::optional<compiler::Lowering> lowering_of(const Case& each) {
  try {
    return compiler::lower(ir_of(each.graph), each.options, compiler::platform_to_plan_for(each.options));
  } catch (const Error& error) {
    if (!is_refusal(error.what())) throw;
    return std::nullopt;
  }
}

std::vector<Case> programs_of(int seed, const std::string& target) {
  const Draw draw{static_cast<std::uint64_t>(seed / kSeedsPerForm), static_cast<std::uint64_t>(seed), true};
  Case each = drawn(draw);
  each.name = each.reference_key = format("seed {}", seed);
  each.tries_fewer_tokens = true;
  each.options = {.target = target, .constants = each.options.constants, .use_tuning_records = false};

  Case native = each;
  native.options.backend = "native";
  native.options.batch_invariant = draw.form % 7 == 6;
  std::vector cases{with_any_kernel(native, draw)};
  for (const std::string& library : libraries_for(draw)) {
    each.options.backend = library;
    if (const auto lowering = lowering_of(each); lowering && main_job(*lowering) != nullptr) cases.push_back(each);
  }
  return cases;
}

}  // namespace fusemm::test
