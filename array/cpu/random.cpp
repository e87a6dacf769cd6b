#include <cmath>
#include <numbers>

#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>
#include <lockstep/array/geometry.h>

namespace lockstep::detail::cpu {
namespace {

/// As many values of T as one block of random bits gives.
template <class T>
using Batch = std::array<T, sizeof(RandomBits) / sizeof(T)>;

/// From 0 up to 1.
template <class T>
Batch<T> unit_values(const RandomBits& bits) {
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

template <class T, class MakeBatch>
void generate(Draw draw, const Output& output, MakeBatch make_batch) {
  constexpr auto width = static_cast<std::int64_t>(Batch<T>().size());
  T* out = output.data<T>();
  const std::int64_t whole = output.numel() / width;
  const auto write = [=](std::int64_t block, std::int64_t count) {
    const Batch<T> batch = make_batch(draw.block(block));
    for (std::int64_t i = 0; i < count; ++i) out[block * width + i] = batch[i];
  };
  for_each_item(whole, 4 * width, [=](std::int64_t block) { write(block, width); });
  write(whole, output.numel() - whole * width);
}

template <class T, class Transform>
void generate_from_unit(Draw draw, const Output& output, Transform transform) {
  generate<T>(draw, output, [=](const RandomBits& bits) {
    Batch<T> batch = unit_values<T>(bits);
    for (T& value : batch) value = transform(value);
    return batch;
  });
}

/// By the Box-Muller transform.
template <class T>
void generate_normal(Draw draw, const Output& output, T mean, T deviation) {
  generate<T>(draw, output, [=](const RandomBits& bits) {
    Batch<T> batch = unit_values<T>(bits);
    for (std::size_t i = 0; i < batch.size(); i += 2) {
      const T radius = deviation * std::sqrt(-2 * std::log(1 - batch[i]));
      const T angle = 2 * std::numbers::pi_v<T> * batch[i + 1];
      batch[i] = mean + radius * std::cos(angle);
      batch[i + 1] = mean + radius * std::sin(angle);
    }
    return batch;
  });
}

}  // namespace

void CpuKernels::iota(const Output& output) const {
  for_each_item(output.numel(), 1,
                [out = output.data<std::int64_t>()](std::int64_t i) { out[i] = i; });
}

void CpuKernels::random(const Draw& draw, const Distribution& distribution,
                        const Output& output) const {
  for_real(output.dtype(), [&]<class T>() {
    const auto a = static_cast<T>(distribution.a);
    const auto b = static_cast<T>(distribution.b);
    switch (distribution.kind) {
      case Distribution::Kind::uniform:
        return generate_from_unit<T>(draw, output, [=](T unit) {
          const T value = a + unit * (b - a);
          return value == b ? a : value;  // Rounding can reach the end that is left out.
        });
      case Distribution::Kind::bernoulli:
        return generate_from_unit<T>(draw, output, [=](T unit) { return unit < a ? b : 0; });
      case Distribution::Kind::normal:
        return generate_normal(draw, output, a, b);
    }
  });
}

void CpuKernels::random_integers(const Draw& draw, std::int64_t low, std::uint64_t count,
                                 const Output& output) const {
  const auto pick = [=](std::uint32_t first, std::uint32_t second) {
    return static_cast<std::int64_t>(low + join_words(first, second) % count);
  };
  generate<std::int64_t>(draw, output, [=](const RandomBits& bits) {
    return Batch<std::int64_t>{pick(bits[0], bits[1]), pick(bits[2], bits[3])};
  });
}

}  // namespace lockstep::detail::cpu
