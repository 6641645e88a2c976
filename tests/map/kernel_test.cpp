// The generator alone, on maps that are spelled out by hand.
#include <gmock/gmock.h>

#include <algorithm>

#include "backends/cpu/backend.h"
#include "backends/native/kernels.h"
#include "cuda/jit.h"
#include "fusemm/error.h"
#include "fusemm/evaluate.h"
#include "host/memory.h"
#include "plan/verify.h"
#include "support/parallel.h"
#include "tests/map/samples.h"
#include "tests/support/gpu.h"
#include "tests/support/guarded.h"

namespace fusemm::map_test {
namespace {

using testing::HasSubstr;
using testing::Not;

plan::Candidate candidate_for(const MapBuilder& builder, const plan::Target& target) {
  const plan::Step step = builder.step();
  const plan::Offer offer = native::offer_map(std::get<plan::Map>(step.work), {step, builder.buffers(), target});
  if (offer.candidates.empty()) throw Error(offer.refusal);
  return offer.candidates.front();
}

const Sample& sample_named(std::string_view name) { return *std::ranges::find(samples(), name, &Sample::name); }

std::string text_of(const MapBuilder& builder) {
  return candidate_for(builder, plan::target_named("sm_90")).source().text;
}

TEST(MapKernel, SamplesAreValidPlans) {
  for (const Sample& sample : samples()) {
    const MapBuilder builder = sample.build();
    EXPECT_NO_THROW(plan::verify({.buffers = builder.buffers(), .steps = {builder.step()}})) << sample.name;
  }
}

TEST(MapKernel, TextIsTheSameForEveryRowCount) {
  for (const char* name :
       {"one_column", "short_rows", "gated_silu", "stores_of_every_rank", "quantize_blocks", "normalize_7168",
        "normalize_into_blocks", "softmax_swept", "cast_with_maximum", "column_maxima"}) {
    const Sample& sample = sample_named(name);
    const std::string text = text_of(sample.build(2));
    for (const int64_t rows : {3, 16, 1000, 16384}) EXPECT_EQ(text_of(sample.build(rows)), text) << name << rows;
  }
}

TEST(MapKernel, TransposesMoveRunsAlongBothAxes) {
  const std::string text = text_of(sample_named("transpose_bytes").build());
  EXPECT_THAT(text, HasSubstr("Fetched<e4m3, Piece<16, 1, Along::Rows>"));
  EXPECT_THAT(text, HasSubstr("store<u8, Piece<1, 8, Along::Columns>>"));
}

TEST(MapKernel, ABlockScaleIsLoadedOnceForARun) {
  EXPECT_THAT(text_of(sample_named("dequantize_groups").build()),
              HasSubstr("Fetched<f16, Piece<1, 8, Along::Neither>"));
}

TEST(MapKernel, RowsStayInRegistersWhereTheyFit) {
  const auto kernel = [](std::string_view name) {
    return candidate_for(sample_named(name).build(), plan::target_named("sm_90")).kernel;
  };
  EXPECT_THAT(kernel("normalize_16384"), HasSubstr("whole-row"));
  EXPECT_THAT(kernel("softmax_32768"), HasSubstr("whole-row"));
  EXPECT_THAT(kernel("softmax_swept"), HasSubstr("sweep"));
}

TEST(MapKernel, RefusesMoreTilesThanAGridHolds) {
  const MapBuilder builder = sample_named("quantize_4096").build(int64_t{1} << 32);
  EXPECT_THAT([&] { text_of(builder); }, testing::ThrowsMessage<Error>(HasSubstr("too many for one kernel")));
}

#ifndef FUSEMM_CPU_ONLY
void expect_clean_compilation(std::string_view target_name, std::size_t every) {
  const plan::Target target = plan::target_named(target_name);
  std::vector<std::string> logs(samples().size() / every);
  parallel_for(std::ssize(logs), 1, [&](int64_t n, int64_t) {
    logs[n] = cuda::compile(candidate_for(samples()[n * every].build(), target).source(), target)->log;
  });
  for (std::size_t n = 0; n < logs.size(); ++n) {
    EXPECT_THAT(logs[n], HasSubstr(" 0 bytes stack frame, 0 bytes spill stores")) << samples()[n * every].name;
    EXPECT_THAT(logs[n], Not(HasSubstr("warning"))) << samples()[n * every].name;
  }
}

TEST(MapKernel, CompilesCleanlyForHopper) { expect_clean_compilation("sm_90", 1); }
TEST(MapKernel, CompilesCleanlyForAmpere) { expect_clean_compilation("sm_80", 3); }
#endif

/// One sample's buffers, on the host and on the GPU. Both sets start with the same random contents.
class MirroredBuffers {
 public:
  explicit MirroredBuffers(const MapBuilder& builder) {
    for (const plan::Buffer& buffer : builder.buffers()) {
      const DType dtype = builder.dtype_of(static_cast<plan::BufferId>(types_.size()));
      types_.push_back({dtype, {buffer.bytes * 8 / bits_of(dtype)}});
      host_.push_back(host::to_memory(Tensor::random(types_.back(), types_.size())));
      device_.push_back(std::make_unique<test::GuardedBuffer>(Device::Cuda, buffer.bytes, buffer.alignment));
      device_.back()->write(host_.back());
      host_pointers.push_back(host_.back().data());
      device_pointers.push_back(device_.back()->data());
    }
  }

  /// The two differ in the order of sums and in the last places of functions, which may move a rounding by one step.
  void expect_agreement() const {
    for (std::size_t n = 0; n < types_.size(); ++n) {
      const Tensor got = host::from_memory(types_[n], {}, device_[n]->read("a buffer"));
      const Comparison comparison = compare(got, host::from_memory(types_[n], {}, host_[n]));
      const DType dtype = types_[n].dtype;
      const double step = ir::is_fp8(dtype) ? 0.125 : ir::is_half(dtype) ? 1. / 128 : ir::is_float(dtype) ? 1e-5 : 0;
      EXPECT_TRUE(comparison.mismatched_non_finites == 0 && comparison.worst_error <= step &&
                  comparison.relative_error <= step / 8)
          << "buffer " << n << ": " << to_string(comparison);
    }
  }

  std::vector<void*> host_pointers, device_pointers;

 private:
  std::vector<TensorType> types_;
  std::vector<std::vector<std::byte>> host_;
  std::vector<std::unique_ptr<test::GuardedBuffer>> device_;
};

TEST(GpuMapKernel, SamplesAgreeWithTheCpuBackEnd) {
  SKIP_WITHOUT_GPU();
  const plan::Target target = cuda::current_target();
  parallel_for(std::ssize(samples()), 1, [&](int64_t n, int64_t) {
    cuda::compile(candidate_for(samples()[n].build(), target).source(), target);
  });
  for (const Sample& sample : samples()) {
    const MapBuilder builder = sample.build();
    const plan::Candidate candidate = candidate_for(builder, target);
    SCOPED_TRACE(sample.name + ": " + candidate.kernel);
    const MirroredBuffers buffers(builder);
    test::GuardedBuffer state(Device::Cuda, candidate.state_bytes);
    state.fill(std::byte{0});
    candidate.load()({.buffers = buffers.device_pointers, .state = state.data()});
    cpu::run(builder.step(), buffers.host_pointers);
    cuda::synchronize(nullptr);
    buffers.expect_agreement();
    EXPECT_THAT(state.read("the state"), testing::Each(std::byte{0}));
  }
}

TEST(GpuMapKernel, ReachesPastThirtyTwoBits) {
  SKIP_WITHOUT_GPU();
  constexpr int64_t kColumns = (int64_t{1} << 31) + 64;
  MapBuilder m(2, kColumns);
  const plan::ValueId column =
      m.add({.kind = plan::Value::Kind::Coordinate, .dtype = DType::S64, .axes = plan::bit(plan::Column)});
  const plan::ValueId top = m.apply(ir::Op::ShiftRightArithmetic, {column, m.constant(28, DType::S64)});
  m.store(m.apply(ir::Op::Add, {column, top}), DType::U4, m.row_major());

  const cuda::DeviceBuffer out(kColumns);
  cuda::fill(out.data(), std::byte{0}, out.size());
  const std::array<void*, 1> pointers{out.data()};
  candidate_for(m, cuda::current_target()).load()({.buffers = pointers});
  cuda::synchronize(nullptr);

  std::array<std::byte, 64> tail{};
  cuda::download(tail, out.data() + out.size() - tail.size());
  for (int64_t n = 0; n < 2 * std::ssize(tail); ++n) {
    const int64_t at = kColumns - 2 * std::ssize(tail) + n;
    EXPECT_EQ(std::get<int64_t>(host::read_element(tail.data(), DType::U4, n)), (at + (at >> 28)) % 16) << at;
  }
}

}  // namespace
}  // namespace fusemm::map_test
