// Random training programs. From one seed, every rank draws the same programs for all ranks.
#pragma once

#include <array>
#include <chrono>
#include <optional>
#include <random>
#include <thread>

#include "reducer/fixtures.h"

namespace lockstep::test {

/// Its values are all positive, so that no sum cancels and a tolerance can be relative.
struct RandomModel : nn::Module {
  static constexpr std::int64_t width = 16;
  static constexpr int weight_count = 7;
  static constexpr int buffer_count = 6;
  static constexpr std::array<std::optional<nn::BufferSync>, buffer_count> buffer_syncs{
      nn::BufferSync::mean, nn::BufferSync::mean, std::nullopt,
      nn::BufferSync::min,  nn::BufferSync::max,  nn::BufferSync::rank_zero};
  /// The weights in float64, whose gradients are exact enough to be operands.
  static constexpr int exact_vector = 0;
  static constexpr int exact_matrix = 3;

  RandomModel() {
    using enum Dtype;
    const std::array dtypes{float64, float32, float32, float64, float16, bfloat16, float32};
    for (int index = 0; index < weight_count; ++index) {
      const Tensor values = index % 2 == 0 ? waves({width}, index) / 2 + 1
                                           : (waves({width, width}, index) / 2 + 1) / width;
      register_parameter("w" + std::to_string(index), values.to(dtypes[index]));
    }
    for (const Dtype dtype : {float64, float32, int64}) {
      register_buffer(to_string(dtype), ones({2}, {dtype, home}));
    }
    register_buffer("min", ones({2}, {float32, home}), nn::BufferSync::min);
    register_buffer("max", ones({2}, {int64, home}), nn::BufferSync::max);
    register_buffer("rank_zero", ones({2}, {float64, home}), nn::BufferSync::rank_zero);
  }
};
using Models = std::array<RandomModel, 2>;

struct Layer {
  enum class Kind { weight, reentrant, builtin, branch, delay, earlier_grad };
  Kind kind;
  int model = 0;
  int weight = 0;
  std::vector<Layer> inside;
};
using Layers = std::vector<Layer>;

/// One forward and one backward.
struct RandomPass {
  Layers layers;
  double input;
  double count;
  std::vector<std::pair<int, int>> changed_buffers;  ///< A model, and one of its buffers.
  bool fails = false;  ///< At the end of its backward, in a way that a stream reports late.
};

struct RankStep {
  std::array<std::array<bool, RandomModel::weight_count>, 2> frozen{};
  std::vector<RandomPass> passes;  ///< All but the last run under no_sync.
};

struct RandomStep {
  std::vector<int> models;             ///< Those that its backwards go through.
  std::array<bool, 2> clears{};        ///< Whether it starts with zero_grad.
  std::array<bool, 2> synchronises{};  ///< Otherwise the last pass stays local too.
  std::array<bool, 2> lends_grad{};    ///< Whether `.grad` is the same on all ranks at the start.
  bool counted = false;
  bool fails = false;  ///< Whether the last pass of some rank does.
  std::vector<RankStep> ranks;
};

class ProgramWriter {
 public:
  ProgramWriter(std::uint32_t seed, int ranks) : engine_(seed) { step_.ranks.resize(ranks); }

  const RandomStep& next_step() {
    step_.models = one_in(3) ? std::vector{0, 1} : std::vector{below(2)};
    for (int model = 0; model < 2; ++model) {
      step_.lends_grad[model] = !holds_local_sums_[model];
      step_.clears[model] = !one_in(3);
      if (step_.clears[model]) holds_local_sums_[model] = false;
      if (one_in(2)) freeze_or_thaw(model);
    }
    if (!holds_local_sums_[0] && !holds_local_sums_[1]) step_.counted = one_in(2);
    step_.synchronises = {};
    for (const int model : step_.models) {
      step_.synchronises[model] = !one_in(6);
      holds_local_sums_[model] = !step_.synchronises[model];
    }
    // Repeating the last graphs lets the Reducer's guesses come true.
    const bool repeats = one_in(3) && step_.models == models_before_;
    for (RankStep& rank : step_.ranks) {
      if (!repeats) rank.passes.assign(one_in(2) ? 1 : 2 + below(2), {});
      for (RandomPass& pass : rank.passes) write_pass(pass, repeats);
    }
    RandomPass& last = step_.ranks[below(step_.ranks.size())].passes.back();
    const auto synchronises = [&](int model) { return step_.synchronises[model]; };
    step_.fails = last.fails =
        one_in(6) && last.count > 0 && std::ranges::all_of(step_.models, synchronises);
    models_before_ = step_.models;
    return step_;
  }

 private:
  int below(std::size_t limit) { return static_cast<int>(engine_() % limit); }
  bool one_in(int cases) { return below(cases) == 0; }
  int any_model() { return step_.models[below(step_.models.size())]; }

  /// On all ranks or on one. Weight 0 never freezes.
  void freeze_or_thaw(int model) {
    const int weight = 1 + below(RandomModel::weight_count - 1);
    const bool frozen = one_in(2);
    const RankStep* only = one_in(3) ? &step_.ranks[below(step_.ranks.size())] : nullptr;
    for (RankStep& rank : step_.ranks) {
      if (only == nullptr || only == &rank) rank.frozen[model][weight] = frozen;
    }
  }

  void write_pass(RandomPass& pass, bool keeps_layers) {
    pass.input = 0.5 + below(100) / 100.0;
    pass.count = one_in(4) ? 0 : 1 + below(20);
    if (one_in(8)) pass.count *= 10000;  // Weighted sums would then overflow float16.
    pass.fails = false;
    pass.changed_buffers.clear();
    while (one_in(2)) pass.changed_buffers.emplace_back(below(2), below(RandomModel::buffer_count));
    if (!keeps_layers) pass.layers = layers(0);
    // Only DistributedDataParallel::backward may miss its model.
    for (const int model : step_.models) {
      if (step_.counted && model == step_.models[0]) continue;
      Layer anchor{.kind = Layer::Kind::weight, .model = model};
      if (one_in(3)) anchor = {.kind = Layer::Kind::reentrant, .inside = {anchor}};
      pass.layers.insert(pass.layers.begin() + below(pass.layers.size() + 1), anchor);
    }
  }

  Layers layers(int depth) {
    Layers drawn(below(5 - depth));
    for (Layer& layer : drawn) {
      layer.kind = depth == 3 || one_in(3) ? Layer::Kind::weight : Layer::Kind(below(6));
      layer.model = any_model();
      layer.weight = below(RandomModel::weight_count);
      using enum Layer::Kind;
      const bool nests = layer.kind == reentrant || layer.kind == builtin || layer.kind == branch;
      if (nests) layer.inside = layers(depth + 1);
    }
    return drawn;
  }

  std::mt19937 engine_;
  RandomStep step_;
  std::vector<int> models_before_;
  std::array<bool, 2> holds_local_sums_{};
};

/// Runs a pass's forward. The reference leaves out checkpoints, delays and failures.
class Interpreter {
 public:
  /// For each model, the `.grad` of its exact matrix from before the step. It may be undefined.
  std::array<Tensor, 2> earlier_grads;

  Interpreter(const Models& models, bool is_reference)
      : models_(models), is_reference_(is_reference) {}

  void freeze(const RankStep& step) const {
    for (int model = 0; model < 2; ++model) {
      for (int weight = 0; weight < RandomModel::weight_count; ++weight) {
        models_[model].parameters()[weight].requires_grad_(!step.frozen[model][weight]);
      }
    }
  }

  Tensor loss(const RandomPass& pass) const {
    for (const auto& [model, buffer] : pass.changed_buffers) {
      models_[model].buffers()[buffer].add_(std::floor(100 * pass.input));
    }
    const Tensor input = full({2, RandomModel::width}, pass.input, float64).requires_grad_();
    const bool fails = pass.fails && !is_reference_;
    return run(pass.layers, fails ? on_the_way_back(input, [] { look_up_a_bad_index(); }) : input)
        .sum();
  }

 private:
  Tensor run(const Layers& layers, Tensor x) const {
    for (const Layer& layer : layers) x = run(layer, x);
    return x;
  }

  Tensor run(const Layer& layer, const Tensor& x) const {
    const auto inside = [this, &layer](const Tensor& input) { return run(layer.inside, input); };
    const auto sleep = [] { std::this_thread::sleep_for(std::chrono::microseconds(300)); };
    switch (layer.kind) {
      case Layer::Kind::weight:
        return through(models_[layer.model].parameters()[layer.weight], x);
      case Layer::Kind::reentrant:
        return is_reference_ ? inside(x) : reentrant_checkpoint(inside, x);
      case Layer::Kind::builtin:
        return is_reference_ ? inside(x) : builtin_checkpoint(inside, x);
      case Layer::Kind::branch:
        return (x + inside(x)) / 2;
      case Layer::Kind::delay:
        return is_reference_ || !x.clone().requires_grad() ? x : on_the_way_back(x, sleep);
      case Layer::Kind::earlier_grad:
        return through_grad(layer.model, x);
    }
    return {};
  }

  /// The bias's gradient is handed over, and buckets may leave, before the matrix is read.
  Tensor through_grad(int model, const Tensor& x) const {
    const Tensor& matrix = earlier_grads[model];
    if (!matrix.defined()) return x;
    const Tensor bias = models_[model].parameters()[RandomModel::exact_vector];
    return linear(x, matrix, bias) / (1 + matrix.mean() * RandomModel::width);
  }

  /// A float64 matrix takes its gradient straight into its bucket.
  static Tensor through(const Tensor& weight, const Tensor& x) {
    const Tensor wide = weight.to(Dtype::float64);
    return weight.dim() == 2 ? linear(x, wide) : 1.5 * log1p(x * wide);
  }

  const Models& models_;
  bool is_reference_;
};

}  // namespace lockstep::test
