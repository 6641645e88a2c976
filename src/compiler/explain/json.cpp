// The JSON forms of explanations and tuning reports. Fields may be added; none may change.

#include <nlohmann/json.hpp>

#include "fusemm/explain.h"
#include "fusemm/tune.h"

namespace fusemm {
namespace {

using Json = nlohmann::ordered_json;

Json json_of(const Explanation::Declined& declined);
Json json_of(const Explanation::Step& step);
Json json_of(const TuningReport::Candidate& candidate);
Json json_of(const TuningReport::Step& step);

template <class Item>
Json json_of(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

Json json_of(const Explanation::Declined& declined) {
  return {{"backend", declined.backend}, {"reason", declined.reason}};
}

Json json_of(const Explanation::Step& step) {
  return {
      {"kind", step.kind},
      {"backend", step.backend},
      {"kernel", step.kernel},
      {"fused", step.fused},
      {"declined", json_of(step.declined)},
      {"notes", step.notes},
      {"caveat", step.caveat},
      {"batch", step.batch},
      {"m", step.m},
      {"n", step.n},
      {"k", step.k},
      {"operands", step.operands},
      {"formulas", step.formulas},
      {"bytes", step.bytes},
      {"flops", step.flops},
      {"floor_us", step.floor_us},
      {"bound", step.bound},
      {"estimated_us", step.estimated_us},
      {"tuned", step.tuned},
  };
}

Json json_of(const TuningReport::Candidate& candidate) {
  return {
      {"backend", candidate.backend}, {"kernel", candidate.kernel},     {"estimated_us", candidate.estimated_us},
      {"us", candidate.us},           {"finalist", candidate.finalist}, {"relative_error", candidate.relative_error},
      {"failure", candidate.failure},
  };
}

Json json_of(const TuningReport::Step& step) {
  return {
      {"kind", step.kind},
      {"signature", step.signature},
      {"bucket", step.bucket},
      {"batch", step.batch},
      {"m", step.m},
      {"n", step.n},
      {"k", step.k},
      {"floor_us", step.floor_us},
      {"winner", step.winner ? Json(*step.winner) : Json()},
      {"untuned", step.untuned},
      {"candidates", json_of(step.candidates)},
  };
}

std::string dump(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n'; }

}  // namespace

std::string Explanation::json() const {
  return dump({
      {"name", name},
      {"target", target},
      {"card", card},
      {"steps", json_of(steps)},
      {"prepare", json_of(prepare)},
      {"workspace_bytes", workspace_bytes},
      {"packed_bytes", packed_bytes},
      {"warnings", warnings},
  });
}

std::string TuningReport::json() const {
  return dump({{"card", card}, {"steps", json_of(steps)}, {"file", file}, {"warnings", warnings}});
}

}  // namespace fusemm
