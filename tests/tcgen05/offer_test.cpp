// When the tcgen05 kernel is chosen, and what it compiles to. None of this needs a GPU.

#include <gmock/gmock.h>

#include "compiler/choice.h"
#include "compiler/fusion_options.h"
#include "compiler/platform.h"
#include "fusemm/explain.h"
#include "fusemm/program.h"
#include "ir/public.h"
#include "passes/fuse.h"
#include "passes/simplify/simplify.h"
#include "support/parallel.h"
#include "support/text.h"
#include "tests/attention/problems.h"
#include "tests/support/disassembly.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"
#include "tests/tcgen05/modelled.h"

namespace fusemm::tcgen05_test {
namespace {

using attention_test::Problem;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using enum DType;

Graph paged(DType cache = BF16) {
  return graph_of(Problem{.cache = cache, .group = 128, .lengths = {4096}, .page_size = 64});
}

Explanation::Step step_of(const Graph& graph, const char* target, const std::string& kernel) {
  return explain(graph, {.target = target, .kernel = kernel}).steps.at(0);
}

std::string refusal_of(const Graph& graph, const char* target) {
  return test::error_of([&] { step_of(graph, target, "attention tcgen05"); });
}

TEST(Tcgen05, IsChosenOnlyByItsName) {
  for (const char* target : {"sm_100", "sm_103"}) {
    for (const char* kernel : {"", "attention", "attention "})
      EXPECT_THAT(step_of(paged(), target, kernel).kernel, Not(HasSubstr("tcgen05"))) << kernel;
    for (const char* kernel : {"attention tcgen05", "attention tcgen05 queries=64", "attention tcgen05 queries=128"}) {
      const Explanation::Step step = step_of(paged(), target, kernel);
      EXPECT_THAT(step.kernel, StartsWith(kernel));
      EXPECT_THAT(step.caveat, HasSubstr("only on a model"));
    }
  }
}

TEST(Tcgen05, IsNotChosenByATuningRecord) {
  const plan::Target target = plan::target_named("sm_100");
  const plan::Plan plan = passes::fuse(passes::simplify(ir_of(paged())), compiler::fusion_options(target, {}));
  std::vector<plan::BufferId> ids;
  const compiler::Task task = compiler::isolate(plan.steps.back(), plan, ids);
  const compiler::Record record{"native", step_of(paged(), "sm_100", "attention tcgen05").kernel};
  for (const std::string_view kernel : {"", "attention tcgen05"}) {
    compiler::Choice choice(task, target, compiler::backends_for(target, {}), kernel, {});
    choice.prefer(record);
    EXPECT_EQ(choice.is_tuned(), !kernel.empty());
    EXPECT_EQ(choice.best().candidate.kernel == record.kernel, !kernel.empty());
  }
}

TEST(Tcgen05, SaysWhyItCannotRun) {
  EXPECT_THAT(refusal_of(paged(), "sm_90"), HasSubstr("tcgen05 needs sm_100 or sm_103, not sm_90"));
  EXPECT_THAT(refusal_of(paged(), "sm_120"), HasSubstr("not sm_120"));
  EXPECT_THAT(refusal_of(graph_of(Problem{.head_size = 320, .lengths = {100}}), "sm_100"),
              HasSubstr("head size is 320, but above 256 tcgen05 takes only multiples of 128"));
}

TEST(Tcgen05, CompilesToTensorMemoryInstructionsWithoutSpills) {
  SKIP_WITHOUT_NVRTC();
  std::vector<std::tuple<const char*, Graph, int>> forms;
  for (const char* target : {"sm_100", "sm_103"}) {
    for (const int m : {64, 128}) {
      for (const DType cache : {BF16, E4M3}) forms.emplace_back(target, paged(cache), m);
    }
    forms.emplace_back(target, graph_of(attention_test::latent_caches()[1]), 64);
  }
  parallel_for(std::ssize(forms), 1, [&](int64_t i, int64_t) {
    const auto& [target, graph, m] = forms[i];
    const CompiledKernel kernel =
        precompile(graph, {.target = target, .kernel = format("attention tcgen05 queries={}", m)}).at(0);
    SCOPED_TRACE(format("{} for {}", kernel.kernel, target));
    EXPECT_THAT(kernel.log, HasSubstr(format("'{}a'", target)));
    EXPECT_THAT(kernel.log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
    const std::string code = test::disassembly_of(kernel.cubin);
    for (const char* instruction :
         {"UTCATOMSWS", "UTCHMMA gdesc", "UTCHMMA tmem", "UTCBAR", m == 64 ? "LDTM.16dp32bit" : "LDTM.x16", "STTM"})
      EXPECT_NE(code.find(instruction), std::string::npos) << instruction;
    EXPECT_EQ(code.find(" HMMA"), std::string::npos);
  });
}

TEST(Tcgen05, CompilesWithTheModel) {
  SKIP_WITHOUT_NVRTC();
  const Modelled modelled;
  EXPECT_THAT(precompile(paged(), {.target = "sm_100", .kernel = "attention tcgen05"}).at(0).log,
              Not(HasSubstr("sm_100")));
}

}  // namespace
}  // namespace fusemm::tcgen05_test
