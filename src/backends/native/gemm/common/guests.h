#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/native/map/generate.h"
#include "kernels/gemm/common/prologue_params.cuh"

// The maps that run within a matmul's launch. Each is generated for every number of warpgroups that may run it.
namespace fusemm::native {

struct Prologue {
  int64_t rows_per_token = 1;
  std::vector<GuestMap> by_warpgroups;

  const GuestMap& for_warpgroups(int count) const { return by_warpgroups.at(count - 1); }
};

/// Its tiles make up strips of 64 columns for each warpgroup. It may not suit every number of them.
struct Combine {
  int64_t rows = 1;
  std::vector<std::optional<GuestMap>> by_warpgroups;

  bool suits(int count) const { return count <= std::ssize(by_warpgroups) && by_warpgroups[count - 1]; }
  const GuestMap& for_warpgroups(int count) const { return by_warpgroups.at(count - 1).value(); }
};

std::optional<Prologue> prologue_of(const plan::Matmul& matmul, const plan::Request& request);
std::optional<Combine> combine_of(const plan::Matmul& matmul, const plan::Request& request);

/// What a kernel's source has besides its operands, schedule and epilogue.
struct Extras {
  std::string definitions;
  std::string parameters, arguments;  ///< Each starts with a comma.

  /// `runner` is the argument, whose type `header` defines. It may use `<name>::Map` and `<name>_arguments`.
  void add_guest(std::string_view name, const GuestMap& map, std::string_view header, std::string_view runner);
};

struct GemmProblem;

/// The guests' part in a launch.
class GuestLaunch {
 public:
  /// The kernel's parameters for them, which it has in this order.
  struct Bound {
    device::PrologueParams prologue{};
    std::array<ArgumentList::Words, 2> arguments;
  };

  GuestLaunch(const GemmProblem& problem, int warpgroups);

  /// `blocks` are those that run at once.
  void bind(const plan::Bindings& bindings, int64_t blocks, Bound& bound) const;

 private:
  std::optional<GuestMap> prologue_;
  std::optional<ArgumentList> combine_;
  int64_t rows_per_token_ = 1, tokens_, sm_count_, prologue_state_, combine_state_;
};

}  // namespace fusemm::native
