#include "backends/native/gemm/common/guests.h"

#include <algorithm>

#include "backends/native/codegen/maxima.h"
#include "backends/native/gemm/common/problem.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::native {

std::optional<Prologue> prologue_of(const plan::Matmul& matmul, const plan::Request& request) {
  const int most_warpgroups = std::max<int>(plan::reach_of(matmul.epilogue) / 64, 3);
  if (!matmul.prologue) return std::nullopt;
  Prologue prologue{matmul.prologue->rows / matmul.m};
  // For each, every warp takes a word or two of kPrologueBytes.
  const int most_reductions = most_warpgroups < 4 ? 4 : 3;
  if (std::ranges::count_if(matmul.prologue->body.values, is_row_reduction) > most_reductions)
    fail("a prologue has at most {} reductions", most_reductions);
  for (int count = 1; count <= most_warpgroups; ++count)
    prologue.by_warpgroups.push_back(generate_guest("prologue", *matmul.prologue, request, 128 * count));
  return prologue;
}

std::optional<Combine> combine_of(const plan::Matmul& matmul, const plan::Request& request) {
  if (!matmul.combine) return std::nullopt;
  Combine combine{matmul.combine->rows};
  for (int count = 1; count <= 3; ++count) {
    try {
      combine.by_warpgroups.emplace_back(generate_guest("combine", *matmul.combine, request, 128 * count, 64 * count));
    } catch (const Error&) {
      combine.by_warpgroups.emplace_back();
    }
  }
  return combine;
}

void Extras::add_guest(std::string_view name, const GuestMap& map, std::string_view header, std::string_view runner) {
  definitions += format("#include \"{}\"\n\n{}", header, map.text);
  parameters += format(",\n    const __grid_constant__ {0}::Arguments {0}_arguments", name);
  arguments += format(",\n      {}", runner);
}

GuestLaunch::GuestLaunch(const GemmProblem& problem, int warpgroups)
    : tokens_(problem.m),
      sm_count_(problem.target.sm_count),
      prologue_state_(problem.direct_epilogue.code.state_bytes),
      combine_state_(problem.combine_state()) {
  if (problem.combine) combine_ = problem.combine->for_warpgroups(warpgroups).arguments;
  if (!problem.prologue) return;
  prologue_ = problem.prologue->for_warpgroups(warpgroups);
  prologue_->text.clear();
  rows_per_token_ = problem.prologue->rows_per_token;
}

void GuestLaunch::bind(const plan::Bindings& bindings, int64_t blocks, Bound& bound) const {
  auto* const state = static_cast<std::byte*>(bindings.state);
  if (prologue_) {
    const int64_t rows = (bindings.rows != 0 ? bindings.rows : tokens_) * rows_per_token_;
    prologue_->arguments.bind({.buffers = bindings.buffers, .state = state + prologue_state_, .rows = rows},
                              bound.arguments[0]);
    const int64_t tiles = prologue_->tiles(rows);
    bound.prologue = {static_cast<unsigned>(tiles), static_cast<unsigned>(std::min({tiles, blocks, sm_count_}))};
  }
  if (combine_)
    combine_->bind({.buffers = bindings.buffers, .state = state + combine_state_}, bound.arguments[prologue_ ? 1 : 0]);
}

}  // namespace fusemm::native
