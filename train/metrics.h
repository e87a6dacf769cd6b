#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include <lockstep/comm/group.h>

namespace lockstep::train {

/// Records numbers in a folder, as metrics.jsonl and as a TensorBoard event file. Only rank 0
/// touches the folder. Nothing here is a collective, so the other ranks may call it or not.
class Metrics {
 public:
  /// Makes the folder. Of what it already holds, the steps before `first_step` are kept.
  explicit Metrics(const std::filesystem::path& folder, std::int64_t first_step = 0,
                   const Group& = Group::world());
  Metrics(Metrics&&) noexcept;
  Metrics& operator=(Metrics&&) noexcept;
  ~Metrics();

  /// When it returns, a reader of either file sees the value. The name is UTF-8.
  void write(std::int64_t step, std::string_view name, double value);

 private:
  struct Files;
  std::unique_ptr<Files> files_;  ///< On rank 0.
};

}  // namespace lockstep::train
