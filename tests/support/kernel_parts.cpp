#include "tests/support/kernel_parts.h"

#include <algorithm>

namespace fusemm::test {
namespace {

struct Part {
  std::string name;
  std::string mark;  ///< In the kernel's source or in its options. Empty for a part that only its step shows.
};

/// Kernels, and the parts that each of them has.
struct Group {
  std::vector<std::string> kernels;
  std::vector<Part> parts;
};

const std::vector<Group> kGroups{
    {{"map", "portable"}},
    {{"tiled", "streamed", "mma"},
     {{"int4", "Int4ToHalf<"},
      {"int8", "Int8ToHalf<"},
      {"fp8-weights", "Fp8ToHalf<"},
      {"fp4", "E2m1ToHalf<"},
      {"mxfp4", "Mxfp4Factor<"},
      {"nvfp4", "Nvfp4Factor<"},
      {"table", "TableToHalf<"},
      {"int4-fp8", "Int4ToFp8"},
      {"symmetric", "SymmetricFactor<"},
      {"two-factors", "TwoFactors"},
      {"unpacked", "KMajor<"},
      {"supplied-scales", "kIsSupplied = true"},
      {"promoted", "kPromoted = true"},
      {"masked", "kMasked = true"},
      {"gather", "kGathers = true"},
      {"argmax", "Maximum = int64"},
      {"blocks"},
      {"gated"}}},
    {{"tiled", "mma"}, {{"grouped", "GroupedScheduler<"}}},
    {{"streamed", "mma"},
     {{"strips", "StripScheduler<"},
      {"prologue", "<prologue::Map>"},
      {"combine", "<combine::Map>"},
      {"sections", "kRearranges = true"}}},
    {{"tiled"}, {{"stream-k", " stream-k "}, {"elastic", "kElastic = true"}, {"pieces", "kMmaN = 256, kWgmmaN = 64"}}},
    {{"streamed"}, {{"words", "KMajorByWords<"}}},
    {{"route"}, {{"top-k", "TopKStage<"}, {"sort", "SortStage<"}, {"maps", "MapStage<"}}},
    {{"attention"},
     {{"keys", "attention keys"},
      {"queries", "attention queries"},
      {"wgmma", "WgmmaLoop<"},
      {"cluster", "cluster="},
      {"pieces", "kInPieces = true"},
      {"fp8", "Cache = e4m3"},
      {"latent", "kLatent = true"},
      {"capped", "kCapped = true"},
      {"ring", "kRing = true"},
      {"starts", "kHasStarts = true"},
      {"packed", "kPacked = true"}}},
};

void add_parts(const compiler::Job& job, std::set<std::string>& parts) {
  const auto& [backend, candidate] = job.choice.best();
  const std::string kernel = backend == "native" ? candidate.kernel.substr(0, candidate.kernel.find(' ')) : backend;
  parts.insert(kernel);
  if (backend != "native" || kernel == "map" || kernel == "portable") return;
  if (const plan::Matmul* matmul = job.task.matmul()) {
    if (ir::is_fp8(matmul->b.data.dtype) && matmul->a.scale) parts.insert(kernel + "+blocks");
    if (matmul->paired_b) parts.insert(kernel + "+gated");
  }
  const std::string text = candidate.kernel + candidate.source().text;
  for (const Group& group : kGroups) {
    if (std::ranges::count(group.kernels, kernel) == 0) continue;
    for (const auto& [name, mark] : group.parts) {
      if (!mark.empty() && text.find(mark) != std::string::npos) parts.insert(kernel + "+" + name);
    }
  }
}

}  // namespace

std::set<std::string> parts_of(const compiler::Lowering& lowering) {
  std::set<std::string> parts;
  for (const compiler::Call& step : lowering.steps) add_parts(lowering.jobs[step.job], parts);
  return parts;
}

std::set<std::string> parts_missing_from(const std::set<std::string>& covered) {
  std::set<std::string> missing;
  for (const Group& group : kGroups) {
    for (const std::string& kernel : group.kernels) {
      missing.insert(kernel);
      for (const Part& part : group.parts) missing.insert(kernel + "+" + part.name);
    }
  }
  for (const std::string& part : covered) missing.erase(part);
  return missing;
}

}  // namespace fusemm::test
