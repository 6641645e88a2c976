#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "fusemm/explain.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace fusemm {
namespace {

const std::string kFolder = "tests/programs/";

test::Case read_case(const std::string& line, const std::string& suffix, Device device) {
  std::istringstream words(line);
  std::string name;
  int most_steps = 0;
  std::string constants;
  words >> name >> most_steps >> constants;
  test::Case each{.name = name + suffix,
                  .graph = Graph::read(kFolder + name + suffix),
                  .options = {.device = device},
                  .most_steps = most_steps};
  std::istringstream indices(constants);
  for (int index = 0; indices >> index; indices.ignore()) each.options.constants.push_back(index);
  for (const TensorType& type : each.graph.parameter_types()) {
    double low = 0;
    double high = 0;
    if (!((words >> low).ignore() >> high)) fail("{} has too few ranges", name);
    each.inputs.push_back(test::uniform(type, each.inputs.size(), low, high));
  }
  return each;
}

std::vector<test::Case> read_cases(const std::string& suffix, Device device) {
  std::ifstream index(kFolder + "index.txt");
  if (!index) fail("{}index.txt is missing: run the tests from the project's root", kFolder);
  std::vector<test::Case> cases;
  for (std::string line; std::getline(index, line);) {
    if (!line.starts_with('#')) cases.push_back(read_case(line, suffix, device));
  }
  return cases;
}

TEST(Programs, MatchTheReferenceAsHlo) { test::expect_all_match_reference(read_cases(".hlo", Device::Cpu)); }

TEST(Programs, MatchTheReferenceAsStableHlo) {
  std::vector<test::Case> cases = read_cases(".mlir", Device::Cpu);
  // Their size tests kernels, not the reader.
  std::erase_if(cases, [](const test::Case& each) { return each.graph.result_types()[0].elements() > 1'000'000; });
  test::expect_all_match_reference(cases);
}

TEST(Programs, FuseForHopper) {
  for (const char* suffix : {".hlo", ".mlir"}) {
    for (test::Case& each : read_cases(suffix, Device::Auto)) {
      each.options.target = "sm_90";
      const Explanation explanation = explain(each.graph, each.options);
      EXPECT_LE(std::ssize(explanation.steps), *each.most_steps) << each.name << "\n" << explanation.text();
      const int matmuls = each.name.find("swiglu") != std::string::npos ? 2 : 1;
      const char* kind = each.name.starts_with("decode") ? "attention" : "matmul";
      EXPECT_EQ(std::ranges::count(explanation.steps, kind, &Explanation::Step::kind), matmuls) << each.name;
    }
  }
}

TEST(GpuPrograms, MatchTheReference) {
  SKIP_WITHOUT_GPU();
  test::expect_all_match_reference(read_cases(".hlo", Device::Cuda));
}

}  // namespace
}  // namespace fusemm
