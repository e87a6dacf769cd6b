#pragma once

#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/reducer/ddp.h>
#include <lockstep/reducer/replicas.h>

namespace lockstep {

/// Marks an argument of DataParallel::forward that every replica gets all of, such as a mask.
struct CopiedWhole {
  operator const Tensor&() const { return tensor; }
  Tensor tensor;
};

/// Keeps a replica of the module on each device of one process. forward() scatters the batch along
/// dim 0, runs the replicas side by side and gathers on the first device. Backward leaves in
/// module() the gradient of the whole batch, averaged over the ranks of the group. The rest is as
/// in DistributedDataParallel.
template <class M>
class DataParallel {
 public:
  using Make = std::function<std::unique_ptr<M>()>;

  /// With sharding, `make` runs under a ShardedConstruction.
  DataParallel(Make make, std::vector<Device> devices, Group group = Group::world(),
               DdpOptions options = {})
      : replicas_(std::move(make), std::move(devices), group, options),
        ddp_(std::make_unique<DistributedDataParallel>(module(), std::move(group),
                                                       std::move(options))) {
    replicas_.merge_buffers_before(*ddp_);
  }

  /// For options that name the module's own tensors, as `local` does.
  template <std::invocable<M&> MakeOptions>
  DataParallel(Make make, std::vector<Device> devices, Group group, MakeOptions options_for)
      : replicas_(std::move(make), std::move(devices)),
        ddp_(std::make_unique<DistributedDataParallel>(module(), std::move(group),
                                                       options_for(module()))) {
    replicas_.merge_buffers_before(*ddp_);
  }

  /// Give its parameters to the optimizer. The other replicas follow them.
  M& module() { return replica(0); }
  /// What keeps module() the same on every rank.
  DistributedDataParallel& wrapper() { return *ddp_; }

  /// Tensor arguments are scattered, unless they are scalars or CopiedWhole; others are passed on.
  /// Returns what M::forward does: a Tensor, Tensors, or a tuple, pair or array of them.
  template <class... Arguments>
  auto forward(const Arguments&... arguments)
      -> std::remove_cvref_t<decltype(module().forward(arguments...))> {
    using Result = std::remove_cvref_t<decltype(module().forward(arguments...))>;
    detail::Replicas::Forward step(replicas_, {batch_tensors(arguments)...});
    const std::tuple<decltype(share(step, arguments))...> shares{share(step, arguments)...};

    std::vector<Result> results;
    step.run([&](std::size_t index) {
      const auto call = [&](const auto&... of) { return replica(index).forward(of(index)...); };
      results.push_back(std::apply(call, shares));
    });
    return join(step, results);
  }

  void backward(const Tensor& loss, double count, BackwardOptions options = {}) {
    ddp_->backward(loss, count, std::move(options));
  }
  [[nodiscard]] DistributedDataParallel::NoSync no_sync(bool active = true) {
    return ddp_->no_sync(active);
  }
  bool gradients_are_finite() const { return ddp_->gradients_are_finite(); }
  StepStats last_step() const { return ddp_->last_step(); }

 private:
  using Step = detail::Replicas::Forward;

  M& replica(std::size_t index) { return static_cast<M&>(replicas_.module(index)); }

  template <class Argument>
  static Tensors batch_tensors(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, Tensor>) return {argument};
    if constexpr (std::is_same_v<Argument, Tensors>) return argument;
    return {};
  }

  /// A function from a replica's number to what that replica gets of `argument`.
  template <class Argument>
  static auto share(const Step& step, const Argument& argument) {
    const auto pick_from = [](auto parts) {
      return [all = std::move(parts)](std::size_t index) -> const auto& { return all[index]; };
    };
    if constexpr (std::is_same_v<Argument, CopiedWhole>) {
      return pick_from(step.copy(argument.tensor));
    } else if constexpr (std::is_same_v<Argument, Tensor> || std::is_same_v<Argument, Tensors>) {
      return pick_from(step.scatter(argument));
    } else {
      return [same = &argument](std::size_t /*index*/) -> const Argument& { return *same; };
    }
  }

  template <class Result>
  static Result join(const Step& step, const std::vector<Result>& results) {
    if constexpr (std::is_same_v<Result, Tensor> || std::is_same_v<Result, Tensors>) {
      return step.gather(results);
    } else {
      static_assert(
          requires { std::tuple_size<Result>::value; },
          "forward must return a Tensor, Tensors, or a tuple, pair or array of them");
      const auto join_element = [&]<std::size_t place>() {
        std::vector<std::tuple_element_t<place, Result>> column;
        column.reserve(results.size());
        for (const Result& result : results) column.push_back(std::get<place>(result));
        return join(step, column);
      };
      return [&]<std::size_t... places>(std::index_sequence<places...>) {
        return Result { join_element.template operator()<places>()... };
      }(std::make_index_sequence<std::tuple_size_v<Result>>());
    }
  }

  detail::Replicas replicas_;
  std::unique_ptr<DistributedDataParallel> ddp_;
};

}  // namespace lockstep
