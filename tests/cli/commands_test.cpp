#include <sys/stat.h>

#include <array>
#include <filesystem>

#include "cuda/device.h"
#include "cuda/info.h"
#include "fusemm/files.h"
#include "support/text.h"
#include "tests/cli/command.h"

namespace fusemm::cli {
namespace {

using enum DType;
using testing::HasSubstr;
using testing::Not;

using Usage = CommandTest;
using RunCommand = CommandTest;
using BadInput = CommandTest;
using ExplainCommand = CommandTest;
using CompileCommand = CommandTest;
using BenchCommand = CommandTest;
using GpuCommands = CommandTest;

std::string module(const std::string& body) { return "HloModule m\nENTRY main {\n" + body + "\n}\n"; }

/// x @ w + 2 for x [m, k] and w [k, n].
std::string layer(int m, int n, int k, const char* weight = "f32") {
  return module(format(R"(x = f32[{0},{2}] parameter(0)
    w = {3}[{2},{1}] parameter(1)
    wide = f32[{2},{1}] convert(w)
    y = f32[{0},{1}] dot(x, wide), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
    two = f32[] constant(2)
    twos = f32[{0},{1}] broadcast(two), dimensions={{}}
    ROOT z = f32[{0},{1}] add(y, twos))",
                       m, n, k, weight));
}

Tensor tensor(const TensorType& type, const std::vector<double>& values) { return {type, values}; }

bool has_nvrtc() {
  for (const cuda::LibraryInfo& library : cuda::library_info()) {
    if (library.name == "NVRTC") return library.problem.empty();
  }
  return false;
}

TEST_F(Usage, HelpVersionAndInfo) {
  EXPECT_THAT(succeeds("--help"), Mentions("run", "explain", "compile", "tune", "bench", "quantize", "info"));
  EXPECT_THAT(succeeds("run --help"), Mentions("--inputs", "--constant", "--accumulate", "--no-overlap"));
  EXPECT_THAT(succeeds("--version"), testing::StartsWith("fusemm 0."));
  EXPECT_THAT(succeeds("info"), Mentions("run on the CPU", "driver", path("cache"), "tuning.json"));
}

TEST_F(Usage, WrongArgumentsAreNamed) {
  EXPECT_THAT(fails(""), HasSubstr("give a command"));
  EXPECT_THAT(fails("frobnicate"), HasSubstr("frobnicate"));
  EXPECT_THAT(fails("quantize model --scheme int4"), HasSubstr("Python package"));
  EXPECT_THAT(fails("quantize --help"), HasSubstr("Python package"));
  EXPECT_THAT(fails("run"), Mentions("PROGRAM", "fusemm run --help"));
  EXPECT_THAT(fails("run job.hlo --fast"), HasSubstr("--fast"));
  EXPECT_THAT(fails("run job.hlo --device tpu"), Mentions("tpu", "auto, cpu, cuda"));
  EXPECT_THAT(fails("run job.hlo --output ''"), HasSubstr("--output"));
  EXPECT_THAT(fails("run job.hlo --constant w"), HasSubstr("--constant"));
  EXPECT_THAT(fails("run job.hlo --constant 17"), HasSubstr("17"));
  EXPECT_THAT(fails("run job.hlo --backend magic"), Mentions("magic", "native"));
  EXPECT_THAT(fails("run job.hlo --cudnn-fusion-level 3"), HasSubstr("0, 1, 2"));
  EXPECT_THAT(fails("explain job.hlo --target sm_1"), HasSubstr("sm_1"));
  EXPECT_THAT(fails("explain job.hlo --json --dot"), Mentions("--json", "--dot"));
}

TEST_F(Usage, AFullDiskIsAFailure) { EXPECT_THAT(fails("info >/dev/full"), HasSubstr("cannot write")); }

TEST_F(RunCommand, DrawsLikelyCountsAndChecksNoMaskedRow) {
  write("masked.hlo", module(R"(x = f32[4,16,8] parameter(0)
    w = f32[4,8,8] parameter(1)
    counts = s64[4] parameter(2)
    y = f32[4,16,8] masked-dot(x, w, counts), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2},
        rhs_contracting_dims={1}
    z = f32[4,16,8] exponential(y)
    ROOT both = (f32[4,16,8], s64[4]) tuple(z, counts))"));
  succeeds("run masked.hlo --check --output out.safetensors");
  const Tensor counts = load_tensors(path("out.safetensors")).at("out1");
  for (int i = 0; i < 4; ++i) EXPECT_NEAR(counts.at(i), 14, 2);
  EXPECT_LT(counts.at(0) + counts.at(1) + counts.at(2) + counts.at(3), 4 * 16) << "no row is masked";
}

TEST_F(RunCommand, TheMainJobAgreesWithTheReference) {
  const std::string out = succeeds("run --constant 1 job.hlo --check --strict");
  EXPECT_THAT(out, Mentions("on the CPU in 1 step", "f8e4m3fn[128,2048]", "out1  relative error"));
  EXPECT_THAT(out, Not(HasSubstr("NaN")));
}

TEST_F(RunCommand, ReadsAndWritesTensorFiles) {
  write("p.hlo", layer(1, 2, 2, "s4"));
  save_tensors(path("in"), {{"arg0", tensor({F32, {1, 2}}, {1, 10})}, {"arg1", tensor({S8, {2, 2}}, {-8, 7, 3, -1})}});
  EXPECT_THAT(succeeds("run p.hlo --inputs in --output result"), HasSubstr("24, -1"));
  const std::map<std::string, Tensor> expected{{"out0", tensor({F32, {1, 2}}, {24, -1})}};
  EXPECT_TRUE(load_tensors(path("result")) == expected);
  EXPECT_EQ(succeeds("run p.hlo --inputs in --output /dev/stdout --check"), read("result"));
}

TEST_F(Usage, NoOutputReplacesAnInput) {
  write("p.hlo", layer(1, 2, 2));
  write("in", "tensors");
  write("suite.csv", "family,case\nbf16,1x8x8\n");
  std::filesystem::create_symlink("p.hlo", path("link"));
  EXPECT_THAT(fails("run p.hlo --output ./p.hlo"), Mentions("./p.hlo", "destroy the input p.hlo"));
  EXPECT_THAT(fails("run p.hlo --output link"), HasSubstr("destroy the input p.hlo"));
  EXPECT_THAT(fails("run p.hlo --inputs in --output in"), HasSubstr("destroy the input in"));
  EXPECT_THAT(fails("bench p.hlo --device cpu --csv p.hlo"), HasSubstr("destroy the input p.hlo"));
  EXPECT_THAT(fails("bench --suite suite.csv --device cpu --csv suite.csv"), HasSubstr("destroy the input suite.csv"));
  EXPECT_EQ(read("p.hlo"), layer(1, 2, 2));
  EXPECT_EQ(read("in"), "tensors");
}

TEST_F(RunCommand, EmptySizesRun) {
  for (const auto [m, n, k] : {std::array{0, 3, 4}, {2, 0, 4}, {2, 2, 0}}) {
    write("p.hlo", layer(m, n, k));
    EXPECT_THAT(succeeds("run p.hlo --check"), HasSubstr(k == 0 ? "2, 2, 2, 2" : "empty"));
  }
}

TEST_F(RunCommand, CheckFailsWhereFusionAvoidsAnOverflow) {
  write("p.hlo", module(R"(x = f8e4m3fn[1,2] parameter(0)
    scale = f32[] parameter(1)
    wide = f32[1,2] convert(x)
    scales = f32[1,2] broadcast(scale), dimensions={}
    scaled = f32[1,2] multiply(wide, scales)
    w = f8e4m3fn[1,2] parameter(2)
    wide_w = f32[1,2] convert(w)
    ROOT y = f32[1,1] dot(scaled, wide_w), lhs_contracting_dims={1}, rhs_contracting_dims={1})"));
  save_tensors(path("in"), {{"arg0", tensor({E4M3, {1, 2}}, {448, 0})},
                            {"arg1", tensor({F32, {}}, {1e37})},
                            {"arg2", tensor({E4M3, {1, 2}}, {1. / 64, 0})}});
  EXPECT_THAT(fails("run p.hlo --inputs in --check --output result"),
              Mentions("out0 differs from the reference", "inf"));
  EXPECT_FALSE(exists("result"));
}

TEST_F(BadInput, ProgramsGetTheCauseAndThePlace) {
  const auto message = [&](const std::string& body) {
    write("p.hlo", module(body));
    return fails("run p.hlo");
  };
  EXPECT_THAT(message("ROOT x = f32[2 parameter(0)"), HasSubstr("p.hlo:3:"));
  EXPECT_THAT(message("x = f32[2] parameter(0)\nROOT y = f32[2] frob(x)"), Mentions("p.hlo:4:", "frob"));
  EXPECT_THAT(message("ROOT x = f13[2] parameter(0)"), Mentions("p.hlo:3:", "f13"));
  EXPECT_THAT(message("ROOT x = f32[20] constant({...})"), Mentions("p.hlo:3:", "elided"));
  EXPECT_THAT(fails("explain absent.hlo"), Mentions("absent.hlo", "No such file"));
  write("cut.hlo", read("job.hlo").substr(0, 1500));
  EXPECT_THAT(fails("compile cut.hlo"), HasSubstr("cut.hlo:"));
}

TEST_F(BadInput, TensorsAreNamedAndNoOutputAppears) {
  write("p.hlo", layer(1, 2, 2, "s4"));
  const Tensor x({F32, {1, 2}}), w({S8, {2, 2}});
  const auto message = [&](const std::map<std::string, Tensor>& tensors) {
    save_tensors(path("in"), tensors);
    return fails("run p.hlo --inputs in --output result");
  };
  EXPECT_THAT(message({{"arg0", x}}), Mentions("arg1 is missing", "s4[2,2]"));
  EXPECT_THAT(message({{"arg0", x}, {"arg1", w}, {"arg2", w}}), HasSubstr("'arg2' is surplus"));
  EXPECT_THAT(message({{"arg0", Tensor({F32, {2, 1}})}, {"arg1", w}}), Mentions("arg0", "f32[2,1]", "f32[1,2]"));
  EXPECT_THAT(message({{"arg0", Tensor({F16, {1, 2}})}, {"arg1", w}}), Mentions("arg0", "f16[1,2]"));
  EXPECT_THAT(message({{"arg0", x}, {"arg1", tensor(w.type(), {0, 9, 0, 0})}}), Mentions("arg1", "9"));
  write("cut", read("in").substr(0, read("in").size() - 3));
  EXPECT_THAT(fails("run p.hlo --inputs cut --output result"), HasSubstr("cut"));
  EXPECT_FALSE(exists("result"));
  EXPECT_THAT(fails("run p.hlo --output absent/result"), HasSubstr("absent/result"));
}

TEST_F(BadInput, WhatNeedsAGpuSaysSo) {
  for (const char* words : {"run job.hlo --device cuda", "run job.hlo --backend cublaslt", "tune job.hlo",
                            "bench job.hlo", "bench --case 1x8x8 --tune --device cpu"}) {
    EXPECT_THAT(fails(words), HasSubstr("GPU"));
  }
}

TEST_F(BadInput, StrictRefusesWhatIsLeftOver) {
  write("p.hlo", module("x = f32[4] parameter(0)\nROOT leftover = f32[4] exponential(x)"));
  succeeds("run p.hlo --check");
  EXPECT_THAT(fails("run p.hlo --strict"), HasSubstr("leftover"));
}

TEST_F(ExplainCommand, PlansForHopperWithoutAGpu) {
  EXPECT_THAT(succeeds("explain job.hlo --constant 1"), Mentions("sm_90", "matmul"));
  EXPECT_THAT(succeeds("explain job.hlo --target cpu --json"), Mentions("\"steps\"", "\"prepare\"", "dot_general.1"));
  EXPECT_THAT(succeeds("explain job.hlo --target cpu --dot"), testing::StartsWith("digraph"));
  EXPECT_THAT(succeeds("explain job.hlo --target cpu --accumulate precise"), HasSubstr("precise"));
  EXPECT_THAT(fails("explain job.hlo --kernel nonesuch"), HasSubstr("nonesuch"));
}

TEST_F(ExplainCommand, WarnsOfAKernelThatAppliesToNoStep) {
  write("attention.hlo", R"(HloModule m
ENTRY e {
  q = bf16[2,1,8,64] parameter(0)
  k = bf16[2,256,1,64] parameter(1)
  ROOT o = bf16[2,1,8,64] decode-attention(q, k, k), score_scale="0.125"
})");
  EXPECT_THAT(fusemm("explain attention.hlo --target sm_100 --kernel tcgen05").err,
              Mentions("'tcgen05' applies to no step"));
  EXPECT_THAT(succeeds("explain attention.hlo --target sm_100 --kernel 'attention tcgen05'"),
              Mentions("attention tcgen05 queries="));
}

TEST_F(ExplainCommand, ADamagedTuningFileIsReportedAndLeft) {
  mkdir(path("cache").c_str(), S_IRWXU);
  write("cache/tuning.json", "{\"version\": 1, \"rec");
  const Outcome outcome = fusemm("explain job.hlo --constant 1 --json");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, Mentions("warning", "tuning.json", "damaged"));
  EXPECT_THAT(outcome.out, testing::StartsWith("{"));
  EXPECT_EQ(read("cache/tuning.json"), "{\"version\": 1, \"rec");
}

TEST_F(CompileCommand, FillsTheCacheAndDumps) {
  if (!has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  const std::string words = "compile job.hlo --constant 1 --backend native";
  EXPECT_THAT(succeeds(words), Mentions("compiled", "for sm_90"));
  EXPECT_THAT(succeeds(words + " --dump a/b && cat a/b/0_*.cu a/b/0_*.log >>out"),
              testing::AllOf(Mentions("cached", "__global__", "registers"), Not(HasSubstr("  compiled"))));
}

TEST_F(BenchCommand, WritesARowForEachCase) {
  write("s.csv", "case,family\r\n2x16x32,bf16\r\n\r\n1x2x3x4,prefill\r\n3x8x130,w4a8\r\n2x128x128,mlp_fp8_block\r\n");
  EXPECT_THAT(succeeds("bench --suite s.csv --device cpu --csv rows"), HasSubstr("not built: prefill"));
  EXPECT_THAT(read("rows"), testing::MatchesRegex("family,case,backend,us,relative_error,kernel\n"
                                                  "bf16,2x16x32,cpu,[0-9.]+,[0-9.]+e-03,interpreted\n"
                                                  "mlp_fp8_block,2x128x128,cpu,[0-9.]+,[0-9.]+e-03,"
                                                  "interpreted \\+ interpreted \\+ interpreted\n"
                                                  "w4a8,3x8x130,cpu,[0-9.]+,[0-9.]+e-03,interpreted\n"));
  succeeds("bench job.hlo --constant 1 --device cpu --csv rows");
  EXPECT_THAT(read("rows"), HasSubstr("\nprogram,job.hlo,cpu,"));
}

TEST_F(BenchCommand, KeepsTheRowsBeforeAFailure) {
  // The second case's activations exceed the address space.
  EXPECT_THAT(fails("bench --family bf16 --case 2x8x16 20000000x8x20000000 --device cpu --csv rows"),
              HasSubstr("memory"));
  EXPECT_THAT(read("rows"), HasSubstr("bf16,2x8x16,cpu,"));
}

TEST_F(BenchCommand, BadSelectionsAreNamed) {
  write("s.csv", "family,case\nbf16,1x2\n");
  EXPECT_THAT(fails("bench"), HasSubstr("--suite"));
  EXPECT_THAT(fails("bench job.hlo --suite s.csv"), HasSubstr("--suite"));
  EXPECT_THAT(fails("bench --suite s.csv"), Mentions("s.csv:2", "1x2"));
  EXPECT_THAT(fails("bench --suite job.hlo"), Mentions("job.hlo:1", "family"));
  EXPECT_THAT(fails("bench --case 1x0x8"), HasSubstr("1x0x8"));
  EXPECT_THAT(fails("bench --case 1x8x8 --family prefill"), Mentions("prefill", "w4a16"));
  EXPECT_THAT(fails("bench --case 1x8x8 --family decode_fp8"), Mentions("1x8x8", "KV heads"));
}

TEST_F(GpuCommands, RunTuneAndBenchTheMainJob) {
  if (const auto reason = cuda::unavailable_reason()) GTEST_SKIP() << *reason;
  environment_ = "";
  EXPECT_THAT(succeeds("run job.hlo --constant 1 --device cuda --check"), HasSubstr("in 1 step"));
  EXPECT_THAT(succeeds("tune job.hlo --constant 1 --all"), Mentions("[winner]", "[cost model]"));
  EXPECT_TRUE(exists("cache/tuning.json"));
  succeeds("bench job.hlo --constant 1 --backend native --csv rows");
  EXPECT_THAT(read("rows"), testing::ContainsRegex("program,job.hlo,native,[^,]+,[^,]+,(tiled|streamed|mma) "));
}

}  // namespace
}  // namespace fusemm::cli
