#include "backends/native/gemm/sm90/cost.h"

namespace fusemm::native::sm90 {

// `calibrate fit` rewrites the numbers after `.fitted`.
// clang-format off
constexpr GpuModel kH100{
    .name = "H100", .l2_kept_bytes = 24e6, .usable_share = {0, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91},
    .fitted = {
      .mma_per_row = 0.243, .mma_per_read_byte = 0.00229, .per_written_byte = 0.00258, .promotion_per_row = 0.0179,
      .scaling_per_row = 0.00728, .fine_scaling_per_row = 0.269,
      .half_decoding = 12.6, .half_decoding_per_token = 0.0898, .fp8_decoding = 10.9, .fp8_decoding_per_token = 0.0944,
      .per_decoding_instruction = 1.71,
      .stage_latency = 46.4, .mma_latency = 7.6, .promotion_latency = 11.2, .scales_latency = 34.8,
      .sm_bytes_per_ns = 110, .load_latency = 830, .miss_latency = 339, .short_run_penalty = 0.00961,
      .reread_penalty = 0.189, .starving_bytes = 502000, .power_per_l2_byte = 1.05e-05,
      .power_per_reread_byte = 9.98e-05, .power_per_busy_sm = 0.161,
      .stalled_share = 0.568, .tail_share = 0.178, .lopsided_penalty = 0.0243,
      .staged_per_byte = 0.0216, .scattered_per_element = 0.0472, .per_subtile = 29.2, .tile_overhead = 328,
      .reduction_per_element = 0.19, .per_split = 148,
      .tiled_cluster = 538, .streamed_cluster = 222, .tiled_cold_start = 863, .streamed_cold_start = 2230,
      .stream_k_overhead = 315, .per_partial_byte = 9.99e-05,
      .launch = 381, .shared_start = 190, .crowding = 801, .memory_pause = 1200, .bridging_bytes = 9.72e+06,
      .preload_share = 0.234, .softness = 6.03, .outer_softness = 6.56,
    }};
// clang-format on

const GpuModel& gpu_model(const plan::Target& target) {
  for (const GpuModel* model : {&kH100}) {
    if (target.gpu.find(model->name) != std::string::npos) return *model;
  }
  return kH100;
}

}  // namespace fusemm::native::sm90
