#pragma once

#include <gmock/gmock.h>

#include <string>
#include <string_view>
#include <vector>

#include "compiler/fusion_options.h"
#include "passes/fuse.h"
#include "passes/simplify/simplify.h"

namespace fusemm::test {

struct Setting {
  std::vector<int> constants;
  std::string target = "sm_90";
  std::optional<Precision> precision;
  std::vector<Tensor> inputs;  ///< Random if there are none.
};

/// Reads the instructions of an HLO entry computation. They may apply add_T, max_T and min_T for f32, bf16 and s32.
ir::Graph graph_of(std::string_view instructions);

/// Simplifies, fuses and verifies.
plan::Plan plan_of(const ir::Graph& graph, const Setting& setting = {});

/// Runs a plan on the CPU, with garbage in all that it has not written and in the constants once they are prepared.
testing::AssertionResult computes(const plan::Plan& plan, const ir::Graph& graph, const Setting& setting = {});

/// Whether the plans from `unpacking` give back every constant, on the CPU.
testing::AssertionResult unpacks(const plan::Plan& plan, const ir::Graph& graph, const Setting& setting);

/// The plan as text that starts on a new line. Fails the test if its values are wrong.
std::string fused(std::string_view instructions, const Setting& setting = {});

/// The same, but only the kinds of the steps, such as "prepare map matmul".
std::string steps(std::string_view instructions, const Setting& setting = {});

}  // namespace fusemm::test
