#include "passes/merging/routes.h"

#include "passes/merging/footprint.h"

namespace fusemm::passes {
namespace {

using plan::Step;

// One block runs a whole sequence of stages, so each must be small.
constexpr int64_t kMostStagePoints = 1 << 16;
// A larger map is faster in a kernel of its own, with more blocks on an SM.
constexpr int64_t kMostPointsBeside = 1 << 21;

int64_t points_of(const auto& stage) { return stage.extent()[plan::Row] * stage.extent()[plan::Column]; }

bool is_small(const plan::Map& map) { return points_of(map) <= kMostStagePoints; }
bool is_small(const plan::TopK& top_k) {
  return top_k.rows <= plan::kFewTokens && points_of(top_k) <= kMostStagePoints;
}
bool is_small(const plan::Sort& sort) { return points_of(sort) <= plan::kFewChoices; }

class RouteMerger {
 public:
  RouteMerger(plan::Plan& plan, const FuseOptions& options)
      : plan_(plan), steps_(plan.steps), options_(options), is_merged_(steps_.size()) {}

  // From the last, since a sort has more to gain from the steps before it than a top-k from those after it.
  void run() {
    for (int i = static_cast<int>(steps_.size()) - 1; i >= 0; --i) {
      if (!is_merged_[i] && std::holds_alternative<plan::Route>(steps_[i].work)) grow(i);
    }
    remove_merged(steps_, is_merged_);
  }

 private:
  void grow(int host) {
    std::set<int> members{host};
    Step merged = steps_[host];
    for (const int direction : {-1, 1}) {
      std::vector<Footprint> passed;
      for (int i = host + direction; i >= 0 && i < std::ssize(steps_) && std::abs(i - host) < kStepsSearched;
           i += direction) {
        if (is_merged_[i]) continue;
        const Footprint footprint(steps_[i]);
        members.insert(i);
        std::optional<Step> grown = footprint.commutes_with(passed) ? joined(members) : std::nullopt;
        if (grown && options_.estimate_us(*grown, plan_)) {
          merged = *std::move(grown);
        } else {
          members.erase(i);
          passed.push_back(footprint);
        }
      }
    }
    for (const int i : members) is_merged_[i] = i != host;
    steps_[host] = std::move(merged);
  }

  std::optional<Step> joined(const std::set<int>& members) {
    Step step;
    plan::Route route;
    for (const int i : members) {
      add_names(step, steps_[i]);
      const auto* map = std::get_if<plan::Map>(&steps_[i].work);
      const auto* other = std::get_if<plan::Route>(&steps_[i].work);
      if (map != nullptr && plan::is_local(*map) && points_of(*map) <= kMostPointsBeside) {
        is_independent(i, members) ? route.beside.push_back(*map) : route.stages.push_back(*map);
      } else if (other != nullptr && other->beside.empty()) {
        route.stages.insert(route.stages.end(), other->stages.begin(), other->stages.end());
      } else {
        return std::nullopt;
      }
    }
    const auto fits_block = [](const plan::Route::Stage& stage) {
      return std::visit([](const auto& each) { return is_small(each); }, stage);
    };
    if (route.stages.size() > 1 && !std::ranges::all_of(route.stages, fits_block)) return std::nullopt;
    // The counters of two sorts might not fit in shared memory.
    const auto sorts = [](const plan::Route::Stage& stage) { return std::holds_alternative<plan::Sort>(stage); };
    if (std::ranges::count_if(route.stages, sorts) > 1) return std::nullopt;
    step.work = std::move(route);
    return step;
  }

  bool is_independent(int member, const std::set<int>& members) {
    const Footprint own(steps_[member]);
    return std::ranges::all_of(members, [&](int i) { return i == member || own.commutes_with(Footprint(steps_[i])); });
  }

  plan::Plan& plan_;
  std::vector<Step>& steps_;
  const FuseOptions& options_;
  std::vector<bool> is_merged_;
};

}  // namespace

void merge_routes(plan::Plan& plan, const FuseOptions& options) { RouteMerger(plan, options).run(); }

}  // namespace fusemm::passes
