#pragma once

#include <span>
#include <string_view>

namespace fusemm::kernels {

struct Header {
  const char* name;       ///< As sources include it: "kernels/map/kernel.cuh".
  std::string_view text;  ///< Followed by a zero byte.
};

/// The .cuh files of this folder, which the build copies into the library.
std::span<const Header> embedded_headers();

}  // namespace fusemm::kernels
