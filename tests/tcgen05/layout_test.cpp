// Checks the kernel's descriptors and lane maps, and the model's, against values from CUTLASS. Both follow the PTX
// manual, so they could agree in a misreading.
//
// The values come from running CuTe of CUTLASS 4.7.0 (commit 7107b05535f8) on the host:
// - Instructions: UMMA::make_instr_desc.
// - Shared memory: tile_to_shape of the UMMA::Layout_K_* and Layout_MN_* atoms, with the keys first for values, and the
//   descriptors in SM100_MMA_F16BF16_SS's make_fragment_B of those.
// - Tensor memory: make_fragment_C of SM100_MMA_F16BF16_SS and make_fragment_A of _TS, partitioned by make_tmem_copy
//   with SM100_TMEM_LOAD_ and STORE_32dp32b16x and 16dp32b8x, and for A with STORE_32dp32b8x and 16dp32b4x.
// The longer tables have each bit of each coordinate on its own, and all bits together.

#include <gtest/gtest.h>

#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

#include "kernels/attention/tma/tile.cuh"
#include "kernels/common/tcgen05_layout.cuh"
#include "tests/tcgen05/model/decode.cuh"

namespace fusemm::tcgen05_test {
namespace {

namespace tcgen05 = device::tcgen05;
namespace model = tcgen05::model;
using tcgen05::Major;
using tcgen05::Operands;
using enum Major;
using enum Operands;
using Descriptor = unsigned long long;
template <int Lines>
using Tile = device::attention::SlabTile<Lines, 576>;

template <int M, int N>
void expect_instruction(Operands operands, Major b, unsigned word) {
  SCOPED_TRACE(::testing::Message() << M << " x " << N);
  EXPECT_EQ((tcgen05::instruction_descriptor<M, N>(operands, b)), word);
  EXPECT_STREQ(model::problem_with_instruction(word), nullptr);
  const model::Instruction decoded = model::decode_instruction(word);
  EXPECT_EQ(decoded.m, M);
  EXPECT_EQ(decoded.n, N);
  EXPECT_EQ(decoded.is_bf16, operands == BF16);
  EXPECT_EQ(decoded.b_is_mn_major, b == MN);
  EXPECT_FALSE(decoded.a_is_mn_major || decoded.negates);
}

TEST(Tcgen05Layout, DescribesInstructions) {
  expect_instruction<64, 8>(F16, K, 0x04020010);
  expect_instruction<64, 32>(BF16, K, 0x04080490);
  expect_instruction<64, 80>(F16, MN, 0x04150010);
  expect_instruction<64, 248>(BF16, MN, 0x043f0490);
  expect_instruction<64, 256>(F16, MN, 0x04410010);
  expect_instruction<128, 16>(BF16, MN, 0x08050490);
  expect_instruction<128, 64>(F16, K, 0x08100010);
  expect_instruction<128, 128>(BF16, K, 0x08200490);
  expect_instruction<128, 256>(BF16, MN, 0x08410490);
}

TEST(Tcgen05Layout, ModelDecodesTransposedAndNegatedOperands) {
  EXPECT_TRUE(model::decode_instruction(0x04028010).a_is_mn_major);
  EXPECT_TRUE(model::decode_instruction(0x04022010).negates);   // A.
  EXPECT_TRUE(model::decode_instruction(0x04024010).negates);   // B.
  EXPECT_FALSE(model::decode_instruction(0x04026010).negates);  // Both.
}

template <int Lines>
Descriptor descriptor_of(unsigned tile, Major major, int block) {
  return tcgen05::matrix_descriptor(tile, major, Tile<Lines>::kSlabBytes) +
         (major == K ? Tile<Lines>::dimensions(block) : Tile<Lines>::lines(block));
}

template <int Lines>
void expect_blocks(Major major, unsigned tile, std::initializer_list<std::pair<int, Descriptor>> blocks) {
  for (const auto& [block, descriptor] : blocks)
    EXPECT_EQ(descriptor_of<Lines>(tile, major, block), descriptor) << Lines << " lines, block " << block;
}

TEST(Tcgen05Layout, DescribesQueriesAndKeys) {
  expect_blocks<32>(K, 0x2a800, {{0, 0x4000404000012a80}, {35, 0x4000404000013286}});
  expect_blocks<64>(K, 0x15400, {{0, 0x4000404000011540}, {35, 0x4000404000012546}});
  expect_blocks<128>(K, 0x400,
                     {{0, 0x4000404000010040},
                      {1, 0x4000404000010042},
                      {2, 0x4000404000010044},
                      {3, 0x4000404000010046},
                      {4, 0x4000404000010440},
                      {8, 0x4000404000010840},
                      {16, 0x4000404000011040},
                      {32, 0x4000404000012040},
                      {35, 0x4000404000012046}});
}

// For 256 dimensions. With a single slab CUTLASS leaves the distance between slabs at 0, and we do not. Nothing is that
// far away then.
TEST(Tcgen05Layout, DescribesValues) {
  expect_blocks<32>(MN, 0x2a800, {{0, 0x4000404001002a80}, {1, 0x4000404001002b00}});
  expect_blocks<64>(MN, 0x15400, {{0, 0x4000404002001540}, {3, 0x40004040020016c0}});
  expect_blocks<128>(MN, 0x400,
                     {{0, 0x4000404004000040},
                      {1, 0x40004040040000c0},
                      {2, 0x4000404004000140},
                      {4, 0x4000404004000240},
                      {7, 0x40004040040003c0}});
}

struct Element {
  unsigned line, dimension, address;
};

/// CUTLASS has an element at the same address with either major.
template <int Lines>
void expect_elements(unsigned tile, std::initializer_list<Element> elements) {
  std::vector<char> memory(Tile<Lines>::kBytes);
  const auto read_at = [&](Major major, unsigned mn, unsigned k) {
    return model::element_address(model::decode_matrix(descriptor_of<Lines>(tile, major, k / 16)), major == MN, mn,
                                  k % 16);
  };
  for (const auto [line, dimension, address] : elements) {
    SCOPED_TRACE(::testing::Message() << "line " << line << " of " << Lines << ", dimension " << dimension);
    const char* chunk = Tile<Lines>::chunk_at(memory.data(), line, dimension / 8);
    EXPECT_EQ(tile + (chunk - memory.data()) + dimension % 8 * 2, address);
    EXPECT_EQ(read_at(K, line, dimension), address);
    EXPECT_EQ(read_at(MN, dimension, line), address);
  }
}

TEST(Tcgen05Layout, PlacesElementsInSharedMemory) {
  expect_elements<32>(0x2a800, {{0, 64, 0x2b800}, {21, 171, 0x2d286}, {31, 575, 0x3378e}});
  expect_elements<64>(0x15400, {{0, 64, 0x17400}, {42, 85, 0x1890a}, {63, 575, 0x2738e}});
  expect_elements<128>(
      0x400, {{0, 0, 0x400},    {1, 0, 0x490},     {2, 0, 0x520},     {4, 0, 0x640},       {8, 0, 0x800},
              {16, 0, 0xc00},   {32, 0, 0x1400},   {64, 0, 0x2400},   {0, 1, 0x402},       {0, 2, 0x404},
              {0, 4, 0x408},    {0, 8, 0x410},     {0, 16, 0x420},    {0, 32, 0x440},      {0, 64, 0x4400},
              {0, 128, 0x8400}, {0, 256, 0x10400}, {0, 512, 0x20400}, {127, 255, 0x1038e}, {127, 575, 0x2438e}});
}

/// An operand of 256 x 128 elements at address 1024. `first` and `last` describe its first and last K blocks. The
/// offsets, in bytes, are of elements 1, 2, 4 and so on along M or N, then along K, and then of the last element.
void expect_operand(Major major, unsigned width, Descriptor first, Descriptor last,
                    const std::vector<unsigned>& offsets) {
  SCOPED_TRACE(::testing::Message() << (major == MN ? "MN" : "K") << "-major, width " << width);
  const auto offset_of = [&](Descriptor block, unsigned mn, unsigned k) {
    EXPECT_STREQ(model::problem_with_matrix(block, major == MN, 256), nullptr);
    return model::element_address(model::decode_matrix(block), major == MN, mn, k) - 1024;
  };
  EXPECT_EQ(model::decode_matrix(first).width, width);
  for (int bit = 0; bit < 8; ++bit) EXPECT_EQ(offset_of(first, 1 << bit, 0), offsets[bit]);
  for (int bit = 0; bit < 4; ++bit) EXPECT_EQ(offset_of(first, 0, 1 << bit), offsets[8 + bit]);
  EXPECT_EQ(offset_of(last, 255, 15), offsets.back());
}

TEST(Tcgen05Layout, ModelFindsElementsWithEverySwizzle) {
  expect_operand(K, 16, 0x400801000040, 0x400801000e40, {16, 32, 64, 128, 256, 512, 1024, 2048, 2, 4, 8, 4096, 65534});
  expect_operand(K, 32, 0xc000401000010040, 0xc000401000010e40,
                 {32, 64, 144, 256, 512, 1024, 2048, 4096, 2, 4, 8, 16, 65518});
  expect_operand(K, 64, 0x8000402000010040, 0x8000402000010c42,
                 {64, 144, 288, 512, 1024, 2048, 4096, 8192, 2, 4, 8, 16, 65486});
  expect_operand(K, 128, 0x4000404000010040, 0x4000404000010846,
                 {144, 288, 576, 1024, 2048, 4096, 8192, 16384, 2, 4, 8, 16, 65422});
  expect_operand(MN, 16, 0x400801000040, 0x400801000e40, {2, 4, 8, 128, 256, 512, 1024, 2048, 16, 32, 64, 4096, 65534});
  expect_operand(MN, 32, 0xc000410000100040, 0xc000410000100e40,
                 {2, 4, 8, 16, 256, 512, 1024, 2048, 32, 64, 144, 4096, 65518});
  expect_operand(MN, 64, 0x8000410000200040, 0x8000410000200e40,
                 {2, 4, 8, 16, 32, 512, 1024, 2048, 64, 144, 288, 4096, 65486});
  expect_operand(MN, 128, 0x4000410000400040, 0x4000410000400e40,
                 {2, 4, 8, 16, 32, 64, 1024, 2048, 144, 288, 576, 4096, 65422});
}

/// One register in the load or store of a block of 16 elements in each row.
struct Word {
  unsigned thread, block, index;
  unsigned address;       ///< The instruction's.
  unsigned row, element;  ///< Of a pair, the one in the low half.
  unsigned lane, column;  ///< Where the product has that element.
};

template <int M, int Bits>
void expect_words(std::span<const Word> words, int first_lane = 0) {
  using Rows = tcgen05::Rows<M>;
  constexpr int kPerWord = 32 / Bits, kBlockColumns = 16 / kPerWord, kCount = kBlockColumns * Rows::kLanes / 32;
  for (const Word& word : words) {
    SCOPED_TRACE(::testing::Message() << "thread " << word.thread << ", block " << word.block << ", word "
                                      << word.index);
    const int warp = word.thread / 32, thread = word.thread % 32, first_column = kBlockColumns * word.block;
    EXPECT_EQ(tcgen05::address_of(first_lane + Rows::first_lane(warp), first_column), word.address);
    EXPECT_EQ(warp * Rows::kLanes + Rows::row(thread), word.row);
    EXPECT_EQ(kPerWord * (first_column + Rows::column(thread, word.index, kCount)), word.element);

    const model::Transfer transfer{.address = word.address, .lanes = Rows::kLanes, .count = kCount};
    EXPECT_STREQ(model::problem_with_transfer(transfer, warp), nullptr);
    const model::Cell multiplied =
        Bits == 32 ? model::cell_of_d(tcgen05::address_of(first_lane, 0), M, word.row, word.element)
                   : model::cell_of_a(tcgen05::address_of(first_lane, first_column), M, word.row, word.element % 16);
    for (const model::Cell cell : {model::cell_of_word(transfer, thread, word.index), multiplied})
      EXPECT_EQ(std::pair(cell.lane, cell.column), std::pair(word.lane, word.column));
  }
}

TEST(Tcgen05Layout, MapsAccumulatorsOf128Rows) {
  constexpr Word kWords[]{{1, 0, 0, 0, 1, 0, 1, 0},           {2, 0, 0, 0, 2, 0, 2, 0},
                          {4, 0, 0, 0, 4, 0, 4, 0},           {8, 0, 0, 0, 8, 0, 8, 0},
                          {16, 0, 0, 0, 16, 0, 16, 0},        {32, 0, 0, 0x200000, 32, 0, 32, 0},
                          {64, 0, 0, 0x400000, 64, 0, 64, 0}, {0, 1, 0, 0x10, 0, 16, 0, 16},
                          {0, 2, 0, 0x20, 0, 32, 0, 32},      {0, 4, 0, 0x40, 0, 64, 0, 64},
                          {0, 8, 0, 0x80, 0, 128, 0, 128},    {0, 0, 1, 0, 0, 1, 0, 1},
                          {0, 0, 2, 0, 0, 2, 0, 2},           {0, 0, 4, 0, 0, 4, 0, 4},
                          {0, 0, 8, 0, 0, 8, 0, 8},           {127, 15, 15, 0x6000f0, 127, 255, 127, 255}};
  expect_words<128, 32>(kWords);
}

TEST(Tcgen05Layout, MapsAccumulatorsOf64Rows) {
  constexpr Word kWords[]{
      {1, 0, 0, 0, 1, 0, 1, 0},           {2, 0, 0, 0, 2, 0, 2, 0},        {4, 0, 0, 0, 4, 0, 4, 0},
      {8, 0, 0, 0, 8, 0, 8, 0},           {16, 0, 0, 0, 0, 8, 0, 8},       {32, 0, 0, 0x200000, 16, 0, 32, 0},
      {64, 0, 0, 0x400000, 32, 0, 64, 0}, {0, 1, 0, 0x10, 0, 16, 0, 16},   {0, 2, 0, 0x20, 0, 32, 0, 32},
      {0, 4, 0, 0x40, 0, 64, 0, 64},      {0, 8, 0, 0x80, 0, 128, 0, 128}, {0, 0, 1, 0, 0, 1, 0, 1},
      {0, 0, 2, 0, 0, 2, 0, 2},           {0, 0, 4, 0, 0, 4, 0, 4},        {127, 15, 7, 0x6000f0, 63, 255, 111, 255}};
  expect_words<64, 32>(kWords);
}

// CUTLASS puts a second accumulator there only if A is in shared memory. The manual allows it for either kind.
TEST(Tcgen05Layout, MapsAccumulatorsInTheFreeLanes) {
  constexpr Word kWords[]{
      {0, 0, 0, 0x100000, 0, 0, 16, 0}, {16, 0, 0, 0x100000, 0, 8, 16, 8}, {127, 15, 7, 0x7000f0, 63, 255, 127, 255}};
  expect_words<64, 32>(kWords, tcgen05::Rows<64>::kLanes);
}

TEST(Tcgen05Layout, MapsWeightsOf128Rows) {
  constexpr Word kWords[]{{1, 0, 0, 0, 1, 0, 1, 0},           {2, 0, 0, 0, 2, 0, 2, 0},
                          {4, 0, 0, 0, 4, 0, 4, 0},           {8, 0, 0, 0, 8, 0, 8, 0},
                          {16, 0, 0, 0, 16, 0, 16, 0},        {32, 0, 0, 0x200000, 32, 0, 32, 0},
                          {64, 0, 0, 0x400000, 64, 0, 64, 0}, {0, 1, 0, 0x8, 0, 16, 0, 8},
                          {0, 2, 0, 0x10, 0, 32, 0, 16},      {0, 4, 0, 0x20, 0, 64, 0, 32},
                          {0, 0, 1, 0, 0, 2, 0, 1},           {0, 0, 2, 0, 0, 4, 0, 2},
                          {0, 0, 4, 0, 0, 8, 0, 4},           {127, 7, 7, 0x600038, 127, 126, 127, 63}};
  expect_words<128, 16>(kWords);
}

TEST(Tcgen05Layout, MapsWeightsOf64Rows) {
  constexpr Word kWords[]{{1, 0, 0, 0, 1, 0, 1, 0},
                          {2, 0, 0, 0, 2, 0, 2, 0},
                          {4, 0, 0, 0, 4, 0, 4, 0},
                          {8, 0, 0, 0, 8, 0, 8, 0},
                          {16, 0, 0, 0, 0, 8, 0, 4},
                          {32, 0, 0, 0x200000, 16, 0, 32, 0},
                          {64, 0, 0, 0x400000, 32, 0, 64, 0},
                          {0, 1, 0, 0x8, 0, 16, 0, 8},
                          {0, 2, 0, 0x10, 0, 32, 0, 16},
                          {0, 4, 0, 0x20, 0, 64, 0, 32},
                          {0, 0, 1, 0, 0, 2, 0, 1},
                          {0, 0, 2, 0, 0, 4, 0, 2},
                          {127, 7, 3, 0x600038, 63, 126, 111, 63}};
  expect_words<64, 16>(kWords);
}

}  // namespace
}  // namespace fusemm::tcgen05_test
