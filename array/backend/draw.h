// Random arrays, and the samplers with which every device turns random bits into values.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/host_device.h>
#include <lockstep/array/random.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {

/// Replaces default_generator() on this thread for as long as it lives.
class DefaultGenerator {
 public:
  [[nodiscard]] explicit DefaultGenerator(Generator);

 private:
  Generator generator_;
  Scoped<const Generator*> in_use_;
};

Array random_array(const Distribution&, const Shape&, Dtype, Device, const Generator&);
/// int64, from `low` up to but without `high`.
Array random_integers(std::int64_t low, std::int64_t high, const Shape&, Device, const Generator&);
/// 0 to `count` - 1 in random order, as int64 on the host.
Array random_permutation(std::int64_t count, const Generator&);

}  // namespace lockstep::detail

namespace lockstep::detail::sampler {

/// How many values of T one block of random bits gives.
template <class T>
constexpr std::int64_t batch_size = sizeof(RandomBits) / sizeof(T);
template <class T>
using Batch = std::array<T, batch_size<T>>;

/// Uniform values in [0, 1).
template <class T>
ANY_DEVICE Batch<T> unit_values(const RandomBits& bits) {
  Batch<T> values;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = static_cast<float>(static_cast<std::int32_t>(bits[i] >> 8)) * 0x1p-24F;
    } else {
      values[i] = static_cast<double>(join_words(bits[2 * i], bits[2 * i + 1]) >> 11) * 0x1p-53;
    }
  }
  return values;
}

template <class T>
struct Uniform {
  ANY_DEVICE Batch<T> operator()(const RandomBits& bits) const {
    Batch<T> batch = unit_values<T>(bits);
    for (T& value : batch) {
      const T scaled = low + value * (high - low);
      value = scaled == high ? low : scaled;  // Rounding can reach the excluded bound.
    }
    return batch;
  }

  T low;
  T high;
};

template <class T>
struct Bernoulli {
  ANY_DEVICE Batch<T> operator()(const RandomBits& bits) const {
    Batch<T> batch = unit_values<T>(bits);
    for (T& value : batch) value = value < probability ? scale : 0;
    return batch;
  }

  T probability;
  T scale;
};

/// The Box-Muller transform.
template <class T>
struct Normal {
  ANY_DEVICE Batch<T> operator()(const RandomBits& bits) const {
    Batch<T> batch = unit_values<T>(bits);
    for (std::size_t i = 0; i < batch.size(); i += 2) {
      const T radius = deviation * std::sqrt(-2 * std::log(1 - batch[i]));
      const T angle = 2 * std::numbers::pi_v<T> * batch[i + 1];
      batch[i] = mean + radius * std::cos(angle);
      batch[i + 1] = mean + radius * std::sin(angle);
    }
    return batch;
  }

  T mean;
  T deviation;
};

struct Integers {
  ANY_DEVICE Batch<std::int64_t> operator()(const RandomBits& bits) const {
    return {static_cast<std::int64_t>(low + join_words(bits[0], bits[1]) % count),
            static_cast<std::int64_t>(low + join_words(bits[2], bits[3]) % count)};
  }

  std::int64_t low;
  std::uint64_t count;
};

/// Calls body<T>(sampler) with the sampler of a distribution, for float32 or float64.
template <class Body>
void choose(const Distribution& distribution, Dtype dtype, const Body& body) {
  for_real(dtype, [&]<class T>() {
    const auto a = static_cast<T>(distribution.a);
    const auto b = static_cast<T>(distribution.b);
    switch (distribution.kind) {
      case Distribution::Kind::uniform:
        return body.template operator()<T>(Uniform<T>{a, b});
      case Distribution::Kind::bernoulli:
        return body.template operator()<T>(Bernoulli<T>{a, b});
      case Distribution::Kind::normal:
        return body.template operator()<T>(Normal<T>{a, b});
    }
  });
}

}  // namespace lockstep::detail::sampler
