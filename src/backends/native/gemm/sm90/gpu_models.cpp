#include "backends/native/gemm/sm90/cost.h"

namespace fusemm::native::sm90 {

// `calibrate fit` rewrites the numbers after `.fitted`.
// clang-format off
constexpr GpuModel kH100{
    .name = "H100", .l2_kept_bytes = 24e6, .usable_share = {0, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91},
    .fitted = {
      .mma_per_row = 0.23, .mma_per_read_byte = 0.00188, .per_written_byte = 0.00233, .promotion_per_row = 0.016,
      .scaling_per_row = 0.00689, .fine_scaling_per_row = 0.259,
      .half_decoding = 11.4, .half_decoding_per_token = 0.127, .fp8_decoding = 9.99, .fp8_decoding_per_token = 0.0942,
      .per_decoding_instruction = 1.26,
      .stage_latency = 46.4, .mma_latency = 7.54, .promotion_latency = 11.4, .scales_latency = 34.6,
      .sm_bytes_per_ns = 105, .load_latency = 704, .miss_latency = 298, .short_run_penalty = 0.009,
      .reread_penalty = 0.15, .starving_bytes = 415000, .power_per_l2_byte = 7.01e-06,
      .power_per_reread_byte = 8.51e-05, .power_per_busy_sm = 0.169,
      .stalled_share = 0.707, .tail_share = 0.218, .lopsided_penalty = 0.0257,
      .staged_per_byte = 0.0298, .scattered_per_element = 0.044, .per_subtile = 22.6, .tile_overhead = 313,
      .reduction_per_element = 0.185, .per_split = 124,
      .tiled_cluster = 546, .streamed_cluster = 263, .tiled_cold_start = 651, .streamed_cold_start = 2480,
      .stream_k_overhead = 238, .per_partial_byte = 8.54e-05, .helper_reread_share = 0.543,
      .launch = 303, .shared_start = 169, .crowding = 591, .memory_pause = 1120, .bridging_bytes = 9.1e+06,
      .preload_share = 0.278, .softness = 6.69, .outer_softness = 6.5,
    }};
// clang-format on

const GpuModel& gpu_model(const plan::Target& target) {
  for (const GpuModel* model : {&kH100}) {
    if (target.gpu.find(model->name) != std::string::npos) return *model;
  }
  return kH100;
}

}  // namespace fusemm::native::sm90
