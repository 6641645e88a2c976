#include "backends/native/gemm/sm90/cost.h"

namespace fusemm::native::sm90 {

// `calibrate fit` rewrites the numbers after `.fitted`.
// clang-format off
constexpr GpuModel kH100{
    .name = "H100", .l2_kept_bytes = 24e6, .usable_share = {0, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91},
    .fitted = {
      .streaming = {
        .mma_per_row = 0.234, .mma_per_read_byte = 0.00515, .promotion_per_row = 0.0213,
        .scaling_per_row = 0.00939, .half_decoding = 17.9, .half_decoding_per_token = 0.0943,
        .fp8_decoding = 11.8, .fp8_decoding_per_token = 0.0807, .per_decoding_instruction = 2,
        .stage_latency = 55.3, .mma_latency = 4.65, .promotion_latency = 9.67, .sm_bytes_per_ns = 176,
        .load_latency = 740, .miss_latency = 366, .short_run_penalty = 0.00963, .reread_penalty = 0.204,
        .starving_bytes = 478000, .power_per_l2_byte = 1.16e-05, .power_per_reread_byte = 0.0001,
        .stalled_share = 0.396, .tail_share = 0.199, .staged_per_byte = 0.0232, .scattered_per_element = 0.048,
        .per_subtile = 28.3, .tile_overhead = 338, .launch = 372, .persistent_cold_start = 899,
        .memory_pause = 1100, .bridging_bytes = 9.02e+06, .softness = 4.88, .outer_softness = 7.2,
      },
      .fine_scaling_per_row = 0.285, .scales_latency = 34.9, .lopsided_penalty = 0.021,
      .reduction_per_element = 0.192, .per_split = 183, .streamed_cluster = 219, .streamed_cold_start = 2750,
      .shared_start = 189, .crowding = 1020, .preload_share = 0.206,
      .steady = {
        .mma_per_row = 0.266, .mma_per_read_byte = 0.00433, .promotion_per_row = 0.00872,
        .scaling_per_row = 0.00989, .half_decoding = 20.5, .half_decoding_per_token = 0.0768, .fp8_decoding = 9.06,
        .fp8_decoding_per_token = 0.15, .per_decoding_instruction = 0.979, .stage_latency = 27.5,
        .mma_latency = 3.45, .promotion_latency = 54.4, .sm_bytes_per_ns = 106, .load_latency = 1070,
        .miss_latency = 366, .short_run_penalty = 0.0138, .reread_penalty = 0.193, .starving_bytes = 186000,
        .power_per_l2_byte = 7.49e-06, .power_per_reread_byte = 4.05e-05, .stalled_share = 0.115,
        .tail_share = 0.132, .staged_per_byte = 0.019, .scattered_per_element = 0.00505, .per_subtile = 49.3,
        .tile_overhead = 199, .launch = 195, .persistent_cold_start = 379, .memory_pause = 584,
        .bridging_bytes = 8.25e+06, .softness = 7.19, .outer_softness = 4.72,
      },
      .per_written_byte = 0.000983, .power_per_busy_sm = 0.0761, .weight_cluster = 77.9, .token_cluster = 647,
      .per_piece_token = 0.0118, .read_penalty = 0.0469, .last_end_share = 1.43, .stream_k_overhead = 208,
      .per_partial_byte = 7.54e-05, .helper_reread_share = 0.385,
    }};
// clang-format on

const GpuModel& gpu_model(const plan::Target& target) {
  for (const GpuModel* model : {&kH100}) {
    if (target.gpu.find(model->name) != std::string::npos) return *model;
  }
  return kH100;
}

}  // namespace fusemm::native::sm90
