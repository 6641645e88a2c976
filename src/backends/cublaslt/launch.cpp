#include "backends/cublaslt/call.h"

#include <cublasLt.h>

#include <vector>

#include "cuda/device.h"
#include "cuda/driver.h"
#include "support/text.h"

namespace fusemm::cublaslt {
namespace {

using cuda::Owned;

struct Api {
  cuda::Library library;
  FUSEMM_FUNCTION(cublasLtGetStatusString);
  FUSEMM_FUNCTION(cublasLtGetVersion);
  FUSEMM_FUNCTION(cublasLtCreate);
  FUSEMM_FUNCTION(cublasLtMatrixLayoutCreate);
  FUSEMM_FUNCTION(cublasLtMatrixLayoutDestroy);
  FUSEMM_FUNCTION(cublasLtMatrixLayoutSetAttribute);
  FUSEMM_FUNCTION(cublasLtMatmulDescCreate);
  FUSEMM_FUNCTION(cublasLtMatmulDescDestroy);
  FUSEMM_FUNCTION(cublasLtMatmulDescSetAttribute);
  FUSEMM_FUNCTION(cublasLtMatmulPreferenceCreate);
  FUSEMM_FUNCTION(cublasLtMatmulPreferenceDestroy);
  FUSEMM_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  FUSEMM_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  FUSEMM_FUNCTION(cublasLtMatmul);
};

Api load_api() { return {cuda::Library(cuda::toolkit_files("cublasLt"))}; }
const Api& api() { return cuda::load_once<load_api>(); }

void check(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed at {}: {}", action, api().cublasLtGetStatusString(status));
}

/// One serves all the threads of a context.
struct Handle {
  Handle() { check(api().cublasLtCreate(&handle), "starting"); }
  cublasLtHandle_t handle = nullptr;
};

/// cuBLASLt checks the size of each attribute, so the type of `value` matters.
template <class Function, class Object, class Attribute, class Value>
void set(Function function, const Object& object, Attribute attribute, Value value) {
  const cublasStatus_t status = function(object.get(), attribute, static_cast<const void*>(&value), sizeof(Value));
  if (status != CUBLAS_STATUS_SUCCESS) check(status, format("setting attribute {}", static_cast<int>(attribute)));
}

cudaDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::S8: return CUDA_R_8I;
    case DType::S32: return CUDA_R_32I;
    case DType::E4M3: return CUDA_R_8F_E4M3;
    case DType::E5M2: return CUDA_R_8F_E5M2;
    case DType::F16: return CUDA_R_16F;
    case DType::BF16: return CUDA_R_16BF;
    case DType::F32: return CUDA_R_32F;
    case DType::F64: return CUDA_R_64F;
    default: fail("cuBLASLt has no type {}", name_of(dtype));
  }
}

cublasComputeType_t compute_type_of(const Call& call) {
  if (call.d.dtype == DType::S32) return CUBLAS_COMPUTE_32I;
  if (call.d.dtype == DType::F64) return CUBLAS_COMPUTE_64F;
  return call.a.dtype == DType::F32 && call.precision != Precision::Highest ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                            : CUBLAS_COMPUTE_32F;
}

/// The type of alpha and beta.
DType factor_dtype(const Call& call) {
  return call.d.dtype == DType::S32 || call.d.dtype == DType::F64 ? call.d.dtype : DType::F32;
}

cublasLtEpilogue_t epilogue_of(const Call& call) {
  switch (call.activation) {
    case Activation::Relu: return call.bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    case Activation::Gelu: return call.bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    default: return call.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
}

// Scales for rows and blocks came with cuBLASLt 12.9. They go by number, so that older headers build.
constexpr std::size_t kScaleModesVersion = 120900;
constexpr auto kScaleModeOfA = static_cast<cublasLtMatmulDescAttributes_t>(31);
constexpr auto kScaleModeOfB = static_cast<cublasLtMatmulDescAttributes_t>(32);

/// A cublasLtMatmulMatrixScale_t.
std::int32_t mode_of(const Scale& scale) {
  if (const std::size_t version = api().cublasLtGetVersion(); version < kScaleModesVersion) {
    fail("cuBLASLt {}.{} has no scales for rows or blocks, which came with 12.9", version / 10000, version / 100 % 100);
  }
  switch (scale.mode) {
    case ScaleMode::Row: return 3;
    case ScaleMode::Block1x128: return 4;
    case ScaleMode::Block128x128: return 5;
    case ScaleMode::Tensor: break;
  }
  return 0;
}

Owned<cublasLtMatrixLayout_t> make_layout(const plan::Matrix& matrix, DType dtype, int64_t batch) {
  cublasLtMatrixLayout_t raw = nullptr;
  check(api().cublasLtMatrixLayoutCreate(&raw, type_of(dtype), matrix.line_length, matrix.lines, matrix.line_stride),
        "describing a matrix");
  Owned<cublasLtMatrixLayout_t> layout(raw, api().cublasLtMatrixLayoutDestroy);
  if (batch == 1) return layout;
  set(api().cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
      static_cast<std::int32_t>(batch));
  set(api().cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  return layout;
}

Owned<cublasLtMatmulPreference_t> make_preference(const Call& call, int64_t scratch_bytes) {
  cublasLtMatmulPreference_t raw = nullptr;
  check(api().cublasLtMatmulPreferenceCreate(&raw), "making a preference");
  Owned<cublasLtMatmulPreference_t> preference(raw, api().cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](auto attribute, auto value) {
    set(api().cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
  };
  const auto alignment = [](const plan::Matrix& matrix) { return static_cast<std::uint32_t>(matrix.alignment()); };
  // The kernel that adds a split sum's parts drops NaN from the amax. Only the lack of a workspace makes the heuristics
  // look for an unsplit kernel: with the mask alone, a long sum may get no algorithm at all.
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, call.amax ? int64_t{0} : scratch_bytes);
  // The other schemes add a split sum's parts in the result's type, or in place.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(call.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(call.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(call.c.value_or(call.d)));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(call.d));
  return preference;
}

/// Empty unless the scale is a constant.
cuda::DeviceBuffer upload_constant(const std::optional<Scale>& scale) {
  if (!scale || scale->address) return {};
  const std::vector<float> values(round_up(scale->count, 4), scale->constant);
  cuda::DeviceBuffer buffer(values.size() * sizeof(float));
  cuda::upload(buffer.data(), std::as_bytes(std::span(values)));
  return buffer;
}

/// Nothing in it changes after construction, so any number of threads may launch it.
class LoadedCall {
 public:
  LoadedCall(const Call& call, int rank, int64_t scratch_bytes) : call_(call), scratch_bytes_(scratch_bytes) {
    host::write_element(alpha_.data(), factor_dtype(call), 0, host::convert(call.alpha, factor_dtype(call)));
    host::write_element(beta_.data(), factor_dtype(call), 0, host::convert(call.beta, factor_dtype(call)));
    algorithm_ = choose_algorithm(rank);
  }

  void launch(const plan::Bindings& bindings) const {
    const cuda::RelaxedCapture relaxed;  // The first call loads the kernel.
    const auto operation = make_operation([&](const plan::Address& address) { return address.in(bindings); });
    void* d = call_.d.address.in(bindings);
    // An unread C may be D only if the two have one type.
    const void* unread_c = call_.c_dtype() == call_.d.dtype ? d : nullptr;
    check(api().cublasLtMatmul(handle_, operation.get(), alpha_.data(), call_.a.address.in(bindings), a_.get(),
                               call_.b.address.in(bindings), b_.get(), beta_.data(),
                               call_.c ? call_.c->address.in(bindings) : unread_c, c_.get(), d, d_.get(), &algorithm_,
                               bindings.scratch, scratch_bytes_, static_cast<cudaStream_t>(bindings.stream)),
          action_);
  }

 private:
  /// The descriptor holds addresses, so every launch makes its own.
  template <class Locate>
  Owned<cublasLtMatmulDesc_t> make_operation(const Locate& locate) const {
    cublasLtMatmulDesc_t raw = nullptr;
    check(api().cublasLtMatmulDescCreate(&raw, compute_type_of(call_), type_of(factor_dtype(call_))),
          "describing a matmul");
    Owned<cublasLtMatmulDesc_t> operation(raw, api().cublasLtMatmulDescDestroy);
    const auto put = [&](auto attribute, auto value) {
      set(api().cublasLtMatmulDescSetAttribute, operation, attribute, value);
    };
    const auto put_scale = [&](auto attribute, const std::optional<Scale>& scale, const cuda::DeviceBuffer& constant) {
      if (scale) put(attribute, scale->address ? locate(*scale->address) : constant.data());
    };
    put(CUBLASLT_MATMUL_DESC_TRANSA, call_.transposes_a() ? CUBLAS_OP_T : CUBLAS_OP_N);
    put(CUBLASLT_MATMUL_DESC_TRANSB, call_.transposes_b() ? CUBLAS_OP_T : CUBLAS_OP_N);
    put(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(call_));
    if (call_.is_fp8())
      put(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<std::int8_t>(call_.precision == Precision::Fast));
    if (call_.bias) put(CUBLASLT_MATMUL_DESC_BIAS_POINTER, locate(*call_.bias));
    if (call_.bias && call_.is_fp8()) put(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(call_.bias_dtype));
    if (call_.amax) put(CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, locate(*call_.amax));
    if (call_.a_scale && call_.a_scale->mode != ScaleMode::Tensor) {
      put(kScaleModeOfA, mode_of(*call_.a_scale));
      put(kScaleModeOfB, mode_of(call_.b_scale.value()));
    }
    put_scale(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, call_.a_scale, a_constant_);
    put_scale(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, call_.b_scale, b_constant_);
    put_scale(CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, call_.d_scale, d_constant_);
    return operation;
  }

  cublasLtMatmulAlgo_t choose_algorithm(int rank) const {
    // The heuristics look at an address only for its alignment.
    const auto operation =
        make_operation([](const plan::Address& address) { return reinterpret_cast<void*>(address.alignment); });
    std::vector<cublasLtMatmulHeuristicResult_t> results(rank + 1);
    int count = 0;
    const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(
        handle_, operation.get(), a_.get(), b_.get(), c_.get(), d_.get(), make_preference(call_, scratch_bytes_).get(),
        rank + 1, results.data(), &count);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, action_);
    if (count <= rank || results[rank].state != CUBLAS_STATUS_SUCCESS) {
      fail("cuBLASLt has no {}algorithm for {}; CUBLASLT_LOG_LEVEL=1 may show why", rank == 0 ? "" : "further ",
           action_);
    }
    return results[rank].algo;
  }

  Call call_;
  int64_t scratch_bytes_;
  std::string action_ = describe(call_);
  cublasLtHandle_t handle_ = cuda::per_context<Handle>().handle;
  Owned<cublasLtMatrixLayout_t> a_ = make_layout(call_.a, call_.a.dtype, call_.batch);
  Owned<cublasLtMatrixLayout_t> b_ = make_layout(call_.b, call_.b.dtype, call_.batch);
  Owned<cublasLtMatrixLayout_t> c_ = make_layout(call_.c.value_or(call_.d), call_.c_dtype(), call_.batch);
  Owned<cublasLtMatrixLayout_t> d_ = make_layout(call_.d, call_.d.dtype, call_.batch);
  cuda::DeviceBuffer a_constant_ = upload_constant(call_.a_scale);
  cuda::DeviceBuffer b_constant_ = upload_constant(call_.b_scale);
  cuda::DeviceBuffer d_constant_ = upload_constant(call_.d_scale);
  alignas(16) std::array<std::byte, 16> alpha_{};
  alignas(16) std::array<std::byte, 16> beta_{};
  cublasLtMatmulAlgo_t algorithm_{};
};

}  // namespace

plan::Launcher load(const Call& call, int rank, int64_t scratch_bytes) {
  const auto loaded = std::make_shared<const LoadedCall>(call, rank, scratch_bytes);
  return [loaded](const plan::Bindings& bindings) { loaded->launch(bindings); };
}

}  // namespace fusemm::cublaslt
