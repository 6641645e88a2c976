#include "plan/route.h"

#include <algorithm>

namespace fusemm::plan {

Point Route::extent() const {
  const auto first = std::ranges::find_if(stages, [](const Stage& each) { return !std::holds_alternative<Map>(each); });
  return std::visit([](const auto& stage) { return stage.extent(); }, *first);
}

}  // namespace fusemm::plan
