#include "backends/native/route/source.h"

#include <set>

#include "backends/native/map/generate.h"
#include "kernels/route/shares.cuh"
#include "plan/features.h"
#include "plan/visit.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using device::kRouteThreads;

struct Stage {
  std::string text;  // A namespace that defines Arguments.
  std::string type;
  ArgumentList arguments;
  int64_t blocks = 1;  // That it can keep busy.
};

// Writes the struct through which a top-k or a sort reaches its buffers.
class Ends {
 public:
  Ends(const plan::Point& extent, const plan::Request& request) : emitter_({}, extent, request) {}

  void add_load(std::string_view name, const plan::Access& access) {
    const std::string buffer = emitter_.arguments().pointer(access.buffer);
    members_ += format(
        "static DEVICE auto {}(const Arguments& p, int64 row, int column) {{\n"
        "  return load<{}>({}, {});\n}}\n",
        name, format_name(access.dtype), buffer, emitter_.offset(access));
  }

  void add_store(std::string_view coordinates, const plan::Access& access) {
    const std::string buffer = emitter_.arguments().pointer(access.buffer);
    members_ += format(
        "static DEVICE void put(const Arguments& p, {}, int value) {{\n"
        "  store<s32>({}, {}, value);\n}}\n",
        coordinates, buffer, emitter_.offset(access));
  }

  Stage finish(std::string_view name, std::string_view kind, std::string_view constants, int64_t blocks) {
    const std::string members =
        format("using Arguments = {}::Arguments;\nstatic constexpr int {};\n{}", name, constants, members_);
    return {format("namespace {} {{\n\n{}\nstruct Ends {{\n{}}};\n\n}}\n\n", name, emitter_.arguments().declaration(),
                   indent(members)),
            format("{}Stage<{}::Ends>", kind, name), emitter_.arguments(), blocks};
  }

 private:
  Emitter emitter_;
  std::string members_;
};

Stage stage_of(std::string_view name, const plan::Map& map, const plan::Request& request) {
  GuestMap guest = generate_guest(name, map, request, kRouteThreads);
  return {std::move(guest.text), format("MapStage<{}::Map>", name), guest.arguments, guest.tiles(map.rows)};
}

Stage stage_of(std::string_view name, const plan::TopK& top_k, const plan::Request& request) {
  Ends ends(top_k.extent(), request);
  ends.add_load("score", top_k.scores);
  ends.add_store("int64 row, int column", top_k.indices);
  return ends.finish(name, "TopK", format("kK = {}, kColumns = {}", top_k.k, top_k.columns),
                     ceil_div(top_k.rows, kRouteThreads / 32));
}

Stage stage_of(std::string_view name, const plan::Sort& sort, const plan::Request& request) {
  Ends ends(sort.extent(), request);
  // Every block reads every index, so the arithmetic on their addresses counts.
  plan::Access indices = sort.indices;
  const bool is_flat = indices.stride(plan::Row) == sort.k && indices.stride(plan::Column) == 1;
  if (is_flat) indices.terms = {{.axis = plan::Column}};
  ends.add_load("index", indices);
  ends.add_store("int column", sort.tables);
  const int64_t choices = sort.tokens * sort.k;
  // Each block reads all the choices, so a second wave would only add work.
  const int64_t blocks = std::min<int64_t>(ceil_div(choices, kRouteThreads), request.target.sm_count);
  return ends.finish(name, "Sort",
                     format("kK = {}, kExperts = {}, kIsFlat = {}, kInFlight = {}", sort.k, sort.experts, int{is_flat},
                            choices <= plan::kFewChoices ? 2 : 16),
                     blocks);
}

// Stages that need nothing of one another go without a barrier, so that different warps can do them at once.
class Barriers {
 public:
  bool is_needed_before(auto stage) {
    bool is_needed = false;
    plan::for_each_access(stage, [&](const plan::Access& access) { is_needed |= written_.contains(access.buffer); });
    if (is_needed) written_.clear();
    for (const plan::Access& access : plan::outputs_of({plan::Route{{stage}}})) written_.insert(access.buffer);
    return is_needed;
  }

 private:
  std::set<plan::BufferId> written_;  // Since the last barrier.
};

std::string share_of(std::size_t share, const std::vector<std::string>& calls) {
  return format(
      "if (block < shares.blocks[{0}]) {{\n  const uint32 blocks = shares.blocks[{0}];\n{1}  return;\n}}\n"
      "block -= shares.blocks[{0}];\n",
      share, indent(join(calls, "")));
}

}  // namespace

RouteKernel generate_route(const plan::Route& route, const plan::Request& request) {
  const std::size_t in_sequence = route.stages.size();
  if (in_sequence + route.beside.size() > device::kMostRouteStages)
    fail("a route step has at most {} stages", device::kMostRouteStages);
  RouteKernel kernel;
  std::string definitions, parameters, body;
  std::vector<std::string> calls;
  Barriers barriers;
  plan::for_each_stage(route, [&](const auto& work) {
    const std::size_t i = kernel.arguments.size();
    const std::string name = format("stage{}", i);
    const Stage stage = stage_of(name, work, request);
    definitions += stage.text;
    parameters += format(",\n    const __grid_constant__ {}::Arguments p{}", name, i);
    kernel.arguments.push_back(stage.arguments);
    const bool waits = barriers.is_needed_before(work) && !calls.empty();
    calls.push_back(format("{}{}::run(p{}, block, blocks);\n", waits ? "__syncthreads();\n" : "", stage.type, i));
    if (i + 1 < in_sequence) return;
    body += share_of(kernel.blocks.size(), calls);
    // Within one block, a barrier is all that a stage needs to see the results of the last.
    kernel.blocks.push_back(calls.size() > 1 ? 1 : std::min(stage.blocks, int64_t{4} * request.target.sm_count));
    calls.clear();
  });
  kernel.source = {"fusemm_route",
                   preamble("kernels/route/kernel.cuh", request.pdl) +
                       format("{}extern \"C\" __global__ void __launch_bounds__(kRouteThreads) fusemm_route(\n"
                              "    const __grid_constant__ RouteShares shares{}) {{\n"
                              "  pdl_trigger();\n  uint32 block = blockIdx.x;\n  pdl_wait();\n{}}}\n",
                              definitions, parameters, indent(body))};
  return kernel;
}

}  // namespace fusemm::native
