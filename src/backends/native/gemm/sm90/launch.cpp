#include <algorithm>

#include "backends/native/gemm/common/fragment_order.h"
#include "backends/native/gemm/common/weight_tile.h"
#include "backends/native/gemm/sm90/cost.h"
#include "backends/native/gemm/sm90/family.h"
#include "cuda/kernel.h"
#include "cuda/tensor_map.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

using device::divisor;
using device::kEvictFirst;
using device::kEvictNormal;

constexpr std::size_t kMostMaps = 10;

constexpr int64_t edge_lines(int64_t lines, int64_t whole) { return (lines - 1) % whole + 1; }

/// A tensor map but for the buffer's address.
struct Box {
  plan::BufferId buffer = -1;  ///< None: the kernel has the slot and does not use it.
  int64_t byte_offset = 0;
  cuda::TensorMapShape shape;
  bool has_token_lines = false;
  int64_t edge_of = 0;  ///< For the lower box that crosses the end, the lines of a whole one.

  /// For a launch with fewer rows. TMA then neither reads nor writes those past the last.
  cuda::TensorMapShape shape_for(int64_t rows) const {
    cuda::TensorMapShape cut = shape;
    if (rows == 0 || !has_token_lines) return cut;
    cut.extent[1] = rows;
    if (edge_of != 0) cut.box[1] = edge_lines(rows, edge_of);
    return cut;
  }

  int64_t bytes() const {
    return buffer < 0 ? 0 : int64_t{shape.element_bytes} * shape.box[0] * shape.box[1] * shape.box[2];
  }
};

/// Boxes of `lines` x `length` elements. TMA sees two 4-bit elements as one byte.
Box box_of(const Lines& data, int64_t length, int64_t lines, bool swizzled) {
  const auto bytes = [&](int64_t elements) { return ir::bytes_of(data.dtype, elements); };
  const auto stride = [&](int64_t elements) {
    return static_cast<std::uint64_t>(std::max<int64_t>(bytes(elements), 16));
  };
  const int64_t size = bytes(1);
  Box box{data.buffer, bytes(data.base)};
  box.shape.element_bytes = static_cast<int>(size);
  box.shape.extent = {static_cast<std::uint64_t>(bytes(data.length) / size), static_cast<std::uint64_t>(data.lines),
                      static_cast<std::uint64_t>(data.batches)};
  box.shape.stride_bytes = {stride(data.line_stride), stride(data.batch_stride)};
  box.shape.box = {static_cast<std::uint32_t>(bytes(length) / size), static_cast<std::uint32_t>(lines), 1};
  box.shape.swizzle_bytes = swizzled && bytes(length) > 16 ? static_cast<int>(bytes(length)) : 0;
  box.shape.promotion_bytes = 256;
  return box;
}

/// One operand's maps, in the order of its loader's `Maps`.
struct Loader {
  std::vector<Box> boxes;
  int64_t stage_bytes = 0;
  device::OperandParams params{};
};

Loader mixed_input_loader(const NarrowWeights& weights, int rows, const Variant& variant) {
  const int bits = bits_of(weights.format.codes);
  const int code_bytes = rows * variant.tile_k * bits / 8;
  // A unit is 256 eight-byte words, the longest line that a box can have.
  const int64_t units = FragmentOrder::kUnitRows * variant.tile_k * bits / 8 / FragmentOrder::kUnitBytes;
  const Box codes = weights.is_packed
                        ? box_of(weights.codes, FragmentOrder::kUnitBytes / 8, units, /*swizzled=*/false)
                        : box_of(weights.codes, std::min(variant.tile_k, 8 * kLineBytes / bits), rows, true);
  Loader loader{{codes}, code_bytes, {kEvictNormal, weights.codes.batches > 1 ? 1 : 0, weights.immutable ? 1 : 0}};
  for (std::size_t i = 0; i < weights.factors.size(); ++i) {
    const std::optional<Lines>& lines = weights.factors[i];
    const int groups = lines ? groups_per_stage(factors_of(weights.format)[i].value(), variant.tile_k) : 0;
    loader.stage_bytes += loader.boxes.emplace_back(lines ? box_of(*lines, rows, groups, false) : Box{}).bytes();
  }
  return loader;
}

/// Tiles start at multiples of `rows`, unless they start `anywhere`.
Loader dense_loader(const Dense& operand, int rows, const Config& config, bool is_a, bool anywhere = false) {
  const int multicast = is_a ? config.cluster_n : config.cluster_m;
  const int atom_k = 8 * kLineBytes / bits_of(operand.data.dtype);
  const bool has_edge = !operand.mn_major && !anywhere;
  int64_t lines = (operand.mn_major ? atom_k : rows) / multicast;
  if (anywhere && !operand.mn_major && multicast == 1) lines = std::min(lines, operand.data.lines);
  const Box whole = box_of(operand.data, atom_k, lines, /*swizzled=*/true);
  Box edge = box_of(operand.data, atom_k, edge_lines(operand.data.lines, lines), /*swizzled=*/true);
  edge.edge_of = lines;
  const int boxes = multicast * (config.tile_k / atom_k) * (operand.mn_major ? rows / 64 : 1);
  device::OperandParams params{.cache_policy = kEvictNormal,
                               .batch_step = operand.data.batches > 1 ? 1 : 0,
                               .immutable = operand.immutable ? 1 : 0,
                               .block_lines = static_cast<int>(lines),
                               .tile_rows = rows,
                               .rows = has_edge ? static_cast<int>(operand.data.lines) : device::kNoEdge};
  // Blocks that share a tile of A are a column of the cluster apart.
  for (int i = 0; i < multicast; ++i) params.multicast_mask |= 1U << (i * (is_a ? config.cluster_m : 1));
  return {{whole, edge}, boxes * whole.bytes(), params};
}

Loader token_loader(const Problem& problem, const Config& config) {
  if (problem.gathers()) return {.boxes = {{}, {}}};
  Loader loader = dense_loader(problem.tokens, config.tokens(), config, !config.transposed, problem.shares_rows());
  for (Box& box : loader.boxes) box.has_token_lines = true;
  return loader;
}

Loader weight_loader(const Problem& problem, const Config& config, const Layout& layout) {
  Loader whole;
  bool immutable = true;
  for (const Weights& part : problem.parts) {
    const Loader loader = problem.narrow() != nullptr
                              ? mixed_input_loader(std::get<NarrowWeights>(part), layout.columns, config)
                              : dense_loader(std::get<Dense>(part), layout.columns, config, config.transposed);
    whole.boxes.insert(whole.boxes.end(), loader.boxes.begin(), loader.boxes.end());
    whole.stage_bytes += loader.stage_bytes;
    whole.params = loader.params;
    immutable &= loader.params.immutable != 0;
  }
  whole.params.immutable = immutable ? 1 : 0;
  // What lies beside a short line of scales is the next strip's, which is not read until much later.
  if (problem.combine && problem.narrow() != nullptr) {
    for (Box& box : whole.boxes) {
      const auto line = static_cast<int>(box.shape.box[0]) * box.shape.element_bytes;
      if (box.buffer >= 0 && line % 256 != 0) box.shape.promotion_bytes = line % 128 == 0 ? 128 : 64;
    }
  }
  // Weights that pass by only once should not push out what is read again. But results that overflow L2 would then
  // take all of it, and weights would be dropped between the fetch of a line and that of its neighbour.
  const bool batches_share = problem.batch > 1 && whole.params.batch_step == 0;
  const int64_t results = (problem.shares_rows() ? 1 : problem.batch) * problem.m * problem.n;
  const bool results_fit =
      static_cast<double>(results) * problem.result_bytes <= gpu_model(problem.target).l2_kept_bytes;
  if ((problem.expert_rows || layout.token_clusters == 1) && !batches_share && results_fit)
    whole.params.cache_policy = kEvictFirst;
  return whole;
}

device::Raster raster_of(const Config& config, const Layout& layout, int64_t tiles, bool down_weights) {
  // The clusters along the side that raster groups go down, and along the other.
  const int64_t down = down_weights ? layout.weight_clusters : layout.token_clusters;
  const int64_t across = down_weights ? layout.token_clusters : layout.weight_clusters;
  const int64_t group = std::clamp<int64_t>(
      config.raster_group / (down_weights ? config.token_multicast() : config.weight_multicast()), 1, down);
  return device::raster_of(tiles, down, across, group);
}

device::TileGrid grid_of(const Problem& problem, const Config& config, const Layout& layout) {
  const int64_t tiles = layout.weight_clusters * problem.most_token_tiles(layout.token_clusters);
  return {.k_steps = static_cast<int>(layout.k_steps),
          .scale_blocks = static_cast<int>(ceil_div(problem.k, kScaleK)),
          .tokens = static_cast<int>(problem.m),
          .split = divisor(config.split),
          .multicast_blocks = divisor(int64_t{config.cluster_m} * config.cluster_n),
          .cluster_m = divisor(config.cluster_m),
          .cluster_n = config.cluster_n,
          .raster = raster_of(config, layout, tiles, goes_down_weights(problem)),
          .cluster_tokens = divisor(int64_t{config.tokens()} * config.weight_multicast()),
          .strips = divisor(layout.weight_clusters),
          .tile_tokens = config.tokens(),
          .stream_k = config.stream_k ? layout.last_wave.plan : whole_tiles(tiles)};
}

std::vector<Box> result_boxes(const Problem& problem, const Variant& variant, const Layout& layout) {
  const int rows = variant.is_elastic() ? device::kElasticStep : variant.transposed ? layout.subtile : 64;
  const int columns = variant.transposed ? 64 : layout.subtile;
  std::vector<Box> boxes;
  for (const Lines& result : problem.staged) {
    boxes.push_back(box_of(result, std::min(columns, 8 * kLineBytes / bits_of(result.dtype)), rows, /*swizzled=*/true));
    boxes.back().has_token_lines = true;
  }
  return boxes;
}

void encode(const std::vector<Box>& boxes, const plan::Bindings& bindings, std::span<cuda::TensorMap> maps) {
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (boxes[i].buffer < 0) continue;
    const auto* address = static_cast<const std::byte*>(bindings.buffers[boxes[i].buffer]) + boxes[i].byte_offset;
    maps[i] = cuda::encode_tensor_map(boxes[i].shape_for(bindings.rows), address);
  }
}

/// `blocks` are those that run at once.
unsigned prefetch_cycles(const Problem& problem, const Layout& layout, int64_t blocks) {
  // Above this share of the memory's speed, the prologue loses more than the matmul gains.
  constexpr double kShare = 0.6, kCyclesPerUs = 1750;
  const double us = static_cast<double>(blocks * layout.weight_bytes) / (kShare * problem.target.bytes_per_us);
  return static_cast<unsigned>(us * kCyclesPerUs);
}

class Launch {
 public:
  Launch(const Problem& problem, const Config& config, const Layout& layout)
      : kernel_(cuda::compile(generate(problem, config, layout), problem.target)),
        config_(config),
        layout_(layout),
        tiled_(config.kind == Kind::Tiled),
        goes_down_weights_(goes_down_weights(problem)),
        arguments_((tiled_ ? problem.staged_epilogue : problem.direct_epilogue).arguments),
        guests_(problem, config.consumers),
        planned_clusters_(problem.target.sm_count / config.cluster_size()),
        arrivals_(problem.state_bytes()) {
    Loader a = token_loader(problem, config);
    Loader b = weight_loader(problem, config, layout);
    if (config.transposed) std::swap(a, b);
    operands_ = a.boxes;
    operands_.insert(operands_.end(), b.boxes.begin(), b.boxes.end());
    schedule_ = {.a = a.params,
                 .b = b.params,
                 .stages = layout.stages,
                 .stage_bytes = static_cast<int>(a.stage_bytes + b.stage_bytes),
                 .stage_pitch = layout.stage_bytes,
                 .staging_buffers = layout.staging_buffers,
                 .grid = grid_of(problem, config, layout),
                 .reduction_offset = layout.reduction_offset,
                 .pdl_trigger_steps = layout.pdl_trigger_steps,
                 .prefetch_steps = layout.prefetch_steps};
    const unsigned tiles = schedule_.grid.raster.tiles;
    if (tiled_) results_ = result_boxes(problem, config, layout);
    shape_.threads = config.threads();
    shape_.cluster = config.cluster_size();
    shape_.shared_bytes = layout.shared_bytes;
    shape_.pdl = problem.pdl.starts_early;
    shape_.grid[0] = tiles * shape_.cluster;
    resident_ = kernel_.max_active_clusters(shape_);
    // With experts, only the device knows how many tiles there are.
    set_clusters(problem.expert_rows ? std::min(tiles, resident_) : clusters_for(tiles), schedule_, shape_);
    schedule_.prefetch_cycles = prefetch_cycles(problem, layout, int64_t{std::min(tiles, resident_)} * shape_.cluster);
  }

  void operator()(const plan::Bindings& bindings) const {
    std::array<cuda::TensorMap, kMostMaps> operands;
    std::array<cuda::TensorMap, kMostMaps> results;
    encode(operands_, bindings, operands);
    encode(results_, bindings, results);
    device::Schedule schedule = schedule_;
    cuda::LaunchShape shape = shape_;
    if (bindings.rows != 0) cut_to(bindings.rows, schedule, shape);
    ArgumentList::Words words;
    arguments_.bind(bindings, words);
    GuestLaunch::Bound guests;
    guests_.bind(bindings, std::min(shape.grid[0], resident_ * shape.cluster), guests);
    schedule.prologue = guests.prologue;
    schedule.partial_sums = static_cast<char*>(bindings.scratch);
    schedule.arrivals = reinterpret_cast<unsigned*>(static_cast<char*>(bindings.state) + arrivals_);
    std::array<void*, 5> parameters{&operands, &schedule, &words, &guests.arguments[0], &guests.arguments[1]};
    if (tiled_) parameters[3] = &results;
    kernel_.launch(shape, parameters.data(), bindings.stream);
  }

 private:
  unsigned clusters_for(unsigned tiles) const {
    const device::StreamK& plan = schedule_.grid.stream_k;
    if (plan.helpers > 0) return plan.whole_tiles > 0 ? planned_clusters_ : plan.helpers + plan.shared_tiles;
    return tiled_ ? device::fewest_clusters(tiles, resident_) : tiles;
  }

  static void set_clusters(unsigned clusters, device::Schedule& schedule, cuda::LaunchShape& shape) {
    shape.grid[0] = clusters * shape.cluster;
    schedule.grid.clusters = divisor(clusters);
  }

  /// Makes them what this configuration would have for a matmul of so many rows.
  void cut_to(int64_t rows, device::Schedule& schedule, cuda::LaunchShape& shape) const {
    (config_.transposed ? schedule.b : schedule.a).rows = schedule.grid.tokens = static_cast<int>(rows);
    // Another split of the last wave would give other bits than a whole run does.
    if (schedule.grid.stream_k.helpers > 0) return;
    Layout layout = layout_;
    layout.token_clusters = ceil_div(rows, schedule.grid.cluster_tokens.value);
    const int64_t tiles = layout.token_clusters * layout.weight_clusters;
    schedule.grid.raster = raster_of(config_, layout, tiles, goes_down_weights_);
    schedule.grid.stream_k = whole_tiles(tiles);
    set_clusters(clusters_for(tiles), schedule, shape);
  }

  cuda::Kernel kernel_;
  Config config_;
  Layout layout_;
  bool tiled_, goes_down_weights_;
  ArgumentList arguments_;
  GuestLaunch guests_;
  unsigned planned_clusters_;  // Among which stream-K shares its tiles.
  int64_t arrivals_;           // Where stream-K's counters start in the state.
  cuda::LaunchShape shape_;
  unsigned resident_ = 0;  // The clusters that run at once.
  device::Schedule schedule_{};
  std::vector<Box> operands_, results_;
};

}  // namespace

plan::Launcher load(const Problem& problem, const Config& config, const Layout& layout) {
  return Launch(problem, config, layout);
}

}  // namespace fusemm::native::sm90
