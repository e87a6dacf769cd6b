#pragma once

#include <memory>
#include <string>

namespace lockstep {

/// While one lives, this rank is known to be at long work of its own, such as evaluation. The
/// others wait for it past LOCKSTEP_TIMEOUT, for as long as it shows signs of life. It is no
/// collective, and sections may nest. The name shows in warnings and in `lockstep status`.
class Section {
 public:
  [[nodiscard]] explicit Section(std::string name);
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;
  ~Section();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
