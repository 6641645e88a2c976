#include "backends/native/gemm/sm90/cost.h"

namespace fusemm::native::sm90 {

// `calibrate fit` rewrites the numbers after `.fitted`.
// clang-format off
constexpr GpuModel kH100{
    .name = "H100", .l2_kept_bytes = 24e6, .usable_share = {0, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91},
    .fitted = {
      .mma_per_row = 0.234, .mma_per_read_byte = 0.00515, .promotion_per_row = 0.0213,
      .scaling_per_row = 0.00939, .fine_scaling_per_row = 0.285,
      .half_decoding = 17.9, .half_decoding_per_token = 0.0943, .fp8_decoding = 11.8, .fp8_decoding_per_token = 0.0807,
      .per_decoding_instruction = 2,
      .stage_latency = 55.3, .mma_latency = 4.65, .promotion_latency = 9.67, .scales_latency = 34.9,
      .sm_bytes_per_ns = 176, .load_latency = 740, .miss_latency = 366, .short_run_penalty = 0.00963,
      .reread_penalty = 0.204, .starving_bytes = 478000, .power_per_l2_byte = 1.16e-05,
      .power_per_reread_byte = 0.0001, .stalled_share = 0.396, .tail_share = 0.199, .lopsided_penalty = 0.021,
      .staged_per_byte = 0.0232, .scattered_per_element = 0.048, .per_subtile = 28.3, .tile_overhead = 338,
      .reduction_per_element = 0.192, .per_split = 183,
      .tiled_cluster = 728, .streamed_cluster = 219, .tiled_cold_start = 899, .streamed_cold_start = 2750,
      .launch = 372, .shared_start = 189, .crowding = 1020, .memory_pause = 1100, .bridging_bytes = 9.02e+06,
      .preload_share = 0.206, .softness = 4.88, .outer_softness = 7.2,
      .steady_step_share = 0.937, .steady_per_read_byte = 0.0029, .steady_per_written_byte = 0.00227,
      .steady_bytes_per_ns = 137, .power_per_busy_sm = 0.145,
      .stream_k_overhead = 376, .per_partial_byte = 0.000107, .helper_reread_share = 0.443,
    }};
// clang-format on

const GpuModel& gpu_model(const plan::Target& target) {
  for (const GpuModel* model : {&kH100}) {
    if (target.gpu.find(model->name) != std::string::npos) return *model;
  }
  return kH100;
}

}  // namespace fusemm::native::sm90
