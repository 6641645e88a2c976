#include "host/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

namespace fusemm::host {
namespace {

std::vector<int64_t> places_in(std::size_t size) {
  std::vector<int64_t> places(size);
  std::iota(places.begin(), places.end(), 0);
  return places;
}

}  // namespace

std::vector<int64_t> top_k(std::span<const double> scores, int64_t k) {
  std::vector<int64_t> places = places_in(scores.size());
  std::ranges::partial_sort(places, places.begin() + k, {}, [&](int64_t place) {
    const bool is_number = !std::isnan(scores[place]);
    return std::tuple(is_number, is_number ? -scores[place] : 0, place);
  });
  places.resize(k);
  return places;
}

std::vector<int64_t> sort_by_expert(std::span<const int64_t> indices, int64_t k, int64_t experts) {
  const auto key_of = [&](int64_t choice) {
    return indices[choice] < 0 ? experts : std::min(indices[choice], experts);
  };
  std::vector<int64_t> choices = places_in(indices.size());
  std::ranges::stable_sort(choices, {}, key_of);
  std::vector<int64_t> tables(experts);
  std::vector<int64_t> rows(indices.size(), -1);
  for (int64_t row = 0; row < std::ssize(choices); ++row) {
    tables.push_back(choices[row] / k);
    if (key_of(choices[row]) == experts) continue;
    ++tables[key_of(choices[row])];
    rows[choices[row]] = row;
  }
  tables.insert(tables.end(), rows.begin(), rows.end());
  tables.insert(tables.end(), choices.begin(), choices.end());
  return tables;
}

}  // namespace fusemm::host
