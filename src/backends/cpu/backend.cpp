#include "backends/cpu/backend.h"

#include <algorithm>
#include <array>

#include "backends/cpu/interpreter.h"
#include "host/attention.h"
#include "host/matmul.h"
#include "host/routing.h"
#include "plan/features.h"
#include "plan/footprint.h"
#include "support/parallel.h"

namespace fusemm::cpu {
namespace {

using host::Lane;
using plan::Point;

// About this many points make one task for a thread.
constexpr int64_t kTaskSize = 1 << 14;

// Runs sweeps over all of `extent`. Long rows are shared among threads unless they must stay whole.
void run_sweeps(Launch& launch, std::span<const Sweep> sweeps, const Point& extent, bool whole_rows) {
  const int64_t columns = extent[plan::Column];
  const int64_t length = std::max<int64_t>(whole_rows ? columns : std::min(columns, kTaskSize), 1);
  const int64_t pieces = std::max<int64_t>(ceil_div(columns, length), 1);
  const int64_t rows = extent[plan::Row];
  parallel_for(extent[plan::Batch] * rows * pieces, ceil_div(kTaskSize, length), [&](int64_t begin, int64_t end) {
    Interpreter interpreter(launch);
    for (int64_t i = begin; i < end; ++i) {
      const Point first{i / pieces / rows, i / pieces % rows, i % pieces * length};
      interpreter.run(sweeps, first, std::min(length, columns - first[plan::Column]));
    }
  });
}

void run_late_sweeps(Launch& launch) {
  for (const Sweep& sweep : launch.schedule.late) {
    run_sweeps(launch, {&sweep, 1}, plan::restricted(launch.extent, sweep.axes), false);
  }
}

void look_up(plan::Access table, DType wide, Memory memory, std::span<Lane> places) {
  std::array<Lane, plan::kTableSize> numbers{};
  table.terms = {{.axis = plan::Column}};
  memory.load(table, {}, wide, numbers);
  for (Lane& lane : places) {
    const auto place = static_cast<std::size_t>(host::to_double(host::to_scalar(lane, wide)));
    lane = numbers[std::min(place, numbers.size() - 1)];
  }
}

// (data - zero - constant_zero) * scale + offset, in the wide type.
host::Matmul::Reader reader_of(const plan::Operand& operand, DType wide, Memory memory) {
  return [&operand, wide, memory](int64_t batch, int64_t row, int64_t k, std::span<Lane> lanes) {
    const Point first{batch, row, k};
    memory.load(operand.data, first, wide, lanes);
    if (operand.table) look_up(*operand.table, wide, memory, lanes);
    std::array<Lane, host::Matmul::kTileK> storage;
    const std::span<Lane> other = std::span(storage).first(lanes.size());
    const auto combine = [&](ir::Op op) {
      host::apply_lanes(op, wide, wide, std::array<const Lane*, 2>{lanes.data(), other.data()}, lanes);
    };
    const auto combine_with = [&](ir::Op op, const std::optional<plan::Access>& access) {
      if (!access) return;
      memory.load(*access, first, wide, other);
      combine(op);
    };
    combine_with(ir::Op::Subtract, operand.zero);
    if (operand.constant_zero != 0) {
      std::ranges::fill(other, host::to_lane(host::convert(operand.constant_zero, wide)));
      combine(ir::Op::Subtract);
    }
    combine_with(ir::Op::Multiply, operand.scale);
    combine_with(ir::Op::Add, operand.offset);
  };
}

int64_t integer_at(const plan::Access& access, const Point& point, Memory memory) {
  Lane lane{};
  memory.load(access, point, DType::S64, {&lane, 1});
  return lane.whole;
}

void store_integers(const plan::Access& access, int64_t row, const std::vector<int64_t>& numbers, Memory memory) {
  std::vector<Lane> lanes;
  for (const int64_t number : numbers) lanes.push_back({.whole = number});
  memory.store(access, {0, row, 0}, lanes);
}

host::Matmul::Reader tokens_of(const plan::Matmul& matmul, DType wide, Memory memory) {
  const host::Matmul::Reader read = reader_of(matmul.a, wide, memory);
  if (!matmul.a_rows) return read;
  return [read, &gather = *matmul.a_rows, memory](int64_t batch, int64_t row, int64_t k, std::span<Lane> lanes) {
    read(batch, std::clamp<int64_t>(integer_at(gather.rows, {0, row, 0}, memory), 0, gather.height - 1), k, lanes);
  };
}

std::optional<std::vector<host::RowRange>> ranges_of(const plan::Matmul& matmul, Memory memory) {
  if (!matmul.expert_rows) return std::nullopt;
  std::vector<int64_t> counts;
  for (int64_t batch = 0; batch < matmul.batch; ++batch)
    counts.push_back(integer_at(matmul.expert_rows->counts, {batch, 0, 0}, memory));
  return host::deal_rows(counts, matmul.m, matmul.expert_rows->masked);
}

void run_work(const plan::Map& map, const Point& extent, Memory memory) {
  Launch launch(map.body, extent, true, memory);
  const bool whole_rows = !launch.schedule.row_reductions.empty() || plan::reduced_block(map.body) != 0;
  run_sweeps(launch, launch.schedule.early, extent, whole_rows);
  run_late_sweeps(launch);
}

void run_work(const plan::Matmul& matmul, const Point& extent, Memory memory) {
  if (const std::optional<plan::Map>& map = matmul.prologue)
    run_work(*map, {1, map->rows / matmul.m * extent[plan::Row], map->columns}, memory);
  Launch launch(matmul.epilogue, extent, false, memory);
  const DType wide = ir::is_float(matmul.accumulator) ? DType::F64 : DType::S64;
  const host::Matmul problem{matmul.batch,
                             extent[plan::Row],
                             matmul.n,
                             matmul.k,
                             wide,
                             tokens_of(matmul, wide, memory),
                             reader_of(matmul.b, wide, memory),
                             matmul.paired_b ? reader_of(*matmul.paired_b, wide, memory) : nullptr,
                             ranges_of(matmul, memory)};
  static_assert(host::Tile::kSize % plan::kLongestReach == 0);
  host::multiply(problem, [&](const host::Tile& tile) {
    Interpreter interpreter(launch);
    for (int64_t i = 0; i < tile.rows; ++i) {
      Accumulators accumulators{tile.row_of_accumulators(i)};
      if (matmul.paired_b) accumulators[1] = tile.paired().row_of_accumulators(i);
      for (const std::span<Lane> each : accumulators) host::convert_lanes(each, wide, matmul.accumulator);
      interpreter.run(launch.schedule.early, {tile.batch, tile.row + i, tile.column}, tile.columns, accumulators);
    }
  });
  run_late_sweeps(launch);
  if (matmul.combine) run_work(*matmul.combine, matmul.combine->extent(), memory);
}

void run_work(const plan::TopK& top_k, const Point& /*extent*/, Memory memory) {
  parallel_for(top_k.rows, ceil_div(kTaskSize, top_k.columns), [&](int64_t begin, int64_t end) {
    std::vector<Lane> lanes(top_k.columns);
    std::vector<double> scores(lanes.size());
    for (int64_t row = begin; row < end; ++row) {
      memory.load(top_k.scores, {0, row, 0}, DType::F64, lanes);
      std::ranges::transform(lanes, scores.begin(), [](Lane lane) { return lane.real; });
      store_integers(top_k.indices, row, host::top_k(scores, top_k.k), memory);
    }
  });
}

void run_work(const plan::Sort& sort, const Point& /*extent*/, Memory memory) {
  std::vector<int64_t> indices;
  for (int64_t i = 0; i < sort.tokens * sort.k; ++i)
    indices.push_back(integer_at(sort.indices, {0, i / sort.k, i % sort.k}, memory));
  store_integers(sort.tables, 0, host::sort_by_expert(indices, sort.k, sort.experts), memory);
}

void run_work(const plan::Route& route, const Point& /*extent*/, Memory memory) {
  plan::for_each_stage(route, [&](const auto& stage) { run_work(stage, stage.extent(), memory); });
}

void run_work(const plan::Attention& attention, const Point& /*extent*/, Memory memory) {
  const auto reader_of = [&](const plan::Access& access) -> host::Attending::Reader {
    return [&](int64_t batch, int64_t row, std::span<Lane> lanes) {
      memory.load(access, {batch, row, 0}, DType::F64, lanes);
    };
  };
  const auto integers_of = [&](const std::optional<plan::Access>& access) -> std::function<int64_t(int64_t)> {
    if (!access) return nullptr;
    return [&](int64_t request) { return integer_at(*access, {request, 0, 0}, memory); };
  };
  host::Attending attending{attention,
                            attention.params,
                            reader_of(attention.query),
                            reader_of(attention.keys),
                            reader_of(attention.values),
                            integers_of(attention.lengths),
                            integers_of(attention.starts),
                            integers_of(attention.query_starts)};
  if (const auto& table = attention.page_table) {
    attending.page = [&](int64_t request, int64_t at) { return integer_at(*table, {request, 0, at}, memory); };
  }
  for (const plan::Access& factor : attention.score_factors) {
    attending.score_factors.emplace_back([&](int64_t request, int64_t head) {
      Lane lane{};
      memory.load(factor, {request, head, 0}, DType::F64, {&lane, 1});
      return lane.real;
    });
  }
  Launch launch(attention.epilogue, attention.result_extent(), false, memory);
  host::attend(attending, [&](int64_t batch, int64_t row, std::span<Lane> output, double log_sum_exp) {
    std::vector<Lane> repeated(output.size(), {.real = log_sum_exp});
    const Accumulators accumulators{output, repeated};
    for (const std::span<Lane> each : accumulators) host::convert_lanes(each, DType::F64, DType::F32);
    Interpreter(launch).run(launch.schedule.early, {batch, row, 0}, attention.v_size, accumulators);
  });
}

}  // namespace

void run(const plan::Step& step, std::span<void* const> buffers, int64_t rows) {
  const auto run_rows = [&](const auto& work) {
    Point extent = work.extent();
    if (rows != 0) extent[plan::Row] = rows;
    run_work(work, extent, Memory(buffers));
  };
  std::visit(run_rows, step.work);
}

plan::Offer offer(const plan::Request& request) {
  if (!request.target.is_cpu()) return plan::Offer::refuse("it runs on host memory, and the target is a GPU");
  const auto step = std::make_shared<const plan::Step>(plan::Step{request.step.work});
  const plan::Launcher launcher = [step](const plan::Bindings& bindings) {
    run(*step, bindings.buffers, bindings.rows);
  };
  return {{{.kernel = "interpreted", .takes_fewer_rows = true, .load = [launcher] { return launcher; }}}};
}

}  // namespace fusemm::cpu
