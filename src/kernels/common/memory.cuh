// Loads and stores of elements, one at a time or in aligned runs of up to 16 bytes. Offsets count elements.
#pragma once

#include "kernels/common/formats.cuh"

namespace fusemm::device {

template <int Bytes>
struct Words {
  alignas(Bytes) uint32 word[Bytes / 4];
};
template <>
struct Words<2> {
  uint16 word[1];
};
template <>
struct Words<1> {
  uint8 word[1];
};

template <class T>
DEVICE int64 byte_offset(int64 offset) {
  return T::kBits == 4 ? offset >> 1 : offset * (T::kBits / 8);
}

/// `Count` elements as they lie in memory. They must fill whole bytes, unless there is only one.
template <class T, int Count>
struct Run : Words<(Count * T::kBits + 7) / 8> {
  using Value = typename T::Value;

  static DEVICE Run load(const char* buffer, int64 offset) {
    Run run = *reinterpret_cast<const Run*>(buffer + byte_offset<T>(offset));
    if constexpr (Count * T::kBits == 4) run.word[0] >>= (offset & 1) * 4;
    return run;
  }

  /// An element, decoded by any format of the same width.
  template <class As>
  DEVICE typename As::Value as(int i) const {
    typename As::Bits bits;
    if constexpr (T::kBits >= 32) {
      memcpy(&bits, this->word + i * T::kBits / 32, sizeof(bits));
    } else {
      bits = this->word[i * T::kBits / 32] >> (i * T::kBits % 32);
    }
    return As::decode(bits);
  }

  DEVICE Value operator[](int i) const { return as<T>(i); }

  static DEVICE Run of(const Value* values) {
    Run run{};
    constexpr int kStep = Count > 1 && T::kBits < 32 && kSame<Value, float> ? 2 : 1;
    UNROLL
    for (int i = 0; i < Count; i += kStep) {
      if constexpr (T::kBits >= 32) {
        const typename T::Bits bits = T::encode(values[i]);
        memcpy(run.word + i * T::kBits / 32, &bits, sizeof(bits));
      } else if constexpr (kStep == 2) {
        run.word[i * T::kBits / 32] |= T::encode_pair(values[i], values[i + 1]) << (i * T::kBits % 32);
      } else {
        run.word[i * T::kBits / 32] |= uint32{T::encode(values[i])} << (i * T::kBits % 32);
      }
    }
    return run;
  }
};

template <class T>
DEVICE typename T::Value load(const char* buffer, int64 offset) {
  return Run<T, 1>::load(buffer, offset)[0];
}

template <class T>
DEVICE void store(char* buffer, int64 offset, typename T::Value value) {
  char* const byte = buffer + byte_offset<T>(offset);
  if constexpr (T::kBits == 4) {
    // The other half of the byte may be another thread's, and atomics work on whole words.
    const auto within = static_cast<uint32>(reinterpret_cast<uint64>(byte) % 4);
    const uint32 shift = within * 8 + (offset & 1) * 4;
    auto* const word = reinterpret_cast<uint32*>(byte - within);
    atomicAnd(word, ~(0xfU << shift));
    atomicOr(word, uint32{T::encode(value)} << shift);
  } else {
    *reinterpret_cast<typename T::Bits*>(byte) = T::encode(value);
  }
}

template <class T, int Count>
DEVICE void load_run(typename T::Value* values, const char* buffer, int64 offset) {
  const auto run = Run<T, Count>::load(buffer, offset);
  UNROLL
  for (int i = 0; i < Count; ++i) values[i] = run[i];
}

template <class T, int Count>
DEVICE void store_run(char* buffer, int64 offset, const typename T::Value* values) {
  if constexpr (Count == 1) {
    store<T>(buffer, offset, values[0]);
  } else {
    *reinterpret_cast<Run<T, Count>*>(buffer + byte_offset<T>(offset)) = Run<T, Count>::of(values);
  }
}

}  // namespace fusemm::device
