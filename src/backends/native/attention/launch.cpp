#include "backends/native/attention/launch.h"

#include <algorithm>
#include <numbers>

#include "backends/native/codegen/emitter.h"
#include "backends/native/codegen/scalars.h"
#include "cuda/kernel.h"
#include "kernels/attention/problem.cuh"
#include "support/text.h"

namespace fusemm::native::attention {
namespace {

using device::divisor;
using device::attention::kUnitKeys;
using device::attention::Problem;
using device::attention::View;

/// `steps` are the points one along each of the view's dimensions.
View view_of(const plan::Access& access, const plan::Bindings& bindings, std::initializer_list<plan::Point> steps) {
  const int64_t size = bits_of(access.dtype) / 8, origin = access.offset({});
  View view{.data = static_cast<char*>(bindings.buffers[access.buffer]) + origin * size};
  std::ranges::transform(steps, view.strides,
                         [&](const plan::Point& step) { return (access.offset(step) - origin) * size; });
  return view;
}

void bind(Problem& problem, const plan::Attention& a, const plan::Bindings& bindings) {
  constexpr plan::Point kBatch{1, 0, 0}, kRow{0, 1, 0}, kColumn{0, 0, 1};
  const auto by_heads = [&](const plan::Access& access, int64_t heads) {
    return view_of(access, bindings, {kBatch, {0, heads, 0}, kRow, kColumn});
  };
  const auto factor = [&](const plan::Access& access) { return view_of(access, bindings, {kBatch, kRow}); };
  problem.query = by_heads(a.query, a.heads());
  problem.result = by_heads(a.result, a.heads());
  if (a.log_sum_exp) problem.log_sum_exp = by_heads(*a.log_sum_exp, a.heads());
  problem.keys = by_heads(a.keys, a.kv_heads);
  problem.values = by_heads(a.values, a.kv_heads);
  if (a.lengths) problem.lengths = view_of(*a.lengths, bindings, {kBatch});
  if (a.page_table) problem.page_table = view_of(*a.page_table, bindings, {kBatch, kColumn});
  std::ranges::transform(a.score_factors, problem.score_factors, factor);
  std::ranges::transform(a.value_factors, problem.value_factors, factor);
  problem.records = static_cast<float*>(bindings.scratch);
  problem.arrivals = static_cast<unsigned*>(bindings.state);
}

int small_table_bytes(const plan::Attention& a) {
  constexpr int64_t kMostBytes = 4096;
  if (!a.page_table) return 0;
  const int64_t span =
      a.page_table->offset({a.requests - 1, 0, a.pages_per_request - 1}) - a.page_table->offset({}) + 1;
  return span > 0 && 4 * span <= kMostBytes ? static_cast<int>(4 * span) : 0;
}

/// All but the addresses.
Problem problem_of(const plan::Attention& a, const Config& config) {
  constexpr int64_t kSegmentBytes = 32 << 10;  // What an SM could read while it starts and ends a segment.
  const int64_t count = sequences(a, config);
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  return {.requests = narrow(a.requests),
          .tokens = narrow(a.tokens),
          .kv_heads = narrow(a.kv_heads),
          .group = divisor(a.group),
          .row_tiles = divisor(row_tiles(a, config)),
          .page_size = divisor(a.page_size),
          .pages = narrow(a.pages),
          .capacity = narrow(a.capacity()),
          .window = narrow(a.window == 0 ? INT32_MAX : std::min<int64_t>(a.window, INT32_MAX)),
          .table_bytes = small_table_bytes(a),
          .scale = static_cast<float>(a.scale * (a.soft_cap == 0 ? std::numbers::log2e : 1 / a.soft_cap)),
          .soft_cap = static_cast<float>(a.soft_cap * std::numbers::log2e),
          .overhead = narrow(2 * count > config.blocks ? kSegmentBytes / (kUnitKeys * key_bytes(a)) : 0),
          .least_share = divisor(config.cluster > 1 ? 1 : 8),  // Every block of a cluster must have a part.
          .granule = divisor(std::max<int64_t>(1, config.blocks / count)),
          .blocks = divisor(config.blocks),
          .is_even = a.requests == 1 && config.blocks % count == 0 ? 1 : 0};
}

std::string factors_of(const std::vector<plan::Access>& factors) {
  std::vector<std::string> formats;
  for (const plan::Access& factor : factors) formats.emplace_back(format_name(factor.dtype));
  return format("attention::Factors<{}>", join(formats));
}

std::string configuration(const Task& task, const Config& config) {
  const plan::Attention& a = task.attention;
  const DType cache = a.keys.dtype;
  const int64_t inbox = inbox_bytes(a, config);
  return format("using Query = {};\nusing Cache = {};\nusing Half = {};\nusing Result = {};\n",
                format_name(a.query.dtype), format_name(cache), format_name(ir::is_fp8(cache) ? DType::F16 : cache),
                format_name(a.result.dtype)) +
         format("using ScoreFactors = {};\nusing ValueFactors = {};\nusing Orientation = attention::{};\n",
                factors_of(a.score_factors), factors_of(a.value_factors),
                config.keys_on_m ? format("KeysOnM<{}>", config.rows()) : "QueriesOnM") +
         format("static constexpr int kWarps = {}, kRows = {}, kKeys = {}, kStages = {}, kHeadSize = {};\n",
                config.warps(), config.rows(), config.keys(), config.stages, a.head_size) +
         format("static constexpr int kWarpBytes = {}, kCluster = {}, kInboxBytes = {};\n",
                (shared_bytes(a, config) - inbox) / config.warps(), config.cluster, inbox) +
         format("static constexpr bool kCapped = {}, kQueryInPairs = {}, kResultInFours = {};\n", a.soft_cap != 0,
                task.query_in_pairs, task.result_in_fours);
}

}  // namespace

plan::KernelSource generate(const Task& task, const Config& config) {
  return {"fusemm_attention", preamble("kernels/attention/kernel.cuh", task.pdl) +
                                  format("struct Config {{\n{}}};\n\n"
                                         "extern \"C\" __global__ void __launch_bounds__({}, {}) fusemm_attention(\n"
                                         "    const __grid_constant__ attention::Problem problem) {{\n"
                                         "  attention::run<Config>(problem);\n"
                                         "}}\n",
                                         indent(configuration(task, config)), config.threads(),
                                         blocks_per_sm_by_registers(task.attention, config))};
}

plan::Launcher load(const Task& task, const Config& config) {
  const plan::Attention& attention = task.attention;
  const cuda::Kernel kernel(cuda::compile(generate(task, config), task.target));
  const cuda::LaunchShape shape{.grid = {static_cast<unsigned>(config.blocks), 1, 1},
                                .threads = static_cast<unsigned>(config.threads()),
                                .cluster = static_cast<unsigned>(config.cluster),
                                .shared_bytes = static_cast<unsigned>(shared_bytes(attention, config)),
                                .pdl = task.pdl.starts_early};
  if (config.cluster > 1) kernel.max_active_clusters(shape);  // Throws where a part of a GPU has no room for one.
  return [=, unbound = problem_of(attention, config)](const plan::Bindings& bindings) {
    Problem problem = unbound;
    bind(problem, attention, bindings);
    std::array<void*, 1> arguments{&problem};
    kernel.launch(shape, arguments.data(), bindings.stream);
  };
}

}  // namespace fusemm::native::attention
