#include "backends/native/map/generate.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "backends/native/codegen/maxima.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using plan::Access;
using plan::Axes;
using plan::Column;
using plan::Row;
using plan::ValueId;
using Kind = plan::Value::Kind;
using Reach = MapTiling::Reach;

constexpr Axes kPlane = plan::bit(Row) | plan::bit(Column);

bool spans(Axes axes, plan::Axis axis) { return (axes & plan::bit(axis)) != 0; }

std::string block(std::string_view head, std::string_view body) { return format("{} {{\n{}}}\n", head, indent(body)); }

std::string converted(const std::string& value, DType from, DType to) {
  return pointwise(ir::Op::Convert, to, from, {&value, 1}, Accuracy::Exact);
}

/// Takes a value a cell at a time: a store, a reduction or a grid maximum.
struct Sink {
  ValueId source = 0;
  std::string_view type;
  std::string value;  ///< At the point (i, j).
  std::string cell;   ///< The Cell's name.
  std::string use;    ///< The statement that takes the full cell.
  /// The shift and the mask of a store that has no cell, and whose `use` takes each point.
  std::vector<ValueId> steering;
};

/// One pass over a thread's points along `axes`.
struct Pass {
  Axes axes = kPlane;
  std::vector<Sink> sinks;
  std::string before, after;  ///< Around the cells of each tile.
};

class Generator {
 public:
  Generator(Emitter& emitter, const MapTiling& tiling, const plan::Pdl& pdl = {})
      : emitter_(emitter), tiling_(tiling), pdl_(pdl), maxima_(emitter, /*has_row_reductions=*/true) {}

  GuestMap generate_guest(std::string_view name) {
    std::string body = constants() + place("tile");
    // Warps beyond the last row would only repeat it, unless others wait for them.
    if (tiling_.columns.warps == 1) body += "if (!__any_sync(kAllLanes, rows.has(0))) return;\n";
    body += tile();
    const std::string members =
        format(
            "using Arguments = {}::Arguments;\nstatic constexpr int kThreads = {}, kTileColumns = {};\n"
            "static DEVICE uint32 tiles_down(const Arguments& p) {{ return Rows::tiles(p.rows); }}\n"
            "static DEVICE uint32 tiles_across(const Arguments& p) {{ return {}; }}\n",
            name, tiling_.threads(), tiling_.columns.tile(),
            tiling_.reach == Reach::Tile ? "Columns::tiles(p.columns)" : "1") +
        block("static DEVICE void tile(const Arguments& p, uint32 tile, auto&& exchange)", body);
    return {format("namespace {} {{\n\n{}struct Map {{\n{}}};\n\n}}\n\n", name, types(), indent(members)),
            emitter_.arguments(), tiling_.rows.tile(), tiles_across()};
  }

  MapKernel generate(const plan::Target& target) {
    const plan::Point& extent = emitter_.extent();
    const int64_t across = tiles_across();
    const int64_t tiles = across * ceil_div(extent[Row], tiling_.rows.tile());
    if (tiles > INT32_MAX) fail("{} x {} points are too many for one kernel", extent[Row], extent[Column]);

    std::string body = "pdl_trigger();\n[[maybe_unused]] OwnExchange exchange;\n" + constants();
    if (maxima_.values().empty()) {
      body += place("blockIdx.x") + "pdl_wait();\n" + tile();
      return {source("", body), tiles, 0};
    }
    body += tile_loop(tiles);
    // Few blocks make few atomics. A block whose maxima keep their columns must stay in those columns.
    const int64_t wave = int64_t{target.sm_count} * std::max(2048 / tiling_.threads(), 1);
    const bool keeps_columns = std::ranges::any_of(maxima_.values(), [&](ValueId id) { return keeps(id, Column); });
    const int64_t blocks = keeps_columns ? std::max(wave / across, int64_t{1}) * across : wave;
    const std::string members = format("struct Maxima {{\n{}}};\n\n", indent(maxima_.members(emitter_)));
    return {source(members, body), std::min(tiles, blocks), maxima_.state_bytes()};
  }

 private:
  int64_t tiles_across() const {
    return tiling_.reach == Reach::Tile ? ceil_div(emitter_.extent()[Column], tiling_.columns.tile()) : 1;
  }

  std::string constants() {
    return format("[[maybe_unused]] constexpr int batch = 0;\nconst uint32 across = {};\n",
                  tiling_.reach == Reach::Tile ? emitter_.arguments().number(tiles_across()) : "1");
  }

  /// Ask for them last, as for the arguments' declaration.
  std::string types() const {
    const auto spread = [](const Spread& own, int lane_step, int warp_step) {
      return format("Spread<Coordinate, {}, {}, {}, {}, {}, {}, {}>", own.run, own.runs, own.lanes, lane_step,
                    own.warps, warp_step, std::max(own.run, own.block));
    };
    return format("{}\nusing Coordinate = decltype(Arguments::rows);\nusing Rows = {};\nusing Columns = {};\n\n",
                  emitter_.arguments().declaration(),
                  spread(tiling_.rows, tiling_.columns.lanes, tiling_.columns.warps), spread(tiling_.columns, 1, 1));
  }

  plan::KernelSource source(std::string_view definitions, std::string_view body) const {
    return {"map", preamble("kernels/map/kernel.cuh", pdl_) +
                       format("{}{}extern \"C\" __global__ __launch_bounds__({}, {})\n{}", types(), definitions,
                              tiling_.threads(), tiling_.least_blocks,
                              block("void map(const __grid_constant__ Arguments p)", body))};
  }

  static std::string place(std::string_view tile) {
    return format("const Rows rows({0} / across, p.rows);\nconst Columns columns({0} % across, p.columns);\n", tile);
  }

  /// With grid maxima a block takes many tiles, and publishes once what it can.
  std::string tile_loop(int64_t tiles) {
    std::string declarations;
    std::string publications;
    for (std::size_t n = 0; n < maxima_.values().size(); ++n) {
      if (!outlives_tiles(maxima_.values()[n])) continue;
      declarations += declare_maximum(n);
      publications += publish_maximum(n);
    }
    const std::string head = format("for (uint32 tile = blockIdx.x; tile < uint32({}); tile += gridDim.x)",
                                    emitter_.arguments().number(tiles));
    return declarations + "pdl_wait();\n" + block(head, place("tile") + tile()) + place("blockIdx.x") + publications +
           format("if (is_last_block(p.state, {0})) Maxima::finish(p, threadIdx.x, {0});\n", tiling_.threads());
  }

  /// All the work on one tile: loads, the phases of row reductions, then the stores and grid maxima.
  std::string tile() {
    std::string text;
    if (tiling_.reach != Reach::Sweep) text += fetches(needed_by_passes());
    for (const std::vector<ValueId>& phase : phases()) text += reduce(phase);
    for (const auto& [axes, pass] : final_passes()) text += write(pass);
    return text;
  }

  std::vector<ValueId> needed_by_passes() const {
    std::vector<ValueId> roots;
    for (const plan::Store& store : emitter_.expression().stores) {
      if (!maxima_.is_late(store.value)) roots.push_back(store.value);
      if (store.shift) std::ranges::copy(store.operands(), std::back_inserter(roots));
    }
    for (const ValueId id : maxima_.values()) roots.push_back(emitter_[id].operands[0]);
    return emitter_.needed_by(roots, [](ValueId) { return false; });
  }

  /// The row reductions, each in the first phase that comes after all those it depends on.
  std::vector<std::vector<ValueId>> phases() const {
    std::vector<std::vector<ValueId>> phases;
    std::vector<std::size_t> ready;
    for (const plan::Value& value : emitter_.expression().values) {
      std::size_t phase = 0;
      for (const ValueId operand : value.operands) phase = std::max(phase, ready[operand]);
      if (is_row_reduction(value)) {
        if (phase == phases.size()) phases.emplace_back();
        phases[phase++].push_back(static_cast<ValueId>(ready.size()));
      }
      ready.push_back(phase);
    }
    return phases;
  }

  std::string combiner(ValueId reduction) const {
    const DType wide = register_dtype(emitter_[reduction].dtype);
    const std::array<std::string, 2> operands{"a", "b"};
    return format("const auto combine{0} = []({1} a, {1} b) -> {1} {{ return {2}; }};\n", reduction,
                  register_type(wide), pointwise(emitter_[reduction].op, wide, wide, operands, Accuracy::Full));
  }

  Sink part_of(ValueId reduction, std::string use) const {
    const DType wide = register_dtype(emitter_[reduction].dtype);
    const ValueId source = emitter_[reduction].operands[0];
    return {source, register_type(wide), coerce(Emitter::name(source), emitter_[source].dtype, wide),
            format("part{}", reduction), std::move(use)};
  }

  /// The block reductions among `values` that are not in scope yet.
  std::string reduce_blocks(const std::vector<ValueId>& values) {
    std::string text;
    for (const ValueId id : values) {
      const plan::Value& value = emitter_[id];
      if (value.block == 0 || !blocks_in_scope_.insert(id).second) continue;
      const DType wide = register_dtype(value.dtype);
      text += combiner(id);
      text += format("BlockTotals<{}, {}, Rows, Columns> totals{};\n", register_type(wide), value.block, id);
      text += cells({.sinks = {part_of(id, format("totals{0}.add(part{0}, combine{0});\n", id))}}, value.operands);
      totals_[id] = converted(format("totals{}.at(i, j)", id), wide, value.dtype);
    }
    return text;
  }

  /// Reductions with one combiner and one type go together, so that the threads meet just once for them all.
  std::string reduce(const std::vector<ValueId>& phase) {
    std::map<std::pair<ir::Op, std::string_view>, std::vector<ValueId>> alike;
    for (const ValueId id : phase) alike[{emitter_[id].op, name_of(emitter_[id].dtype)}].push_back(id);
    std::string before;
    std::string after;
    Pass pass;
    for (const auto& [sort, members] : alike) {
      const ir::Op op = sort.first;
      const DType dtype = emitter_[members[0]].dtype;
      const DType wide = register_dtype(dtype);
      const std::string_view type = register_type(wide);
      const ValueId first = members[0];
      before += combiner(first);
      before += format("RowTotals<{}, {}, Rows, Columns> totals{}({});\n", type, members.size(), first,
                       literal(host::identity_of(op, dtype), wide));
      for (std::size_t n = 0; n < members.size(); ++n) {
        pass.sinks.push_back(
            part_of(members[n], format("totals{0}.add({1}, part{2}, columns, combine{0});\n", first, n, members[n])));
        totals_[members[n]] = converted(format("totals{}.at({}, i)", first, n), wide, dtype);
      }
      after += format("totals{0}.finish(combine{0}, exchange);\n", first);
    }
    return before + write(pass) + after;
  }

  std::map<Axes, Pass> final_passes() {
    std::map<Axes, Pass> passes;
    const std::vector<plan::Store>& stores = emitter_.expression().stores;
    for (std::size_t n = 0; n < stores.size(); ++n) {
      if (maxima_.is_late(stores[n].value)) continue;
      const Axes axes = stores[n].axes & kPlane;
      passes[axes].axes = axes;
      passes[axes].sinks.push_back(store(stores[n], format("out{}", n)));
    }
    for (std::size_t n = 0; n < maxima_.values().size(); ++n) {
      const ValueId id = maxima_.values()[n];
      if (emitter_[id].dtype != DType::F32) fail("a map takes maxima across rows only in f32");
      const ValueId source = emitter_[id].operands[0];
      Pass& pass = passes[kPlane];
      pass.sinks.push_back(
          {source, "float", Emitter::name(source), format("part{}", id), format("maximum{}.add(part{});\n", n, id)});
      if (outlives_tiles(id)) continue;
      pass.before += declare_maximum(n);
      pass.after += publish_maximum(n);
    }
    return passes;
  }

  Sink store(const plan::Store& store, const std::string& cell) {
    Emitter::Output output = emitter_.output(store);
    const DType dtype = store.access.dtype;
    std::string_view type = register_type(dtype);
    if (copies_bits(output, dtype)) {
      output.format = format("u{}", bits_of(dtype));
      output.value = format("in{}.at<{}>(i, j)", output.source, output.format);
      type = "int";
    }
    const std::string buffer = emitter_.arguments().pointer(store.access.buffer);
    if (store.shift) return shifted_store(store, {output.source, type, output.value, cell}, output.format);
    const std::string method =
        store.block != 0 ? format("store_by_block<{}, {}>", output.format, store.block)
                         : format("store<{}, {}>", output.format, piece(store.access, store.axes, /*shares=*/false));
    return {output.source, type, output.value, cell,
            format("if ({}) {{\n  {}.{}(rows, columns, {}, {});\n}}\n", owns(store.axes, cell), cell, method, buffer,
                   offset(store.access))};
  }

  /// Points beyond the edge repeat real ones, so they need no guard.
  Sink shifted_store(const plan::Store& store, Sink sink, std::string_view type) {
    const std::string buffer = emitter_.arguments().pointer(store.access.buffer);
    const std::string guard = store.mask ? format("if ({}) ", Emitter::name(*store.mask)) : "";
    const int run = std::min(emitter_.shifted_width(store.access, *store.shift), tiling_.columns.run);
    if (run == 1 || tiling_.rows.run > 1 || !store.mask || spans(emitter_.variation(*store.mask), Column)) {
      sink.steering = {*store.shift, store.mask.value_or(*store.shift)};
      sink.use = format("{}store<{}>({}, {} + {}, {});\n", guard, type, buffer, emitter_.offset(store.access),
                        Emitter::name(*store.shift), sink.value);
      return sink;
    }
    const std::string mask = emitter_.statements({&*store.mask, 1});
    sink.use =
        format("{{\n{}}}\n",
               indent(format("const Coordinate row = rows[{0}.i];\n{1}{2}{0}.store<{3}, Piece<1, {4}, Along::Columns>>("
                             "rows, columns, {5}, {6});\n",
                             sink.cell, mask, guard, type, run, buffer, shifted_offset(store.access, *store.shift))));
    return sink;
  }

  /// Whether a narrow float goes from memory to memory unchanged, and so need not be decoded.
  bool copies_bits(const Emitter::Output& output, DType dtype) const {
    const plan::Value& source = emitter_[output.source];
    return is_fetched(output.source) && source.access.dtype == dtype && output.format == format_name(dtype) &&
           ir::is_float(dtype) && bits_of(dtype) <= 16 &&
           (source.dtype == dtype || ir::holds(source.dtype, DType::F32));
  }

  static std::string owns(Axes axes, std::string_view cell) {
    return format("{} && {}", spans(axes, Row) ? format("rows.has({}.i)", cell) : "rows.has_origin()",
                  spans(axes, Column) ? format("columns.has({}.j)", cell) : "columns.has_origin()");
  }

  bool keeps(ValueId maximum, plan::Axis axis) const { return spans(emitter_.variation(maximum), axis); }

  bool outlives_tiles(ValueId maximum) const {
    return !keeps(maximum, Row) && !(keeps(maximum, Column) && tiling_.reach == Reach::Sweep);
  }

  std::string declare_maximum(std::size_t n) const {
    const ValueId id = maxima_.values()[n];
    return format("PartialMaximum<Rows, Columns, {}, {}> maximum{};\n", keeps(id, Row), keeps(id, Column), n);
  }

  static std::string publish_maximum(std::size_t n) {
    return format(
        "maximum{0}.publish(rows, columns, [&](Coordinate row, Coordinate column) {{\n"
        "  return Maxima::slot<Coordinate>(p, {0}, batch, row, column);\n}});\n",
        n);
  }

  std::string write(const Pass& pass) {
    std::vector<ValueId> roots;
    for (const Sink& sink : pass.sinks) {
      roots.push_back(sink.source);
      roots.insert(roots.end(), sink.steering.begin(), sink.steering.end());
    }
    const std::vector<ValueId> needed =
        emitter_.needed_by(roots, [&](ValueId id) { return is_row_reduction(emitter_[id]); });
    std::string text = reduce_blocks(needed);
    text += pass.before + cells(pass, roots) + pass.after;
    if (tiling_.reach != Reach::Sweep) return text;

    blocks_in_scope_.clear();
    const std::string loaded = fetches(needed) + text;
    if (!spans(pass.axes, Column)) return format("{{\n{}}}\n", indent(loaded));
    return "_Pragma(\"unroll 1\")\n" + block("for (Columns::Unsigned n = 0; n < Columns::tiles(p.columns); ++n)",
                                             "const Columns columns(n, p.columns);\n" + loaded);
  }

  /// The loops are unrolled, so the compiler computes just once whatever the points have in common.
  std::string cells(const Pass& pass, const std::vector<ValueId>& roots) {
    const Spread rows = spans(pass.axes, Row) ? tiling_.rows : Spread{};
    const Spread columns = spans(pass.axes, Column) ? tiling_.columns : Spread{};
    std::string cell =
        format("const int top = cell / {0} * {1}, left = cell % {0} * {2};\n", columns.runs, rows.run, columns.run);
    std::string point = format("const int i = top + point / {0}, j = left + point % {0};\n", columns.run);
    point += "const Coordinate row = rows[i], column = columns[j];\n";
    point += emitter_.statements(roots, [&](ValueId id) { return supplied(id); });
    std::string uses;
    for (const Sink& sink : pass.sinks) {
      if (!sink.steering.empty()) {
        point += sink.use;
        continue;
      }
      cell += format("Cell<{}, {}, {}> {}{{top, left}};\n", sink.type, rows.run, columns.run, sink.cell);
      point += format("{}.at[point] = {};\n", sink.cell, sink.value);
      uses += sink.use;
    }
    const auto unrolled = [](std::string_view index, int count, std::string_view body) {
      return "UNROLL\n" + block(format("for (int {0} = 0; {0} < {1}; ++{0})", index, count), body);
    };
    return unrolled("cell", rows.runs * columns.runs, cell + unrolled("point", rows.run * columns.run, point) + uses);
  }

  std::string supplied(ValueId id) const {
    const plan::Value& value = emitter_[id];
    if (is_fetched(id)) return converted(format("in{}.at(i, j)", id), value.access.dtype, value.dtype);
    return value.kind == Kind::Reduce ? totals_.at(id) : "";
  }

  /// Loads that a run-time offset moves are left to the emitter, one element at a time, unless they take whole runs.
  bool is_fetched(ValueId id) const {
    return emitter_[id].kind == Kind::Load && (emitter_[id].operands.empty() || gathered_run(id) > 1);
  }
  int gathered_run(ValueId load) const {
    return std::min(emitter_.shifted_width(emitter_[load].access, emitter_[load].operands[0]), tiling_.columns.run);
  }

  /// Gathers come last, since they wait for their indices.
  std::string fetches(std::vector<ValueId> values) {
    std::erase_if(values, [&](ValueId id) { return !is_fetched(id); });
    const auto gathers =
        std::ranges::stable_partition(values, [&](ValueId id) { return emitter_[id].operands.empty(); });
    std::string text;
    for (const ValueId id : values) {
      const Access& access = emitter_[id].access;
      const std::vector<ValueId>& shift = emitter_[id].operands;
      const std::string buffer = emitter_.arguments().pointer(access.buffer);
      const std::string shape = shift.empty() ? piece(access, kPlane, /*shares=*/true)
                                              : format("Piece<1, {}, Along::Columns>", gathered_run(id));
      text +=
          format("const Fetched<{}, {}, Rows, Columns> in{}(\n    rows, columns, {}, {});\n", format_name(access.dtype),
                 shape, id, buffer, shift.empty() ? offset(access) : shifted_offset(access, shift[0]));
    }
    // To spare registers, ptxas would wait for some of the rows before it asks for the others.
    return gathers.size() > 1 ? text + "keep_order();\n" : text;
  }

  std::string offset(const Access& access) {
    return format("[&](Coordinate row, Coordinate column) {{ return {}; }}", emitter_.offset(access));
  }

  std::string shifted_offset(const Access& access, ValueId shift) {
    const std::string statements = emitter_.statements({&shift, 1});
    return format("[&](Coordinate row, Coordinate column) {{\n{}  return {} + {};\n}}", indent(statements),
                  emitter_.offset(access), Emitter::name(shift));
  }

  /// The Piece that one instruction moves. If it `shares`, that includes the points that have the same element.
  std::string piece(const Access& access, Axes axes, bool shares) const {
    std::vector<int64_t> lengths;
    std::string_view adjacent = "Neither";
    for (const plan::Axis axis : {Row, Column}) {
      const Spread& spread = tiling_.along(axis);
      const int width = spans(axes, axis) ? std::min(emitter_.vector_width(access, axis), spread.run) : 1;
      const int64_t same = access.block(axis) == 0 ? spread.points() : std::gcd(access.block(axis), spread.run);
      lengths.push_back(width > 1 || !shares ? width : same);
      if (width > 1) adjacent = axis == Row ? "Rows" : "Columns";
    }
    return format("Piece<{}, Along::{}>", join(lengths), adjacent);
  }

  Emitter& emitter_;
  const MapTiling& tiling_;
  plan::Pdl pdl_;
  GridMaxima maxima_;
  std::map<ValueId, std::string> totals_;  // The text of each reduction that is done.
  std::set<ValueId> blocks_in_scope_;
};

}  // namespace

GuestMap generate_guest(std::string_view name, const plan::Map& map, const plan::Request& request, int threads,
                        int strip) {
  Emitter emitter(map.body, map.extent(), request);
  const MapTiling tiling = choose_tiling(emitter, threads, strip);
  return Generator(emitter, tiling).generate_guest(name);
}

MapKernel generate_map(Emitter& emitter, const MapTiling& tiling, const plan::Request& request) {
  return Generator(emitter, tiling, request.pdl).generate(request.target);
}

}  // namespace fusemm::native
