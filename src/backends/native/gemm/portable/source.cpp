#include "backends/native/gemm/portable/source.h"

#include <utility>

#include "backends/native/codegen/gather.h"
#include "support/text.h"

namespace fusemm::native::portable {
namespace {

/// What one axis adds to an offset: in bytes, or in elements if they are smaller. Strides have 32 bits where they fit,
/// so that an address takes one multiply-add and need not be kept in registers.
std::string offset_along(Emitter& emitter, const plan::Access& access, plan::Axis axis) {
  const int64_t unit = ir::bytes_of(access.dtype, 1);
  std::vector<std::string> parts;
  if (axis == plan::Batch && access.base != 0) parts.push_back(emitter.arguments().number(access.base * unit));
  for (plan::Term term : access.terms) {
    if (term.axis != axis) continue;
    const int64_t stride = std::exchange(term.stride, 1) * unit;
    const std::string index = emitter.offset({.terms = {term}});
    const std::string factor = stride == unit ? format("{}", unit) : emitter.arguments().number(stride);
    const bool is_narrow = axis != plan::Batch && stride > 0 && stride <= UINT32_MAX;
    parts.push_back(format("{} * {}({})", index, is_narrow ? "uint32" : "int64", factor));
  }
  return parts.empty() ? "0" : join(parts, " + ");
}

/// The struct `name`, which says where an array's elements are.
/// `gathered` is the text of the row that stands for `row`, if that is another.
std::string address(Emitter& emitter, const std::string& name, const plan::Access& access,
                    const std::string& gathered = "") {
  std::string members = format("static DEVICE const char* buffer(const Arguments& p) {{ return {}; }}\n",
                               emitter.arguments().pointer(access.buffer));
  for (const plan::Axis axis : plan::kAxes) {
    members +=
        format("static DEVICE int64 {0}_offset(const Arguments& p, auto {0}) {{ {1}return {2}; }}\n",
               coordinate_name(axis), axis == plan::Row && !gathered.empty() ? format("row = {}; ", gathered) : "",
               offset_along(emitter, access, axis));
  }
  return format("struct {} {{\n{}}};\n\n", name, indent(members));
}

std::string addresses(Emitter& emitter, const std::string& side, const plan::Operand& operand,
                      const std::string& gathered = "") {
  std::string text = address(emitter, side + "Data", operand.data, gathered);
  if (operand.scale) text += address(emitter, side + "Scale", *operand.scale, gathered);
  if (operand.zero) text += address(emitter, side + "Zero", *operand.zero);
  if (operand.offset) text += address(emitter, side + "Offset", *operand.offset);
  if (operand.table) text += address(emitter, side + "Table", *operand.table);
  return text;
}

std::string look_up(std::string_view side, std::optional<DType> table) {
  if (!table) return "code";
  return format("load<{0}>({1}Table::buffer(p) + {1}Table::batch_offset(p, 0), least(code, {2}))", format_name(*table),
                side, plan::kTableSize - 1);
}

std::string operand_struct(std::string_view side, const OperandConfig& operand) {
  const auto alias = [&](std::string_view name, const SourceConfig& source) {
    if (!source.dtype) return format("  using {} = Absent;\n", name);
    return format("  using {0} = Source<{1}{0}, {2}, /*Repeat=*/{3}, /*Vector=*/{4}, /*Realigned=*/{5}>;\n", name, side,
                  format_name(*source.dtype), source.repeat, source.vector, source.realigned);
  };
  std::string text = format("struct {} {{\n", side);
  text += alias("Data", operand.data) + alias("Scale", operand.scale);
  text += alias("Zero", operand.zero) + alias("Offset", operand.offset);
  text += format("  static constexpr bool kHasConstantZero = {};\n", operand.constant_zero != 0);
  text +=
      format("  static DEVICE double constant_zero() {{ return {}; }}\n", literal(operand.constant_zero, DType::F64));
  text += format("  static constexpr bool kHasTable = {};\n", operand.table.has_value());
  text += format("  static DEVICE auto decoded(const Arguments& p, auto code) {{ return {}; }}\n",
                 look_up(side, operand.table));
  text += format("  static constexpr bool kTransposed = {};\n", operand.transposed);
  return text + format("  static constexpr int kWidth = {};\n}};\n", operand.width);
}

}  // namespace

SourceWriter::SourceWriter(const plan::Matmul& matmul, const plan::Request& request)
    : arguments_(matmul.extent()), has_wide_k_(matmul.k > INT32_MAX) {
  Emitter emitter(matmul.epilogue, matmul.extent(), request);
  epilogue_ = generate_epilogue(emitter, matmul);
  addresses_ = addresses(emitter, "A", matmul.a, matmul.a_rows ? gathered_row(emitter, *matmul.a_rows) : "");
  addresses_ += addresses(emitter, "B", matmul.b);
  if (matmul.expert_rows) {
    addresses_ += address(emitter, "Counts", matmul.expert_rows->counts);
    expert_rows_ = matmul.expert_rows->masked ? "Masked<Counts>" : "Contiguous<Counts>";
  }
  arguments_ = emitter.arguments();
}

int64_t SourceWriter::shared_bytes(const Config& config) const {
  return config.stage_bytes() + config.tile.rows * epilogue_.row_bytes + config.tile.columns * epilogue_.column_bytes;
}

plan::KernelSource SourceWriter::source(const Config& config, const plan::Pdl& pdl) const {
  const Arithmetic& arithmetic = config.arithmetic;
  const TileShape& tile = config.tile;
  const bool is_tf32 = arithmetic.tensor_cores && arithmetic.stored == DType::F32;
  std::string members = operand_struct("A", config.a) + operand_struct("B", config.b);
  members += format("using ExpertRows = {};\n", expert_rows_);
  members += format("using Stored = {};\n", is_tf32 ? "tf32" : format_name(arithmetic.stored));
  members += format(
      "template <class StageA, class StageB, int Rows, int Columns>\n"
      "using Warp = {}Warp<StageA, StageB, Rows, Columns>;\n",
      arithmetic.tensor_cores ? "Tensor" : "Scalar");
  members += format("using IndexK = {};\n", has_wide_k_ ? "int64" : "int");
  members +=
      format("static constexpr int kRows = {}, kColumns = {}, kTileK = {};\n", tile.rows, tile.columns, config.tile_k);
  members += format("static constexpr int kRowWarps = {}, kColumnWarps = {}, kWarpsK = {};\n", tile.row_warps,
                    tile.column_warps, tile.k_warps);
  members += format("static constexpr int kParts = {}, kSets = {}, kSharedBytes = {};\n", config.parts, config.sets,
                    shared_bytes(config));

  const std::string rest = format(
      "using namespace fusemm::device::portable;\n\n{}struct Config {{\n{}}};\n\n"
      "extern \"C\" __global__ void __launch_bounds__({}, 1)\n"
      "    fusemm_portable(const __grid_constant__ Arguments p, const Schedule schedule) {{\n"
      "  multiply<Config, Epilogue>(p, schedule);\n}}\n",
      addresses_, indent(members), kThreads);
  return {"fusemm_portable",
          preamble("kernels/gemm/portable/kernel.cuh", pdl) + source_with_epilogue(arguments_, epilogue_, rest)};
}

}  // namespace fusemm::native::portable
