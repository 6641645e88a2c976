#include "backends/native/gemm/sm90/cost.h"

namespace fusemm::native::sm90 {

// `calibrate fit` rewrites the numbers after `.fitted`.
// clang-format off
constexpr GpuModel kH100{
    .name = "H100", .l2_kept_bytes = 24e6, .usable_share = {0, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91},
    .fitted = {
      .mma_per_row = 0.231, .mma_per_read_byte = 0.00203, .per_written_byte = 0.00251, .promotion_per_row = 0.0167,
      .scaling_per_row = 0.00707, .fine_scaling_per_row = 0.222,
      .half_decoding = 12.2, .half_decoding_per_token = 0.109, .fp8_decoding = 11.2, .fp8_decoding_per_token = 0.0838,
      .per_decoding_instruction = 1.35,
      .stage_latency = 51.5, .mma_latency = 8.03, .promotion_latency = 11.9, .scales_latency = 34.5,
      .sm_bytes_per_ns = 110, .load_latency = 667, .miss_latency = 302, .short_run_penalty = 0.00926,
      .reread_penalty = 0.149, .starving_bytes = 425000, .power_per_l2_byte = 8.45e-06,
      .power_per_reread_byte = 8.9e-05, .power_per_busy_sm = 0.169,
      .stalled_share = 0.719, .tail_share = 0.23, .lopsided_penalty = 0.0258,
      .staged_per_byte = 0.0215, .scattered_per_element = 0.0464, .per_subtile = 22.8, .tile_overhead = 358,
      .reduction_per_element = 0.194, .per_split = 138,
      .tiled_cluster = 510, .streamed_cluster = 250, .tiled_cold_start = 841, .streamed_cold_start = 2510,
      .stream_k_overhead = 234, .per_partial_byte = 7.6e-05, .helper_reread_share = 0.55,
      .launch = 309, .shared_start = 169, .crowding = 645, .memory_pause = 1170, .bridging_bytes = 9.13e+06,
      .preload_share = 0.249, .softness = 5.26, .outer_softness = 6.29,
    }};
// clang-format on

const GpuModel& gpu_model(const plan::Target& target) {
  for (const GpuModel* model : {&kH100}) {
    if (target.gpu.find(model->name) != std::string::npos) return *model;
  }
  return kH100;
}

}  // namespace fusemm::native::sm90
