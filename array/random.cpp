#include <mutex>
#include <utility>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/draw.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/side_effect_log.h>
#include <lockstep/array/random.h>
#include <lockstep/base/launcher_environment.h>

namespace lockstep {
namespace detail {

struct GeneratorState {
  std::mutex mutex;
  std::uint64_t seed = 0;
  std::uint64_t stream = 0;
  std::uint64_t draws = 0;
};

struct GeneratorAccess {
  static Draw advance(const Generator& generator) {
    GeneratorState& state = *generator.state_;
    const std::scoped_lock lock(state.mutex);
    const RandomBits bits = philox(state.seed, state.draws++, state.stream);
    return {join_words(bits[0], bits[1]), join_words(bits[2], bits[3])};
  }
};

namespace {

thread_local const Generator* default_override = nullptr;

Draw next_draw(const Generator& generator) {
  const auto fresh = [&] { return GeneratorAccess::advance(generator); };
  SideEffectLog* log = SideEffectLog::current();
  return log != nullptr ? log->draw(fresh) : fresh();
}

}  // namespace

DefaultGenerator::DefaultGenerator(Generator generator)
    : generator_(std::move(generator)), in_use_(default_override, &generator_) {}

Array random_array(const Distribution& distribution, const Shape& shape, Dtype dtype, Device device,
                   const Generator& generator) {
  if (!is_floating(dtype)) fail("random: the dtype must be floating-point, not {}", dtype);
  const Array result = Array::empty(shape, compute_dtype(dtype), device);
  launch("random", &Kernels::random, next_draw(generator), distribution, Output(result));
  Array rounded = result.to(dtype);
  if (dtype != result.dtype() && distribution.kind == Distribution::Kind::uniform) {
    // Rounding to 16 bits often reaches the upper bound, which is excluded.
    const auto number = [&](double value) { return Array::full({}, value, dtype, device); };
    const Array at_end = map("random", functor::Equal{}, rounded, number(distribution.b));
    map_into("random", rounded, functor::Where{}, at_end, number(distribution.a), rounded);
  }
  return rounded;
}

Array random_integers(std::int64_t low, std::int64_t high, const Shape& shape, Device device,
                      const Generator& generator) {
  if (low >= high) fail("randint: there is no integer from {} up to {}", low, high);
  Array result = Array::empty(shape, Dtype::int64, device);
  const std::uint64_t count = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
  launch("randint", &Kernels::random_integers, next_draw(generator), low, count, Output(result));
  return result;
}

Array random_permutation(std::int64_t count, const Generator& generator) {
  Array result = iota(count, Device());
  auto* order = result.data<std::int64_t>();
  const Draw draw = next_draw(generator);
  for (std::int64_t last = count - 1; last > 0; --last) {
    const RandomBits bits = draw.block(last);
    std::swap(order[last], order[join_words(bits[0], bits[1]) % (last + 1)]);
  }
  return result;
}

}  // namespace detail

Generator::Generator(std::uint64_t seed, std::uint64_t stream)
    : state_(std::make_shared<detail::GeneratorState>()) {
  state_->seed = seed;
  state_->stream = stream;
}

void Generator::manual_seed(std::uint64_t seed) const {
  const detail::SideEffectLog* log = detail::SideEffectLog::current();
  if (log != nullptr && log->is_replaying()) return;  // Recomputation must not reseed.
  const std::scoped_lock lock(state_->mutex);
  state_->seed = seed;
  state_->draws = 0;
}

std::map<std::string, Array> Generator::state_dict() const {
  const auto word = [](std::uint64_t bits) {
    return Array::from_vector<std::int64_t>({static_cast<std::int64_t>(bits)}, {});
  };
  const std::scoped_lock lock(state_->mutex);
  return {{"seed", word(state_->seed)},
          {"stream", word(state_->stream)},
          {"draws", word(state_->draws)}};
}

void Generator::load_state_dict(const std::map<std::string, Array>& arrays) const {
  const auto word = [&](const char* name) {
    const auto entry = arrays.find(name);
    if (entry == arrays.end() || !entry->second.defined() || entry->second.numel() != 1 ||
        entry->second.dtype() != Dtype::int64) {
      detail::fail("load_state_dict: a generator needs '{}', as one int64", name);
    }
    return static_cast<std::uint64_t>(entry->second.item<std::int64_t>());
  };
  const std::uint64_t seed = word("seed");
  const std::uint64_t stream = word("stream");
  const std::uint64_t draws = word("draws");
  const std::scoped_lock lock(state_->mutex);
  state_->seed = seed;
  state_->stream = stream;
  state_->draws = draws;
}

Generator default_generator() {
  static const Generator generator(0, detail::launcher_rank().value_or(0));
  return detail::default_override != nullptr ? *detail::default_override : generator;
}

void manual_seed(std::uint64_t seed) { default_generator().manual_seed(seed); }

}  // namespace lockstep
