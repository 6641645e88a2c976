#include "backends/native/attention/config.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/attention/problem.cuh"
#include "support/text.h"

namespace fusemm::native::attention {
namespace {

constexpr int64_t kLineBytes = 128;

int64_t in_lines(int64_t bytes) { return ceil_div(bytes, kLineBytes) * kLineBytes; }

/// A step's keys and values in shared memory, where a head takes whole lines. Only mma.sync can use half a line.
int64_t step_bytes(const Task& task, const Config& config, DType dtype) {
  const auto head = [&](int64_t size) {
    const int64_t bytes = ir::bytes_of(dtype, size);
    return !config.uses_tma() && bytes <= kLineBytes / 2 ? kLineBytes / 2 : in_lines(bytes);
  };
  return config.keys * (head(task.qk_size) + (task.is_latent() ? 0 : head(task.v_size)));
}

/// What a loop with TMA has beside its stages: the queries, wgmma's relay and the widened keys and values.
int64_t operand_bytes(const Task& task, const Config& config) {
  if (!config.uses_tma()) return 0;
  const int64_t relay = config.loop == Loop::Wgmma && config.value_parts > 1 ? 128 * (config.keys + 8) : 0;
  return config.rows * in_lines(2 * task.qk_size) + relay +
         (ir::is_fp8(task.keys.dtype) ? step_bytes(task, config, DType::F16) : 0);
}

}  // namespace

int64_t row_tiles(const Task& task, const Config& config) { return ceil_div(task.rows(), config.rows); }

int64_t sequences(const Task& task, const Config& config) {
  return task.requests * task.kv_heads * row_tiles(task, config);
}

int box_keys(const Task& task, const Config& config) {
  return task.pages_per_request == 1 ? config.keys : static_cast<int>(std::gcd(task.page_size, config.keys));
}

int64_t tile_bytes(const Task& task, const Config& config) {
  return 4 * (task.v_size + device::attention::kRecordExtra) * config.rows;
}

Pieces pieces_of(const Task& task, const Config& config) {
  // A piece must repay its start and its record. A lone request should fill the GPU, within some scratch memory.
  constexpr int64_t kLeastBytes = 128 << 10, kBytesPerRecordByte = 4, kMostPieces = 64, kRequestBytes = 4 << 20;
  const int64_t record = tile_bytes(task, config), per_request = task.kv_heads * row_tiles(task, config);
  const int64_t steps = ceil_div(std::max(kLeastBytes, kBytesPerRecordByte * record), config.keys * task.key_bytes());
  const int64_t least_units = steps * config.keys / config.unit_keys();
  const int64_t most = std::clamp<int64_t>(
      std::min<int64_t>(task.target.sm_count, kRequestBytes / record) / per_request, 1, kMostPieces);
  const int64_t reached = std::clamp<int64_t>(ceil_div(task.capacity(), config.unit_keys()) / least_units, 1, most);
  return {least_units, most, sequences(task, config) * reached};
}

int64_t loop_bytes(const Task& task, const Config& config) {
  return std::max(operand_bytes(task, config) + config.stages * step_bytes(task, config, task.keys.dtype),
                  tile_bytes(task, config) * (config.loop == Loop::KeysOnM ? config.warps() : 1));
}

int64_t shared_bytes(const Task& task, const Config& config) {
  constexpr int64_t kBarrierBytes = 192;  // And padding.
  const int64_t inbox_rows = config.cluster == 1 ? 0 : ceil_div(config.rows, config.cluster) * config.cluster;
  return loop_bytes(task, config) + kBarrierBytes + config.rows * task.code.row_bytes +
         tile_bytes(task, config) / config.rows * inbox_rows;
}

int columns(const Task& task, const Config& config) {
  if (config.loop != Loop::Tcgen05) return 0;
  const int64_t sums = in_lines(2 * task.v_size / config.value_parts) / 2;
  return static_cast<int>(std::bit_ceil<std::uint64_t>(config.keys + sums));
}

int residents(const Task& task, const Config& config) {
  constexpr int kSmColumns = 512;
  if (2 * columns(task, config) > kSmColumns) return 1;
  // Eight warps get by on half of an SM's registers only with the least tile of rows.
  const bool is_light = config.loop == Loop::KeysOnM && config.rows == 8 && task.qk_size + 2 * task.v_size <= 384;
  return (is_light || config.warps() <= 4) && shared_bytes(task, config) <= task.target.shared_bytes_for(2) ? 2 : 1;
}

// After a matmul that leaves some SMs empty, blocks go there in pairs, which was seen to cost 10%. But kept apart, they
// leave the next launch no room to wait in, and with many rows that costs more.
bool keeps_blocks_apart(const Task& task, const Config& config) {
  const int sms = task.target.sm_count;
  return task.rows() <= 16 && 2 * config.blocks > sms && config.blocks <= sms && residents(task, config) > 1;
}

std::string name_of(const Config& config) {
  const std::string tiles = config.loop == Loop::KeysOnM ? format("keys={} rows={}", config.m, config.rows)
                                                         : format("queries={} keys={}", config.m, config.keys);
  const std::string_view loop = config.loop == Loop::Tcgen05 ? kTcgen05Prefix
                                : config.loop == Loop::Wgmma ? "attention wgmma"
                                                             : "attention";
  return format("{} {}{} stages={} blocks={}", loop, config.cluster > 1 ? format("cluster={} ", config.cluster) : "",
                tiles, config.stages, config.blocks);
}

}  // namespace fusemm::native::attention
