#include "tests/portable/matmuls.h"

#include <algorithm>
#include <random>

#include "backends/native/kernels.h"
#include "plan/footprint.h"

namespace fusemm::portable_test {
namespace {

using enum DType;
using plan::Batch;
using plan::Column;
using plan::Row;

plan::Access add_array(plan::Plan& plan, const Array& array, const plan::Point& extent) {
  const int64_t rows = ceil_div(extent[Row], array.block_rows);
  const int64_t columns = ceil_div(extent[Column], array.block_k);
  const int64_t pitch = (array.transposed ? rows : columns) + array.padding;
  int64_t size = pitch * (array.transposed ? columns : rows);
  plan::Access access{.buffer = static_cast<int>(plan.buffers.size()), .dtype = array.dtype, .base = array.base};
  access.terms = {{Row, array.transposed ? 1 : pitch, array.block_rows},
                  {Column, array.transposed ? pitch : 1, array.block_k}};
  if (array.reversed) {
    access.base += (columns - 1) * access.terms[1].stride;
    access.terms[1].stride *= -1;
  }
  if (array.fragments) {
    size = round_up(rows, 16) * round_up(columns, 16);
    access.terms = {{Row, 8, 1, 8},    {Row, 2, 8, 2},     {Row, 16 * round_up(columns, 16), 16},
                    {Column, 4, 1, 2}, {Column, 64, 2, 4}, {Column, 1, 8, 2},
                    {Column, 256, 16}};
  }
  if (!array.shared) access.terms.insert(access.terms.begin(), {Batch, size});
  std::erase_if(access.terms,
                [&](const plan::Term& term) { return term.stride == 0 || term.divisor >= extent[term.axis]; });
  const int64_t elements = columns == 0 ? 0 : plan::exact_range(access, extent).highest + 1;
  plan.buffers.push_back({.role = plan::Buffer::Role::Parameter,
                          .index = access.buffer - 1,
                          .bytes = ir::bytes_of(array.dtype, elements),
                          .alignment = array.alignment});
  return access;
}

plan::Operand add_operand(plan::Plan& plan, const Side& side, const plan::Point& extent) {
  plan::Operand operand{.data = add_array(plan, side.data, extent), .constant_zero = side.constant_zero};
  if (side.scale) operand.scale = add_array(plan, *side.scale, extent);
  if (side.zero) operand.zero = add_array(plan, *side.zero, extent);
  if (side.offset) operand.offset = add_array(plan, *side.offset, extent);
  return operand;
}

void scatter(std::vector<std::byte>& memory, const plan::Access& access, const plan::Point& extent,
             const std::vector<double>& choices) {
  std::minstd_rand random(access.buffer);
  for (int64_t line = 0; line < extent[Batch] * extent[Row]; ++line) {
    for (plan::Point at{line / extent[Row], line % extent[Row], 0}; at[Column] < extent[Column]; ++at[Column]) {
      host::write_element(memory.data(), access.dtype, access.offset(at),
                          host::convert(choices[random() % choices.size()], access.dtype));
    }
  }
}

}  // namespace

plan::Plan plan_of(const MatmulSpec& spec) {
  plan::Plan plan;
  plan::Matmul matmul{.batch = spec.batch,
                      .m = spec.m,
                      .n = spec.n,
                      .k = spec.k,
                      .compute = spec.compute,
                      .accumulator = spec.accumulator,
                      .precision = spec.precision};
  matmul.epilogue.values = {{.kind = plan::Value::Kind::Accumulator, .dtype = spec.accumulator}};
  matmul.epilogue.stores = {{.access = add_array(plan, {spec.accumulator}, matmul.extent())}};
  plan.buffers[0].role = plan::Buffer::Role::Result;
  plan.buffers[0].index = 0;
  matmul.a = add_operand(plan, spec.a, {spec.batch, spec.m, spec.k});
  matmul.b = add_operand(plan, spec.b, {spec.batch, spec.n, spec.k});
  plan.steps.push_back({.work = matmul});
  return plan;
}

plan::Offer offer_for(const plan::Plan& plan, const plan::Target& target) {
  plan::Offer offer =
      native::offer_portable(std::get<plan::Matmul>(plan.steps[0].work), {plan.steps[0], plan.buffers, target});
  std::ranges::stable_sort(offer.candidates, {}, &plan::Candidate::estimated_us);
  return offer;
}

std::vector<std::vector<std::byte>> contents_of(const plan::Plan& plan) {
  std::vector<std::vector<std::byte>> contents;
  for (const plan::Buffer& buffer : plan.buffers) contents.emplace_back(buffer.bytes, std::byte{0xff});
  const auto& matmul = std::get<plan::Matmul>(plan.steps[0].work);
  for (const plan::Operand* operand : {&matmul.a, &matmul.b}) {
    const plan::Point extent{matmul.batch, operand == &matmul.a ? matmul.m : matmul.n, matmul.k};
    const auto fill = [&](const std::optional<plan::Access>& access, const std::vector<double>& choices) {
      if (access) scatter(contents[access->buffer], *access, extent, choices);
    };
    fill(operand->data, {-8, -7, -5, -3, -2, -1, 0, 1, 2, 3, 4, 6, 7, 12});
    fill(operand->scale, {0.5, 1, 2, -1});
    fill(operand->zero, {0, 1, 3, 6});
    fill(operand->offset, {-2, 0.5, 1});
  }
  return contents;
}

std::vector<MatmulSpec> matmuls() {
  const Array across{.dtype = BF16, .transposed = true};
  const Array groups{.dtype = BF16, .block_k = 32};
  return {
      {"Aligned", 1, 136, 264, 800, {{BF16}}, {{BF16}}},
      {"AlignedTransposed", 2, 136, 264, 531, {across}, {across}},
      {"Odd", 1, 131, 261, 785, {{BF16}}, {{BF16}}},
      {"OddTransposed", 1, 131, 261, 769, {across}, {across}},
      {"BaseOffByOne", 1, 70, 72, 1024, {{.dtype = F16, .alignment = 2}}, {{F16, true, 0, 1}}, F16},
      {"HalfAligned", 3, 33, 36, 516, {{.dtype = F16, .shared = true}}, {{F16, true}}, F16},
      {"ShortLines", 2, 3, 5, 600, {across}, {across}},
      {"OneElement", 1, 1, 1, 1, {{BF16}}, {{BF16}}},
      {"EmptyK", 2, 19, 35, 0, {{BF16}}, {{BF16}}},
      {"ManyBands", 1, 2200, 40, 70, {{BF16}}, {{BF16}}},
      {"Reversed", 1, 40, 51, 790, {{.reversed = true}}, {{.transposed = true, .reversed = true}}},
      {"Stride129Bytes", 1, 67, 129, 800, {{S8, true, 62}}, {{S8, true}}, S8, S32},
      {"OddInt8", 1, 67, 45, 801, {{.dtype = S8, .alignment = 1}}, {{S8, false, 15}}, S8, F32},
      {"Fp8", 1, 131, 80, 528, {{E4M3}}, {{E5M2, true}}, E4M3},
      {"Fp8ByInt4", 1, 20, 75, 801, {{E4M3, false, 2}}, {{S4}}, E4M3},
      {"Fp8Blocks",
       1,
       131,
       264,
       400,
       {{E4M3}, Array{.dtype = F32, .transposed = true, .block_k = 128}},
       {{E4M3}, Array{.dtype = F32, .block_rows = 128, .block_k = 128}},
       E4M3},
      {"Tf32", 1, 131, 70, 401, {{F32}}, {{F32, true}}, F32},
      {"OddTf32", 1, 131, 69, 400, {{F32, true}}, {{F32}}, F32},
      {"WholeF32", 2, 131, 69, 203, {{F32}}, {{F32, true}}, F32, F32, Precision::Highest},
      {"F64", 1, 67, 69, 203, {{F64, true}}, {{F64}}, F64, F64},
      {"Integers", 1, 67, 72, 208, {{S32}}, {.data = {U8}, .zero = Array{.dtype = U8, .block_k = 999}}, S32, S32},
      {"Int4Groups", 1, 9, 136, 800, {{BF16}}, {{U4}, groups, Array{.dtype = U4, .block_k = 32}}},
      {"Int4GroupsAcross",
       1,
       9,
       160,
       600,
       {{F16}},
       {{U4, true},
        Array{.dtype = F16, .transposed = true, .block_k = 128},
        Array{.dtype = U4, .transposed = true, .block_k = 128}},
       F16},
      {"OddInt4Groups",
       1,
       35,
       37,
       803,
       {{S4, true}, Array{.block_rows = 2, .block_k = 20}},
       {.data = {U4}, .scale = Array{.block_k = 3}, .offset = groups, .constant_zero = 8}},
      {"Int4Fragments", 1, 16, 72, 560, {{BF16}}, {{.dtype = S4, .fragments = true}, groups}},
  };
}

}  // namespace fusemm::portable_test
