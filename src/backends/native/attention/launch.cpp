#include "backends/native/attention/launch.h"

#include <algorithm>
#include <numbers>

#include "backends/native/attention/limits.h"
#include "backends/native/attention/source.h"
#include "cuda/kernel.h"
#include "cuda/tensor_map.h"
#include "kernels/attention/problem.cuh"
#include "kernels/common/cache_policy.cuh"

namespace fusemm::native::attention {
namespace {

using device::divisor;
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
  problem.keys = by_heads(a.keys, a.kv_heads);
  problem.values = by_heads(a.values, a.kv_heads);
  if (a.lengths) problem.lengths = view_of(*a.lengths, bindings, {kBatch});
  if (a.starts) problem.starts = view_of(*a.starts, bindings, {kBatch});
  if (a.query_starts) problem.query_starts = view_of(*a.query_starts, bindings, {kBatch});
  if (a.page_table) problem.page_table = view_of(*a.page_table, bindings, {kBatch, kColumn});
  std::ranges::transform(a.score_factors, problem.score_factors, factor);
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
Problem problem_of(const Task& a, const Config& config) {
  // What an SM could read while it starts and ends one.
  const int64_t segment_bytes = config.uses_tma() ? 80 << 10 : 32 << 10;
  const int64_t count = sequences(a, config);
  const ir::AttentionParams& params = a.params;
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  Problem problem{
      .cache_policy = row_tiles(a, config) == 1 ? device::kEvictFirst : device::kEvictNormal,
      .requests = narrow(a.requests),
      .tokens = narrow(a.tokens),
      .packed_tokens = narrow(a.packed.value_or(0)),
      .kv_heads = narrow(a.kv_heads),
      .group = divisor(a.group),
      .row_tiles = divisor(row_tiles(a, config)),
      .page_size = divisor(a.page_size),
      .pages = narrow(a.pages),
      .capacity = narrow(a.capacity()),
      .window = narrow(params.window == 0 ? INT32_MAX : std::min<int64_t>(params.window, INT32_MAX)),
      .table_bytes = small_table_bytes(a),
      .scale = static_cast<float>(params.scale * (params.soft_cap == 0 ? std::numbers::log2e : 1 / params.soft_cap)),
      .soft_cap = static_cast<float>(params.soft_cap * std::numbers::log2e),
      .overhead = narrow(2 * count > config.blocks
                             ? std::min<int64_t>(segment_bytes / (config.unit_keys() * a.key_bytes()), kMostOverhead)
                             : 0),
      // Every block of a cluster must have a part.
      .least_share = divisor(config.cluster > 1 || config.uses_tma() ? 1 : 8),
      .granule = divisor(std::max<int64_t>(1, config.blocks / count)),
      .blocks = divisor(config.blocks),
      .is_even = a.requests == 1 && config.blocks % count == 0 ? 1 : 0};
  if (a.batch_invariant) {
    const Pieces pieces = pieces_of(a, config);
    problem.least_share = divisor(pieces.least_units);
    problem.granule = divisor(pieces.most);
  }
  return problem;
}

cuda::TensorMap map_of(const View& cache, int64_t head_size, const plan::Attention& a, int box_keys) {
  constexpr int kLineBytes = 128;
  const int size = bits_of(a.keys.dtype) / 8;
  const auto wide = [](int64_t value) { return static_cast<std::uint64_t>(value); };
  const auto [page, key, head, dimension] = cache.strides;
  return cuda::encode_tensor_map(
      {.element_bytes = size,
       .rank = 4,
       .extent = {wide(head_size), wide(a.page_size), wide(a.kv_heads), wide(a.pages)},
       .stride_bytes = {wide(key), wide(head), wide(page)},
       .box = {static_cast<std::uint32_t>(kLineBytes / size), static_cast<std::uint32_t>(box_keys), 1, 1},
       .swizzle_bytes = kLineBytes},
      cache.data);
}

}  // namespace

plan::Launcher load(const Task& task, const Config& config) {
  const cuda::Kernel kernel(cuda::compile(generate(task, config), task.target));
  const int64_t bytes =
      keeps_blocks_apart(task, config) ? task.target.shared_bytes_for(2) + 1 : shared_bytes(task, config);
  const cuda::LaunchShape shape{.grid = {static_cast<unsigned>(config.blocks), 1, 1},
                                .threads = static_cast<unsigned>(config.threads()),
                                .cluster = static_cast<unsigned>(config.cluster),
                                .shared_bytes = static_cast<unsigned>(bytes),
                                .pdl = task.pdl.starts_early};
  if (config.cluster > 1) kernel.max_active_clusters(shape);  // Throws where a part of a GPU has no room for one.
  return [=, unbound = problem_of(task, config)](const plan::Bindings& bindings) {
    Problem problem = unbound;
    bind(problem, task, bindings);
    ArgumentList::Words words;
    task.arguments.bind(bindings, words);
    std::array<cuda::TensorMap, 2> maps;
    if (config.uses_tma()) {
      maps = {map_of(problem.keys, task.qk_size, task, box_keys(task, config)),
              map_of(problem.values, task.v_size, task, box_keys(task, config))};
    }
    std::array<void*, 3> arguments{&problem, words.data(), maps.data()};
    kernel.launch(shape, arguments.data(), bindings.stream);
  };
}

}  // namespace fusemm::native::attention
