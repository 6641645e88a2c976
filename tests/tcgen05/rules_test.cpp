// Tests of the model itself: what is legal gives the right numbers, and what is not traps.
#include <gmock/gmock.h>
#include <unistd.h>

#include <bit>
#include <cstdint>
#include <iostream>
#include <optional>
#include <vector>

#include "cuda/kernel.h"
#include "support/files.h"
#include "tests/support/gpu.h"
#include "tests/tcgen05/model/decode.cuh"
#include "tests/tcgen05/modelled.h"
#include "tests/tcgen05/probe.cuh"

namespace fusemm::tcgen05_test {
namespace {

namespace model = device::tcgen05::model;
using ::testing::HasSubstr;

constexpr unsigned instruction_of(unsigned m, unsigned n) { return 1u << 4 | n / 8 << 17 | m / 16 << 24; }

constexpr uint64_t descriptor_of(unsigned start, uint64_t leading, uint64_t stride, unsigned width) {
  const uint64_t mode = width == 128 ? 2 : width == 64 ? 4 : width == 32 ? 6 : 0;
  return start / 16 | leading / 16 << 16 | stride / 16 << 32 | uint64_t{1} << 46 | mode << 61;
}

std::string text_of(const char* problem) { return problem ? problem : ""; }

TEST(Rules, RefuseIllegalInstructions) {
  const auto problem = [](unsigned word) { return text_of(model::problem_with_instruction(word)); };
  for (const unsigned word : {instruction_of(64, 8), instruction_of(128, 256)}) EXPECT_EQ(problem(word), "");
  for (const unsigned word :
       {instruction_of(32, 64), instruction_of(64, 0), instruction_of(64, 264), instruction_of(128, 24)})
    EXPECT_THAT(problem(word), HasSubstr("an illegal shape"));
  const unsigned legal = instruction_of(128, 64);
  for (const int bit : {3, 6, 23, 29}) EXPECT_THAT(problem(legal | 1u << bit), HasSubstr("reserved bits"));
  for (const int bit : {5, 8, 11}) EXPECT_THAT(problem(legal | 1u << bit), HasSubstr("an illegal type"));
  for (const int bit : {2, 4, 7, 30}) EXPECT_THAT(problem(legal ^ 1u << bit), HasSubstr("not modelled"));
}

TEST(Rules, RefuseIllegalMatrices) {
  const auto problem = [](uint64_t descriptor, bool is_mn_major = false) {
    return text_of(model::problem_with_matrix(descriptor, is_mn_major, 128));
  };
  const uint64_t legal = descriptor_of(2048 + 96, 16, 1024, 128);
  EXPECT_EQ(problem(legal), "");
  for (const int bit : {14, 30, 46, 47, 53}) EXPECT_THAT(problem(legal ^ uint64_t{1} << bit), HasSubstr("reserved"));
  for (const int bit : {49, 52}) EXPECT_THAT(problem(legal | uint64_t{1} << bit), HasSubstr("not modelled"));
  EXPECT_THAT(problem(legal | uint64_t{1} << 61), HasSubstr("an illegal swizzle"));
  EXPECT_THAT(problem(descriptor_of(2048 + 112, 16, 1024, 128)), HasSubstr("misaligned"));
  EXPECT_THAT(problem(descriptor_of(2048 + 512, 16, 1024, 128)), HasSubstr("misaligned"));
  EXPECT_THAT(problem(descriptor_of(2048, 16, 512, 128)), HasSubstr("misaligned"));
  EXPECT_THAT(problem(descriptor_of(2048, 512, 1024, 128), true), HasSubstr("misaligned"));
}

TEST(Rules, RefuseIllegalPlacesInTensorMemory) {
  const model::Instruction half = model::decode_instruction(instruction_of(64, 64));
  const model::Instruction full = model::decode_instruction(instruction_of(128, 64));
  const model::Instruction transposed = model::decode_instruction(instruction_of(128, 64) | 1u << 15);
  EXPECT_EQ(text_of(model::problem_with_d(16 << 16, half)), "");
  EXPECT_THAT(text_of(model::problem_with_d(16 << 16, full)), HasSubstr("an illegal lane alignment"));
  EXPECT_THAT(text_of(model::problem_with_d(2, full)), HasSubstr("a multiple of 4 columns"));
  EXPECT_THAT(text_of(model::problem_with_a(66, 0, full)), HasSubstr("a multiple of 4 columns"));
  EXPECT_THAT(text_of(model::problem_with_a(64, 16 << 16, half)), HasSubstr("differ in lane alignment"));
  EXPECT_THAT(text_of(model::problem_with_a(64, 0, transposed)), HasSubstr("a transposed A"));
  EXPECT_EQ(text_of(model::problem_with_transfer({48 << 16, 16, 8}, 1)), "");
  EXPECT_THAT(text_of(model::problem_with_transfer({48 << 16, 32, 8}, 1)), HasSubstr("outside the warp's quarter"));
  for (const unsigned columns : {16, 96, 1024}) EXPECT_NE(text_of(model::problem_with_column_count(columns)), "");
}

struct Layout {
  unsigned width = 128;  ///< Of the swizzle, or 16.
  bool is_mn_major = false;
};

struct Case {
  Mistake mistake = Mistake::kNone;
  unsigned m = 128, n = 32, lane = 0;
  bool is_bf16 = false;
  std::optional<Layout> a;  ///< None in tensor memory.
  Layout b;
  unsigned columns = 256, blocks = 1;
  unsigned b_displacement = 0;
};

// Small integers, so that every sum is exact.
int a_value(unsigned row, unsigned k) { return static_cast<int>((row * 37 + k * k * 11 + row * k) % 131) - 65; }
int b_value(unsigned column, unsigned k) { return static_cast<int>((column * 29 + k * 53 + column * k) % 137) - 68; }

uint16_t encode(int value, bool is_bf16) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (is_bf16 || value == 0) return bits >> 16;
  return (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - ((127 - 15) << 23)) >> 13;
}

/// Writes an operand as the TMA would, and not by the model's formula: in panels that are `layout.width` bytes wide.
Operand lay_out(std::vector<uint16_t>& image, unsigned start, Layout layout, unsigned extent, bool is_bf16,
                int (*value)(unsigned, unsigned)) {
  const auto [width, is_mn_major] = layout;
  const unsigned panel = (is_mn_major ? kDepth : extent) * width;
  for (unsigned mn = 0; mn < extent; ++mn) {
    for (unsigned k = 0; k < kDepth; ++k) {
      const unsigned row = is_mn_major ? k : mn, byte = 2 * (is_mn_major ? mn : k);
      const unsigned chunk = (byte % width / 16) ^ (row * width / 128 % (width / 16));
      image.at((start + byte / width * panel + row * width + chunk * 16 + byte % 16) / 2) =
          encode(value(mn, k), is_bf16);
    }
  }
  if (!is_mn_major) return {descriptor_of(start, panel, 8 * width, width), (32 / width * panel + 32 % width) / 16};
  return {width == 16 ? descriptor_of(start, 8 * width, panel, width) : descriptor_of(start, panel, 8 * width, width),
          width};
}

cuda::DeviceBuffer uploaded(const std::vector<uint16_t>& elements) {
  cuda::DeviceBuffer buffer(2 * elements.size());
  cuda::upload(buffer.data(), std::as_bytes(std::span(elements)));
  return buffer;
}

plan::KernelSource probe_source() { return {"probe", read_file("tests/tcgen05/probe.cuh")}; }

/// Returns the D of every block. The launches overlap, and all write the same.
std::vector<float> run(const Case& c, int launches = 1) {
  const Modelled modelled;
  std::vector<uint16_t> image(kImageBytes / 2), a_rows;
  for (unsigned i = 0; i < c.m * kDepth; ++i) a_rows.push_back(encode(a_value(i / kDepth, i % kDepth), c.is_bf16));
  Job job{.mistake = c.mistake, .columns = c.columns, .m = c.m, .n = c.n, .lane = c.lane};
  job.instruction = instruction_of(c.m, c.n) | c.is_bf16 << 7 | c.is_bf16 << 10 | (c.a && c.a->is_mn_major) << 15 |
                    c.b.is_mn_major << 16;
  if (c.a) job.a = lay_out(image, 0, *c.a, c.m, c.is_bf16, a_value);
  job.b = lay_out(image, kImageBytes / 2, c.b, c.n, c.is_bf16, b_value);
  job.b.descriptor += c.b_displacement / 16;

  std::vector<float> d(std::size_t{c.blocks} * c.m * c.n);
  const cuda::DeviceBuffer device_image = uploaded(image), device_a = uploaded(a_rows), device_d(4 * d.size());
  cuda::fill(device_d.data(), std::byte{0xff}, device_d.size());
  job.image = reinterpret_cast<const unsigned*>(device_image.data());
  job.a_rows = c.a ? nullptr : reinterpret_cast<const unsigned*>(device_a.data());
  job.d_rows = reinterpret_cast<unsigned*>(device_d.data());

  const cuda::Kernel kernel(cuda::compile(probe_source(), cuda::current_target()));
  void* arguments[] = {&job};
  for (int i = 0; i < launches; ++i)
    kernel.launch({.grid = {c.blocks, 1, 1}, .shared_bytes = kImageBytes + 16, .pdl = i > 0}, arguments, nullptr);
  cuda::synchronize(nullptr);
  cuda::download(std::as_writable_bytes(std::span(d)), device_d.data());
  return d;
}

void expect_right(const Case& c, int launches = 1) {
  SCOPED_TRACE(::testing::Message() << c.m << "x" << c.n << " at lane " << c.lane << ", B of width " << c.b.width
                                    << (c.b.is_mn_major ? ", MN-major" : ", K-major"));
  const std::vector<float> d = run(c, launches);
  for (unsigned i = 0; i < c.m * c.n; ++i) {
    int sum = 0;
    for (unsigned k = 0; k < kDepth; ++k) sum += a_value(i / c.n, k) * b_value(i % c.n, k);
    for (unsigned block = 0; block < c.blocks; ++block)
      ASSERT_EQ(d[block * c.m * c.n + i], std::popcount(block) % 2 ? -sum : sum) << "at " << i << " of block " << block;
  }
}

#ifndef FUSEMM_CPU_ONLY
TEST(Model, CompilesWithoutAGpu) {
  const Modelled modelled;
  EXPECT_FALSE(cuda::compile(probe_source(), plan::target_named("sm_100"))->code.empty());
}
#endif

TEST(GpuModel, MultipliesEveryLayoutOfSharedMemory) {
  SKIP_WITHOUT_HOPPER();
  for (const unsigned width : {16, 32, 64, 128}) {
    for (const bool is_mn_major : {false, true}) {
      const Layout one{width, is_mn_major}, other{width, !is_mn_major};
      expect_right({.m = 128, .n = 128, .a = one, .b = one});
      expect_right({.m = 64, .n = 48, .is_bf16 = true, .a = other, .b = one});
    }
  }
}

TEST(GpuModel, MultipliesAnAInTensorMemory) {
  SKIP_WITHOUT_HOPPER();
  expect_right({.m = 128, .n = 128, .is_bf16 = true, .b = {.is_mn_major = true}});
  for (const unsigned lane : {0, 16}) expect_right({.m = 64, .n = 64, .lane = lane, .b = {.is_mn_major = true}});
}

// An SM holds more of these blocks than it has columns for, and they come from two launches.
TEST(GpuModel, SharesAnSmsColumnsAmongItsBlocks) {
  SKIP_WITHOUT_HOPPER();
  const unsigned blocks = 3 * cuda::current_target().sm_count;
  for (const unsigned columns : {256, 512}) expect_right({.m = 64, .n = 16, .columns = columns, .blocks = blocks}, 2);
}

[[noreturn]] void run_and_exit(const Case& c) {
  try {
    run(c);
  } catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
    _exit(1);
  }
  _exit(0);
}

struct Trap {
  const char* name;
  Case with;
  const char* rule;
};

void PrintTo(const Trap& trap, std::ostream* stream) { *stream << trap.name; }

const Trap kTraps[] = {
    {"IllegalShape", {.n = 24}, "an illegal shape"},
    {"OperandOutside", {.b_displacement = 16 << 10}, "an operand outside"},
    {"UnallocatedColumns", {.columns = 128}, "columns that are not allocated"},
    {"ForeignLanes", {Mistake::kForeignLanes}, "a lane outside the warp's quarter"},
    {"DifferentAddresses", {Mistake::kDifferentAddresses}, "the threads of a warp give different operands"},
    {"PartialWarp", {Mistake::kPartialWarp}, "only part of a warp"},
    {"NoWaitForStores", {Mistake::kNoWaitForStores}, "a product races with a store"},
    {"NoSyncAfterStores", {Mistake::kNoSyncAfterStores}, "a product races with a store"},
    {"OverlappingProducts", {Mistake::kOverlappingProducts}, "two products that conflict"},
    {"NoCommit", {Mistake::kNoCommit}, "a wait for a phase that never completes"},
    {"NoWaitForCommit", {Mistake::kNoWaitForCommit}, "a load of a product's result before its commit"},
    {"StaleParity", {Mistake::kStaleParity}, "a load of a product's result before its commit"},
    {"SecondCommit", {Mistake::kSecondCommit}, "a commit may overtake a wait"},
    {"NoSyncAfterLoads", {Mistake::kNoSyncAfterLoads}, "a product races with a load"},
    {"NoSyncBeforeDeallocation", {Mistake::kNoSyncBeforeDeallocation}, "a deallocation races with a load"},
    {"NoDeallocation", {Mistake::kNoDeallocation}, "a block ends with columns that have not been freed"},
};

class GpuModelTraps : public ::testing::TestWithParam<Trap> {};

// A trap ends the context, so each needs a process of its own.
TEST_P(GpuModelTraps, NamesTheRule) {
  SKIP_WITHOUT_HOPPER();
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run_and_exit(GetParam().with), ::testing::ExitedWithCode(1),
              HasSubstr(std::string("tcgen05 model: ") + GetParam().rule));
}

INSTANTIATE_TEST_SUITE_P(, GpuModelTraps, ::testing::ValuesIn(kTraps), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace fusemm::tcgen05_test
