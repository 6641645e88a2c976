#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bindings.h"

namespace fusemm::python {

/// The arguments of one call: all that its program depends on, and where its tensors lie.
struct Signature {
  struct Tensor {
    void* address = nullptr;
    std::size_t start = 0, rank = 0;  ///< Within `sizes`.
  };

  std::span<const std::int64_t> shape_of(int tensor) const;
  std::span<const std::int64_t> strides_of(int tensor) const;

  std::string key;  ///< All but the `sizes`.
  std::vector<Tensor> tensors;
  std::vector<std::int64_t> sizes;     ///< Each tensor's shape, then its strides. Those that are never taken are 0.
  std::vector<nb::handle> identities;  ///< The objects that `key` knows only by their address.
  std::optional<int> cuda_device;      ///< That of the first tensor on a GPU.
  bool is_complete = true;             ///< False if DLPack cannot describe one of the tensors.
};

/// Reads a framework's tensors without copying them or linking to the framework. It goes through DLPack's C exchange
/// API where the tensor type has that, and else through two Python functions.
class Framework {
 public:
  /// `describe(tensor)` gives (address, shape, strides, what else tells it apart, its GPU or None), and
  /// `stream_of(device)` the current stream.
  Framework(nb::handle tensor_type, nb::handle exchange_api, nb::object describe, nb::object stream_of);

  /// Adds tensors, numbers, strings and sequences of these by what they hold, and anything else by identity.
  void add(nb::handle argument, Signature& signature) const;
  /// Whether each tensor among `arguments` has one of `types`, and is nothing but its elements.
  bool are_plain(const nb::tuple& arguments, const nb::tuple& types, bool records_gradients) const;
  void* address_of(nb::handle tensor) const;
  void* current_stream(int cuda_device) const;

 private:
  struct ExchangeApi;

  bool is_tensor(nb::handle object) const;
  void add_tensor(nb::handle tensor, Signature& signature) const;

  nb::object tensor_type_;
  const ExchangeApi* api_ = nullptr;
  nb::object describe_, stream_of_;
  nb::str requires_grad_{"requires_grad"}, is_neg_{"is_neg"};
};

}  // namespace fusemm::python
