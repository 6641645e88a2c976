#include "backends/native/gemm/sm90/launch.h"

#include <algorithm>

#include "backends/native/gemm/sm90/cost.h"
#include "backends/native/gemm/sm90/source.h"
#include "cuda/kernel.h"
#include "cuda/tensor_map.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

using device::divisor;
using device::kEvictFirst;
using device::kEvictNormal;

constexpr std::size_t kMostMaps = 10;

/// A tensor map but for the buffer's address.
struct Box {
  plan::BufferId buffer = -1;  ///< None: the kernel has the slot and does not use it.
  int64_t byte_offset = 0;
  cuda::TensorMapShape shape;

  int64_t bytes() const {
    return buffer < 0 ? 0 : int64_t{shape.element_bytes} * shape.box[0] * shape.box[1] * shape.box[2];
  }
};

/// Boxes of `lines` x `length` elements. The copy engine sees two 4-bit elements as one byte.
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

/// One operand's maps, in the order of its feed's `Maps`.
struct Feed {
  std::vector<Box> boxes;
  int64_t stage_bytes = 0;
  device::Source source{};
};

Feed int4_feed(const Int4& weights, int rows, const Variant& variant) {
  // A unit is a line of 256 eight-byte words, the longest that a box can have.
  constexpr int64_t kUnitWords = 256;
  const plan::FragmentOrder& order = weights.order;
  const Lines units{weights.codes.buffer,
                    DType::F64,
                    weights.codes.base / 16,
                    kUnitWords,
                    order.row_units(),
                    order.batch * order.depth_units(),
                    kUnitWords,
                    kUnitWords * order.row_units()};
  Feed feed{.boxes = {box_of(units, kUnitWords, rows / order.kUnitRows, /*swizzled=*/false)},
            .source = {kEvictNormal, order.batch > 1 ? 1 : 0, weights.immutable ? 1 : 0}};
  feed.boxes[0].shape.box[2] = variant.depth / order.kUnitDepth;
  for (const auto* values : {&weights.scale, &weights.zero, &weights.offset}) {
    feed.boxes.push_back(*values ? box_of((*values)->data, rows, groups_per_stage(**values, variant), false) : Box{});
  }
  for (const Box& box : feed.boxes) feed.stage_bytes += box.bytes();
  return feed;
}

/// Tiles start at multiples of `rows`, unless they start `anywhere`.
Feed dense_feed(const Dense& operand, int rows, const Config& config, bool on_left, bool anywhere = false) {
  const int sharers = on_left ? config.cluster_right : config.cluster_left;
  const int slab_depth = 8 * kLineBytes / bits_of(operand.data.dtype);
  const bool has_edge = !operand.rows_inner && !anywhere;
  int64_t lines = (operand.rows_inner ? slab_depth : rows) / sharers;
  if (anywhere && !operand.rows_inner && sharers == 1) lines = std::min(lines, operand.data.lines);
  const Box whole = box_of(operand.data, slab_depth, lines, /*swizzled=*/true);
  const Box edge = box_of(operand.data, slab_depth, (operand.data.lines - 1) % lines + 1, /*swizzled=*/true);
  const int boxes = sharers * (config.depth / slab_depth) * (operand.rows_inner ? rows / 64 : 1);
  device::Source source{.cache_policy = kEvictNormal,
                        .batch_step = operand.data.batches > 1 ? 1 : 0,
                        .immutable = operand.immutable ? 1 : 0,
                        .part_lines = static_cast<int>(lines),
                        .rows = has_edge ? static_cast<int>(operand.data.lines) : device::kNoEdge};
  // Blocks that share a left tile are a column of the cluster apart.
  for (int i = 0; i < sharers; ++i) source.sharers |= 1U << (i * (on_left ? config.cluster_left : 1));
  return {{whole, edge}, boxes * whole.bytes(), source};
}

bool shares_rows(const Problem& problem) { return problem.groups && !problem.groups->masked; }

Feed weight_feed(const Problem& problem, const Config& config, const Layout& layout) {
  Feed whole;
  bool immutable = true;
  for (const Weights& part : problem.parts) {
    const Feed feed = problem.int4() != nullptr
                          ? int4_feed(std::get<Int4>(part), layout.columns, config)
                          : dense_feed(std::get<Dense>(part), layout.columns, config, config.transposed);
    whole.boxes.insert(whole.boxes.end(), feed.boxes.begin(), feed.boxes.end());
    whole.stage_bytes += feed.stage_bytes;
    whole.source = feed.source;
    immutable &= feed.source.immutable != 0;
  }
  whole.source.immutable = immutable ? 1 : 0;
  // Weights that pass by only once should not push out what is read again. But results that overflow L2 would then
  // take all of it, and weights would be dropped between the fetch of a line and that of its neighbour.
  const bool batches_share = problem.batch > 1 && whole.source.batch_step == 0;
  const int64_t results = (shares_rows(problem) ? 1 : problem.batch) * problem.m * problem.n;
  const bool results_fit = static_cast<double>(results) * problem.result_bytes <= kKeptBytes;
  if ((problem.groups || layout.token_clusters == 1) && !batches_share && results_fit)
    whole.source.cache_policy = kEvictFirst;
  return whole;
}

/// With groups, as many as any counts can make.
int64_t job_count(const Problem& problem, const Layout& layout) {
  return layout.weight_clusters *
         (shares_rows(problem) ? problem.batch + layout.token_clusters : problem.batch * layout.token_clusters);
}

device::Schedule schedule_of(const Problem& problem, const Config& config, const Layout& layout, const Feed& left,
                             const Feed& right) {
  // The clusters along the side that bands go down, and along the other.
  const bool down_weights = config.transposed && !problem.groups;
  const int64_t down = down_weights ? layout.weight_clusters : layout.token_clusters;
  const int64_t across = down_weights ? layout.token_clusters : layout.weight_clusters;
  const int64_t band =
      std::clamp<int64_t>(config.band / (down_weights ? config.token_sharers() : config.weight_sharers()), 1, down);
  return {.left = left.source,
          .right = right.source,
          .stages = layout.stages,
          .stage_bytes = static_cast<int>(left.stage_bytes + right.stage_bytes),
          .steps = static_cast<int>(layout.steps),
          .scale_slabs = static_cast<int>(ceil_div(problem.k, kScaleDepth)),
          .tokens = static_cast<int>(problem.m),
          .split = divisor(config.split),
          .team = divisor(int64_t{config.cluster_left} * config.cluster_right),
          .team_left = divisor(config.cluster_left),
          .team_right = config.cluster_right,
          .jobs = static_cast<unsigned>(job_count(problem, layout)),
          .whole_bands = static_cast<unsigned>(down / band),
          .jobs_per_batch = divisor(down * across),
          .jobs_per_band = divisor(band * across),
          .band = divisor(band),
          .last_band = divisor(std::max<int64_t>(1, down % band)),
          .cluster_tokens = divisor(int64_t{config.tokens()} * config.weight_sharers()),
          .weight_clusters = static_cast<unsigned>(layout.weight_clusters),
          .exchange_offset = layout.exchange_offset,
          .handover_steps = layout.handover_steps,
          .prefetch_steps = layout.prefetch_steps};
}

std::vector<Box> result_boxes(const Problem& problem, const Variant& variant, const Layout& layout) {
  const int rows = variant.transposed ? layout.slice : 64;
  const int columns = variant.transposed ? 64 : layout.slice;
  std::vector<Box> boxes;
  for (const Lines& result : problem.staged) {
    boxes.push_back(box_of(result, std::min(columns, 8 * kLineBytes / bits_of(result.dtype)), rows, /*swizzled=*/true));
  }
  return boxes;
}

void encode(const std::vector<Box>& boxes, const plan::Bindings& bindings, std::span<cuda::TensorMap> maps) {
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (boxes[i].buffer < 0) continue;
    const auto* address = static_cast<const std::byte*>(bindings.buffers[boxes[i].buffer]) + boxes[i].byte_offset;
    maps[i] = cuda::encode_tensor_map(boxes[i].shape, address);
  }
}

class Launch {
 public:
  Launch(const Problem& problem, const Config& config, const Layout& layout)
      : kernel_(cuda::compile(generate(problem, config, layout), problem.target)),
        tiled_(config.kind == Kind::Tiled),
        arguments_((tiled_ ? problem.staged_epilogue : problem.direct_epilogue).arguments) {
    Feed left = dense_feed(problem.tokens, config.tokens(), config, !config.transposed, shares_rows(problem));
    Feed right = weight_feed(problem, config, layout);
    if (config.transposed) std::swap(left, right);
    operands_ = left.boxes;
    operands_.insert(operands_.end(), right.boxes.begin(), right.boxes.end());
    schedule_ = schedule_of(problem, config, layout, left, right);
    if (tiled_) results_ = result_boxes(problem, config, layout);
    shape_.threads = config.threads();
    shape_.cluster = config.cluster_size();
    shape_.shared_bytes = layout.shared_bytes;
    shape_.pdl = problem.pdl.starts_early;
    shape_.grid[0] = schedule_.jobs * shape_.cluster;
    const int resident = kernel_.resident_clusters(shape_);
    if (!tiled_) return;
    // With groups, only the device knows how many jobs there are.
    const unsigned clusters = problem.groups ? resident : device::fewest_clusters(schedule_.jobs, resident);
    shape_.grid[0] = std::min(schedule_.jobs, clusters) * shape_.cluster;
  }

  void operator()(const plan::Bindings& bindings) const {
    std::array<cuda::TensorMap, kMostMaps> operands;
    std::array<cuda::TensorMap, kMostMaps> results;
    encode(operands_, bindings, operands);
    encode(results_, bindings, results);
    device::Schedule schedule = schedule_;
    ArgumentList::Words words;
    arguments_.bind(bindings, words);
    std::array<void*, 4> with_results{&operands, &results, &schedule, &words};
    std::array<void*, 4> without{&operands, &schedule, &words};
    kernel_.launch(shape_, (tiled_ ? with_results : without).data(), bindings.stream);
  }

 private:
  cuda::Kernel kernel_;
  bool tiled_;
  ArgumentList arguments_;
  cuda::LaunchShape shape_;
  device::Schedule schedule_{};
  std::vector<Box> operands_, results_;
};

}  // namespace

plan::Launcher load(const Problem& problem, const Config& config, const Layout& layout) {
  return Launch(problem, config, layout);
}

}  // namespace fusemm::native::sm90
