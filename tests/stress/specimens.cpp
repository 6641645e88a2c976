#include "tests/stress/specimens.h"

#include <algorithm>

#include "backends/native/kernels.h"
#include "cuda/device.h"
#include "fusemm/explain.h"
#include "ir/public.h"
#include "support/text.h"
#include "tests/attention/problems.h"
#include "tests/experts/matmuls.h"
#include "tests/layer/parts.h"

namespace fusemm::stress_test {
namespace {

using enum DType;
using experts_test::Format;
using gemm_test::Layer;

Specimen matmul(const std::string& kernel, const std::string& name, const Layer& layer) {
  return {kernel + "_" + name, [=](Size size) {
            const bool is_streamed = kernel == "streamed";
            if (size == Size::Tiny) return case_of(layer.sized(is_streamed ? 5 : 150, 256, 1024), kernel);
            return case_of(is_streamed ? layer.sized(13, 4096, 4096) : layer.sized(1000, 4352, 512), kernel);
          }};
}

plan::Target target() { return cuda::unavailable_reason() ? plan::target_named("sm_90") : cuda::current_target(); }

/// Blocks that share the tiles of the last wave. The busy one has whole waves before it.
Specimen stream_k(const std::string& name, const Layer& layer) {
  return {"tiled_stream_k_" + name, [=](Size size) {
            const Layer sized = size == Size::Tiny ? layer.sized(150, 256, 4096) : layer.sized(1100, 4352, 4096);
            for (const plan::Candidate& each : gemm_test::offer_for(sized, target()).candidates) {
              if (each.kernel.find("stream-k") != std::string::npos && each.scratch_bytes > 0)
                return case_of(sized, each.kernel);
            }
            fail("stream-K is not on offer for {}", sized.description());
          }};
}

/// Blocks that split K, with several teams where the GPU has room for them.
Specimen split_mma(const std::string& name, const Layer& layer) {
  return {"mma_split_" + name, [=](Size size) {
            const Layer sized = size == Size::Tiny ? layer.sized(5, 256, 2048) : layer.sized(13, 4096, 4096);
            const plan::Offer offer = gemm_test::offer_for(sized, target(), native::offer_sm80);
            const plan::Candidate split = std::ranges::max(offer.candidates, {}, [](const plan::Candidate& each) {
              return std::pair(each.scratch_bytes > 0, each.kernel.find("x1 residents") == std::string::npos);
            });
            if (split.scratch_bytes == 0) fail("no kernel splits {}", sized.description());
            return case_of(sized, split.kernel);
          }};
}

Specimen grouped(const std::string& kernel, const std::string& name, const experts_test::MatmulSpec& kind) {
  return {kernel.substr(0, kernel.find(' ')) + "_" + name, [=](Size size) {
            experts_test::MatmulSpec matmul = kind;
            const bool is_tiny = size == Size::Tiny;
            matmul.counts = is_tiny ? std::vector<double>{70, 0, 9} : std::vector<double>{300, 0, 1, 129, 40};
            matmul.m = is_tiny ? 90 : 500;
            matmul.n = is_tiny ? 128 : 2048;
            matmul.k = 512;
            return experts_test::case_of(matmul, {.backend = "native", .kernel = kernel});
          }};
}

// With many tokens for each expert and long rows, a page holds twice the scales.
test::Case busy_experts(Size size) {
  const bool is_tiny = size == Size::Tiny;
  return experts_test::case_of({Format::Fp8Block, false, {270, 9}, 290, is_tiny ? 256 : 4096, 4224},
                               {.backend = "native", .kernel = "tiled 128x256x128 warpgroups=2 transpose=off"});
}

// A scale for each token gives the down projection a prologue as well as a combine.
test::Case routed_layer(const char* kernel, Size size) {
  const int64_t tokens = size == Size::Tiny ? 20 : 64, width = size == Size::Tiny ? 128 : 2048;
  experts_test::Layer layer{{.options = {.backend = "native", .kernel = kernel}}};
  const Value x = layer.input(Tensor::random({BF16, {tokens, width}}, 1));
  const auto [indices, weights] = choose_experts(layer.input(Tensor::random({F32, {tokens, 12}}, 2)), 3);
  const JoinedExperts experts{layer.weights(Format::Fp8Row, {12, 512, width}),
                              layer.weights(Format::Fp8Row, {12, width, 256})};
  layer.made.graph.output(expert_layer(x, indices, weights, experts, {.quantize_to = E4M3, .block = 0}));
  return layer.made;
}

// A norm as the prologue, and sections that rotate the queries and the keys.
Specimen qkv(const std::string& kernel) {
  return {kernel + "_qkv", [=](Size size) {
            layer_test::Config config{.has_head_norms = true, .cache = std::nullopt};
            if (size == Size::Busy) std::tie(config.tokens, config.hidden, config.heads) = std::tuple(13, 4096, 30);
            test::Case made = layer_test::attention_inputs(config);
            made.options.kernel = kernel;
            return made;
          }};
}

// So many choices take several blocks to sort.
test::Case many_choices(Size size) {
  test::Case made;
  const Value logits = made.graph.parameter({F32, {size == Size::Tiny ? 300 : 20000, 64}});
  const Value indices = top_k(logits, 8).indices;
  const TensorType tables{S32, {64 + ir::kRouteTables * indices.type().elements()}};
  made.graph.output(ir::emit(ir::Op::Route, {indices}, {}, tables));
  return made;
}

Specimen attention(const std::string& name, const std::string& kernel, const attention_test::Problem& kind,
                   bool batch_invariant = false) {
  return {"attention_" + name, [=](Size size) {
            attention_test::Problem problem = kind;
            problem.lengths.insert(problem.lengths.begin(), size == Size::Tiny ? 600 : 9000);
            test::Case made = attention_test::case_of(problem);
            made.options.kernel = kernel;
            made.options.batch_invariant = batch_invariant;
            return made;
          }};
}

// The maximum crosses blocks, so it goes through the state buffer.
test::Case whole_maximum(Size size) {
  test::Case made;
  const Value x = made.graph.parameter({BF16, {size == Size::Tiny ? 70 : 2000, 1024}});
  const QuantizedValue quantized = quantize_dynamic(x, E4M3);
  made.graph.output(quantized.codes);
  made.graph.output(quantized.scale);
  return made;
}

std::vector<std::pair<std::string, Layer>> tuned_layers() {
  Layer gated = block_layer().with(gemm_test::requantized);
  gated.gating = gemm_test::Gating::Stacked;
  return {{"bf16", bf16_layer()},
          {"fp8_amax", fp8_layer().with(gemm_test::heavy)},
          {"int8", {.a = S8, .b = S8, .epilogue = gemm_test::scaled}},
          {"argmax", {.a = S8, .b = S8, .epilogue = [](Graph& graph, const Value& y) { graph.output(argmax(y)); }}},
          {"blocks", block_layer()},
          {"gated", gated},
          {"int4", int4_layer()},
          {"int4_fp8", {.b = S4, .epilogue = gemm_test::scaled}}};
}

void to_bf16(Graph& graph, const Value& accumulators) { graph.output(convert(accumulators, BF16)); }

// Its tiles end within a subtile, and it has a maximum that their further rows must not reach.
test::Case elastic(Size size) {
  const Layer layer = fp8_layer().with(gemm_test::heavy);
  return case_of(size == Size::Tiny ? layer.sized(250, 264, 1024) : layer.sized(1000, 4352, 512), "tiled 104x128x128");
}

// So many tokens are promoted in pieces.
test::Case wide_int4_fp8(Size size) {
  const Layer layer{.b = S4, .epilogue = gemm_test::scaled};
  return case_of(size == Size::Tiny ? layer.sized(250, 256, 1024) : layer.sized(1000, 4352, 512), "tiled 256x128x128");
}

/// Each decoder and scaling that `tuned_layers` lacks. They differ only in the main loop, so no specimen splits them.
std::vector<std::pair<std::string, Layer>> other_formats() {
  constexpr CodeTable kTable{-8, -5, -3, -2, -1.5, -1, -0.5, 0, 0.25, 0.75, 1, 1.5, 2, 3, 5, 8};
  const auto layer = [](DType a, DType b, const gemm_test::Groups& groups, bool is_packed) {
    return Layer{.a = a, .b = b, .groups = groups, .constant = is_packed, .epilogue = to_bf16};
  };
  Layer blocks = layer(BF16, E4M3, {}, false);
  blocks.b_blocks = {{.rows = 128}};
  return {{"mxfp4", layer(BF16, E2M1, {.size = 32, .scale = E8M0}, true)},
          {"nvfp4_unpacked", layer(BF16, E2M1, {.size = 16, .scale = E4M3}, false)},
          {"table", layer(F16, U4, {.size = 64, .scale = F32, .table = kTable}, true)},
          {"int8_weights", layer(BF16, S8, {}, true)},
          {"fp8_weights_unpacked", blocks}};
}

}  // namespace

Layer bf16_layer() { return {.a = BF16, .b = BF16, .epilogue = to_bf16}; }
Layer fp8_layer() { return {.epilogue = gemm_test::scaled}; }
Layer block_layer() { return {.a_blocks = {{.rows = 1}}, .b_blocks = {{.rows = 128}}, .epilogue = to_bf16}; }
Layer int4_layer() { return {.a = BF16, .b = U4, .groups = {.zero = U4}, .epilogue = to_bf16}; }

test::Case case_of(const Layer& layer, const std::string& kernel) {
  test::Case made{.name = layer.description(), .graph = layer.graph(), .options = layer.options()};
  made.options.kernel = kernel;
  return made;
}

test::Case normalization(int64_t rows, int64_t columns) {
  test::Case made;
  const Value x = rms_norm(convert(made.graph.parameter({BF16, {rows, columns}}), F32));
  const QuantizedValue quantized = quantize_dynamic(x, E4M3, {.block = {1, 128}});
  made.graph.output(quantized.codes);
  made.graph.output(quantized.scale);
  return made;
}

std::vector<Specimen> specimens() {
  constexpr auto kRequantized = experts_test::Epilogue::GatedRequantized;
  std::vector<Specimen> all{
      matmul("portable", "fp8_amax", fp8_layer().with(gemm_test::heavy)),
      matmul("portable", "int4", int4_layer()),
      grouped("portable", "experts", {.format = Format::Bf16}),
      grouped("tiled", "experts", {.format = Format::Fp8Block, .epilogue = kRequantized}),
      grouped("tiled", "masked_int4", {.format = Format::Int4, .masked = true}),
      grouped("tiled", "gathered", {.format = Format::Fp8Block, .tokens = 50}),
      grouped("streamed", "gathered", {.format = Format::Int4, .tokens = 50}),
      grouped("streamed", "masked", {.format = Format::Mxfp4, .masked = true}),
      {"tiled_elastic", elastic},
      {"tiled_pieces", wide_int4_fp8},
      {"tiled_busy_experts", busy_experts},
      {"streamed_routed", [](Size size) { return routed_layer("streamed", size); }},
      grouped("mma", "experts", {.format = Format::Fp8Block, .epilogue = kRequantized}),
      grouped("mma 64x", "masked_int4", {.format = Format::Int4, .masked = true}),
      grouped("mma", "gathered", {.format = Format::Fp8Block, .tokens = 50}),
      {"mma_routed", [](Size size) { return routed_layer("mma", size); }},
      qkv("streamed"),
      qkv("mma"),
      {"route_many", many_choices},
      attention(
          "ring", "attention keys",
          {.lengths = {0, 37, 300}, .capacity = 251, .soft_cap = 20, .starts = {400, 0, 5, 100}, .is_ring = true}),
      attention("keys", "attention keys", {.cache = E4M3, .lengths = {0, 37, 130}, .page_size = 16}),
      attention("pieces", "attention", {.lengths = {0, 37, 2100}, .page_size = 16}, /*batch_invariant=*/true),
      attention("queries", "attention queries", {.tokens = 4, .lengths = {0, 37, 130}}),
      attention("cluster", "attention cluster", {.page_size = 64}),
      attention("wgmma", "attention wgmma queries=128",
                {.kv_heads = 1, .group = 128, .lengths = {0, 37, 130}, .page_size = 16}),
      attention("wgmma_fp8", "attention wgmma",
                {.cache = E4M3,
                 .tokens = 4,
                 .lengths = {0, 37},
                 .has_sinks = true,
                 .query_starts = {1, 5, 5, 7},
                 .packed_tokens = 9}),
      attention("latent", "attention wgmma",
                {.head_size = 576,
                 .kv_heads = 1,
                 .group = 64,
                 .lengths = {130},
                 .page_size = 64,
                 .value_size = 512,
                 .is_latent = true}),
      {"map_rows", [](Size size) { return normalization(size == Size::Tiny ? 9 : 2000, 2048); }},
      {"map_whole", whole_maximum},
  };
  for (const auto& [name, layer] : tuned_layers()) {
    for (const char* kernel : {"tiled", "streamed", "mma"}) all.push_back(matmul(kernel, name, layer));
    if (name != "argmax") all.push_back(stream_k(name, layer));
    if (name != "gated") all.push_back(split_mma(name, layer));
  }
  for (const auto& [name, layer] : other_formats()) {
    for (const char* kernel : {"tiled", "streamed", "mma"}) all.push_back(matmul(kernel, name, layer));
  }
  return all;
}

std::vector<std::string> kernels_of(const test::Case& each) {
  Options options = each.options;
  options.target = "sm_90";
  options.use_tuning_records = false;
  std::vector<std::string> kernels;
  for (const Explanation::Step& step : explain(each.graph, options).steps) kernels.push_back(step.kernel);
  return kernels;
}

}  // namespace fusemm::stress_test
