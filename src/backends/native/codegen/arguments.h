#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "plan/backend.h"

namespace fusemm::native {

/// What a generated kernel learns only at launch: addresses, sizes and strides. Keeping them out of its text lets one
/// kernel serve every M. Generated code sees them as `p`, a `struct Arguments`.
class ArgumentList {
 public:
  static constexpr std::size_t kCapacity = 1024;
  using Words = std::array<std::uint64_t, kCapacity>;

  /// `p.rows` and `p.columns` are the extent's, unless a launch has fewer rows. `p.state` is the state buffer.
  explicit ArgumentList(const plan::Point& extent);

  // Each returns the text that reads the argument.
  std::string pointer(plan::BufferId buffer);
  std::string number(int64_t value);

  /// The definition of `struct Arguments`. Ask for it last.
  std::string declaration() const;

  /// The words of the struct.
  std::size_t size() const;
  /// Lays it out for one launch.
  void bind(const plan::Bindings& bindings, std::span<std::uint64_t> words) const;

 private:
  void check_room() const;

  plan::Point extent_;
  std::vector<plan::BufferId> buffers_;
  std::vector<int64_t> numbers_;
};

}  // namespace fusemm::native
