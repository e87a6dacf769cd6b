#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/comm/group.h>
#include <lockstep/nn/buffer_sync.h>
#include <lockstep/reducer/step_stats.h>

namespace lockstep {

struct GradientReducerOptions {
  /// A bucket is full once it holds this much, so no parameter is split. 0: chosen by the library.
  std::size_t bucket_bytes = 0;
  /// Every this many steps, and more often at first, check that the ranks' parameters are
  /// identical. 0: never.
  std::int64_t checksum_interval = 50;
  /// By name, the buffers that the ranks agree on in another way than a floating-point mean.
  std::map<std::string, nn::BufferSync> buffer_sync = {};
};

/// Averages over ranks the gradients that a program computes by itself, while it computes the rest.
///
/// A step is begin(), any number of add(), and finish(). Which parameters get a gradient, how often
/// and in what order may differ by rank and by step. A call that throws in the middle of a step
/// fails it, as fail() does. One thread at a time may use it.
///
/// To accumulate, put passes of begin_local(), add() and finish_local() before the step's begin().
class GradientReducer {
 public:
  struct Named {
    std::string name;
    Array values;
  };

  /// A collective. Gives every rank the parameters and buffers of rank 0, and keeps these arrays.
  /// If they differ in name, order, shape or dtype, it throws a plain Error on every rank.
  explicit GradientReducer(std::vector<Named> parameters, const Group& = Group::world(),
                           const GradientReducerOptions& = {}, std::vector<Named> buffers = {});
  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;
  ~GradientReducer();

  /// This rank's gradients will be those of a mean over `count` samples, and are ignored if that is
  /// 0. With no count, all ranks weigh the same.
  void begin(std::optional<double> count = std::nullopt);
  /// A hint, before the step's first add(): one more gradient will come for this parameter. As many
  /// more are waited for as came unexpected in recent steps. Only overlap depends on it.
  void expect(std::size_t parameter);
  /// Copies the gradient, or adds it to an earlier one of the step. It never waits for other ranks.
  /// That of a 16-bit parameter may be float32.
  void add(std::size_t parameter, const Array& gradient);
  /// This rank cannot complete the step. Call finish() next, to tell the others.
  void fail(const std::string& reason);
  /// A collective: the mean for each parameter, undefined where no rank had a gradient, and valid
  /// until the next begin(). It also makes the ranks agree on the buffers that changed on any.
  /// If the step has failed anywhere it throws a GroupError on every rank, and the next may begin.
  std::vector<Array> finish();

  /// As begin(), for a pass that sends nothing. Its gradients, its count and any failure join those
  /// of the next finish().
  void begin_local(std::optional<double> count = std::nullopt);
  void finish_local();
  /// Between passes: what finish() would give if this rank were alone, or undefined. It is valid
  /// until the next pass, and float32 for a 16-bit parameter.
  Array local_gradient(std::size_t parameter) const;
  /// Replaces that, or with an undefined array drops it. The counts are dropped with the last one.
  void set_local_gradient(std::size_t parameter, const Array& gradient);

  StepStats last_step() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
