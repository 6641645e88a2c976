#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "readers/module.h"

namespace fusemm::readers {

/// What an instruction gives: a value with the layout that the text gave it, or a tuple of bundles. Cheap to copy.
class Bundle {
 public:
  explicit Bundle(Value value, ir::Dims major_to_minor = {})
      : value_(std::move(value)), major_to_minor_(std::move(major_to_minor)) {}
  explicit Bundle(std::vector<Bundle> elements);

  /// A bundle of this type, with each tensor made by `make(const Type&)`, in order.
  template <class Make>
  static Bundle of(const Type& type, const Make& make) {
    if (type.tensor) return Bundle(make(type), type.major_to_minor);
    std::vector<Bundle> elements;
    for (const Type& element : type.elements) elements.push_back(of(element, make));
    return Bundle(std::move(elements));
  }

  /// These throw if the bundle is of the other kind.
  const Value& value() const;
  const std::vector<Bundle>& elements() const;

  const ir::Dims& major_to_minor() const { return major_to_minor_; }
  /// The tensors, with tuples flattened.
  std::vector<Bundle> leaves() const;

  /// Throws unless the bundle has this type, whatever the layouts. `what` names it in the message.
  void expect(const Type& type, std::string_view what) const;
  /// The same check, and then the same values in the type's layouts.
  Bundle laid_out_as(const Type& type, std::string_view what) const;

 private:
  bool has_type(const Type& type) const;
  Type type() const;
  void collect(std::vector<Bundle>& leaves) const;

  std::optional<Value> value_;
  ir::Dims major_to_minor_;
  std::shared_ptr<const std::vector<Bundle>> elements_;
  int depth_ = 0;
  int64_t size_ = 1;
};

}  // namespace fusemm::readers
