#pragma once

#if __has_include(<cudnn_graph.h>)
#include <cudnn_graph.h>
#endif

// 9.11 brought int4.
#if defined(CUDNN_VERSION) && CUDNN_VERSION >= 91100
#define FUSEMM_HAS_CUDNN

#include <span>
#include <string_view>
#include <vector>

#include "backends/cudnn/graph.h"
#include "cuda/library.h"

namespace fusemm::cudnn {

struct Api {
  cuda::Library library;
  FUSEMM_FUNCTION(cudnnGetVersion);
  FUSEMM_FUNCTION(cudnnGetErrorString);
  FUSEMM_FUNCTION(cudnnGetLastErrorString);
  FUSEMM_FUNCTION(cudnnCreate);
  FUSEMM_FUNCTION(cudnnSetStream);
  FUSEMM_FUNCTION(cudnnBackendCreateDescriptor);
  FUSEMM_FUNCTION(cudnnBackendDestroyDescriptor);
  FUSEMM_FUNCTION(cudnnBackendSetAttribute);
  FUSEMM_FUNCTION(cudnnBackendGetAttribute);
  FUSEMM_FUNCTION(cudnnBackendFinalize);
  FUSEMM_FUNCTION(cudnnBackendExecute);
};

/// Throws if cuDNN is missing or too old.
const Api& api();

/// cuDNN's own account of this thread's last failure, on one line.
std::string last_error();
void check(cudnnStatus_t status, std::string_view action);

/// One of the objects of cuDNN's back-end API. It keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  using Attribute = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <class T>
  Descriptor& set_all(Attribute attribute, Type type, const T& values) {
    return set_bytes(attribute, type, std::ssize(values), static_cast<const void*>(values.data()));
  }
  template <class T>
  Descriptor& set(Attribute attribute, Type type, const T& value) {
    return set_all(attribute, type, std::span(&value, 1));
  }
  Descriptor& refer(Attribute attribute, const std::vector<Descriptor>& others);
  /// `action` is for the Error, such as "describing a tensor".
  Descriptor& finalize(std::string_view action);

  /// Reads at most `most` values, and returns how many it read. With 0 it returns how many there are.
  int64_t read(Attribute attribute, Type type, int64_t most, void* values) const;
  /// Reads an attribute whose values are descriptors.
  std::vector<Descriptor> children(Attribute attribute, cudnnBackendDescriptorType_t type, int64_t most) const;

  cudnnBackendDescriptor_t get() const { return handle_.get(); }

 private:
  Descriptor& set_bytes(Attribute attribute, Type type, int64_t count, const void* values);

  std::vector<Descriptor> referred_;
  cuda::Owned<cudnnBackendDescriptor_t> handle_;
};

/// The graph's nodes. Each tensor's unique id is its index plus one. Needs no GPU.
std::vector<Descriptor> describe_operations(const Graph& graph);

}  // namespace fusemm::cudnn

#endif
