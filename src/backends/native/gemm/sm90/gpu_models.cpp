#include "backends/native/gemm/sm90/cost.h"

namespace fusemm::native::sm90 {

// `calibrate fit` rewrites the numbers after `.fitted`.
// clang-format off
constexpr GpuModel kH100{
    .name = "H100", .l2_kept_bytes = 24e6, .usable_share = {0, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91},
    .fitted = {
      .mma_per_row = 0.231, .mma_per_read_byte = 0.0024, .per_written_byte = 0.00291, .promotion_per_row = 0.0171,
      .scaling_per_row = 0.00771, .fine_scaling_per_row = 0.235,
      .half_decoding = 12.1, .half_decoding_per_token = 0.107, .fp8_decoding = 11.1, .fp8_decoding_per_token = 0.0873,
      .per_decoding_instruction = 1.42,
      .stage_latency = 48.9, .mma_latency = 7.91, .promotion_latency = 11.7, .scales_latency = 34.6,
      .sm_bytes_per_ns = 109, .load_latency = 724, .miss_latency = 314, .short_run_penalty = 0.00938,
      .reread_penalty = 0.156, .starving_bytes = 458000, .power_per_l2_byte = 9.19e-06,
      .power_per_reread_byte = 9.78e-05, .power_per_busy_sm = 0.175,
      .stalled_share = 0.7, .tail_share = 0.178, .lopsided_penalty = 0.0249,
      .staged_per_byte = 0.0188, .scattered_per_element = 0.0481, .per_subtile = 24.6, .tile_overhead = 336,
      .reduction_per_element = 0.2, .per_split = 145,
      .tiled_cluster = 522, .streamed_cluster = 247, .tiled_cold_start = 837, .streamed_cold_start = 2340,
      .stream_k_overhead = 276, .per_partial_byte = 9.34e-05, .helper_reread_share = 0.571,
      .launch = 322, .shared_start = 178, .crowding = 666, .memory_pause = 1200, .bridging_bytes = 9.51e+06,
      .preload_share = 0.245, .softness = 5.28, .outer_softness = 6.71,
    }};
// clang-format on

const GpuModel& gpu_model(const plan::Target& target) {
  for (const GpuModel* model : {&kH100}) {
    if (target.gpu.find(model->name) != std::string::npos) return *model;
  }
  return kH100;
}

}  // namespace fusemm::native::sm90
