#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace lockstep {

class Array;

namespace detail {
struct GeneratorState;
struct GeneratorAccess;
}  // namespace detail

/// A source of counter-based random numbers: what is drawn depends on the seed, the stream and the
/// draws before it, never on the number of threads. Copies are handles to the same generator.
class Generator {
 public:
  /// Generators of one seed and different streams are independent.
  explicit Generator(std::uint64_t seed, std::uint64_t stream = 0);

  /// Starts again, from `seed`.
  void manual_seed(std::uint64_t seed) const;

  /// "seed", "stream" and "draws", each the bits of one int64. They decide all further draws.
  std::map<std::string, Array> state_dict() const;
  void load_state_dict(const std::map<std::string, Array>&) const;

 private:
  friend detail::GeneratorAccess;
  std::shared_ptr<detail::GeneratorState> state_;
};

/// The generator that random ops use unless given another. Its stream is the rank of this process.
Generator default_generator();

/// Seeds the default generator. From one seed, each rank draws its own numbers, and rank 0 those
/// of a lone process. For draws that all ranks share, pass a Generator object.
void manual_seed(std::uint64_t);

}  // namespace lockstep
