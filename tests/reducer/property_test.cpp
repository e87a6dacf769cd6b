// Whatever each rank runs, the result is that of one process that runs every rank's program.
#include <cstdlib>
#include <deque>
#include <numeric>

#include "reducer/programs.h"

namespace lockstep::test {
namespace {

using Ddp = DistributedDataParallel;

/// The contract of DistributedDataParallel, with an unwrapped copy of the models for each rank.
class OneProcess {
 public:
  explicit OneProcess(int ranks) : copies_(ranks) {
    for (int model = 0; model < 2; ++model) {
      accounts_[model] = Account(ranks);
      commit_buffers(model);
    }
  }

  void run(const RandomStep& step) {
    for (int model = 0; model < 2; ++model) {
      earlier_grads_[model] =
          step.lends_grad[model] ? gradient(model, RandomModel::exact_matrix) : Tensor();
      if (step.clears[model]) accounts_[model] = Account(copies_.size());
    }
    for (std::size_t rank = 0; rank < copies_.size(); ++rank) {
      Interpreter(copies_[rank], true).freeze(step.ranks[rank]);
      for (const RandomPass& pass : step.ranks[rank].passes) run(step, pass, rank);
    }
    for (int model = 0; model < 2; ++model) {
      if (!step.synchronises[model]) continue;
      if (step.fails) {
        restore_buffers(model);
      } else {
        settle_gradients(model, step.counted);
        settle_buffers(model);
        commit_buffers(model);
      }
      accounts_[model] = Account(copies_.size(), accounts_[model].settled);
    }
  }

  Tensor gradient(int model, int weight) const { return accounts_[model].settled[weight]; }
  bool has_local_sum(int model, int weight, int rank) const {
    return accounts_[model].sums[rank][weight].defined();
  }
  bool has_local_sum_anywhere(int model, int weight) const {
    return std::ranges::any_of(accounts_[model].sums,
                               [&](const Gradients& sums) { return sums[weight].defined(); });
  }
  Tensor buffer(int model, int buffer, int rank) const {
    return copies_[rank][model].buffers()[buffer];
  }

  void take_weights(int model, const RandomModel& source) {
    for (const Models& copy : copies_) {
      for (int weight = 0; weight < RandomModel::weight_count; ++weight) {
        copy[model].parameters()[weight].detach().copy_(source.parameters()[weight].detach());
      }
    }
  }

 private:
  using Gradients = std::array<Tensor, RandomModel::weight_count>;
  struct Account {
    explicit Account(std::size_t ranks = 0, Gradients earlier = {})
        : settled(std::move(earlier)), sums(ranks), counts(ranks) {}

    Gradients settled;
    // Each rank's, since the last synchronisation.
    std::vector<Gradients> sums;
    std::vector<double> counts;
  };

  static void add(Tensor& sum, const Tensor& term, double factor) {
    if (!term.defined()) return;
    const Tensor scaled = term.to(Dtype::float64) * factor;
    sum = sum.defined() ? sum + scaled : scaled;
  }

  void run(const RandomStep& step, const RandomPass& pass, std::size_t rank) {
    Models& copy = copies_[rank];
    Interpreter interpreter(copy, true);
    interpreter.earlier_grads = earlier_grads_;
    const Tensor loss = interpreter.loss(pass);
    const double count = step.counted ? pass.count : 1;
    if (count > 0) loss.backward();
    for (const int model : step.models) {
      accounts_[model].counts[rank] += count;
      for (int weight = 0; weight < RandomModel::weight_count; ++weight) {
        add(accounts_[model].sums[rank][weight], copy[model].parameters()[weight].grad(), count);
      }
      copy[model].zero_grad();
    }
  }

  double total_count(int model) const {
    return std::reduce(accounts_[model].counts.begin(), accounts_[model].counts.end());
  }

  void settle_gradients(int model, bool counted) {
    Account& account = accounts_[model];
    const double total = counted ? total_count(model) : static_cast<double>(copies_.size());
    for (const Gradients& sums : account.sums) {
      for (int weight = 0; weight < RandomModel::weight_count; ++weight) {
        add(account.settled[weight], sums[weight], 1 / total);
      }
    }
  }

  void settle_buffers(int model) {
    for (int index = 0; index < RandomModel::buffer_count; ++index) {
      const auto sync = RandomModel::buffer_syncs[index];
      if (!sync) continue;
      Tensors with_a_say;
      for (int rank = 0; rank < std::ssize(copies_); ++rank) {
        const bool has_say = accounts_[model].counts[rank] > 0 || total_count(model) == 0;
        if (has_say) with_a_say.push_back(buffer(model, index, rank).to(Dtype::float64));
      }
      const Tensor all = stack(with_a_say);
      const std::array results{all.mean(0), all.min(0), all.max(0),
                               buffer(model, index, 0).clone()};
      for (const Models& copy : copies_) {
        copy[model].buffers()[index].copy_(results[static_cast<int>(*sync)]);
      }
    }
  }

  void commit_buffers(int model) {
    committed_[model].clear();
    for (const Models& copy : copies_) {
      for (const Tensor& values : copy[model].buffers()) {
        committed_[model].emplace_back(values, values.clone());
      }
    }
  }

  void restore_buffers(int model) const {
    for (const auto& [values, earlier] : committed_[model]) values.copy_(earlier);
  }

  std::deque<Models> copies_;
  std::array<Account, 2> accounts_;
  std::array<Tensor, 2> earlier_grads_;
  std::array<std::vector<std::pair<Tensor, Tensor>>, 2> committed_;
};

/// This rank's side of a program.
class Replica {
 public:
  /// Only the first model is sharded, if the options ask for that.
  Replica(const Group& group, DdpOptions options, const RankStep& first)
      : is_sharded(options.sharding != ParameterSharding::none), interpreter_(models, false) {
    interpreter_.freeze(first);
    wrappers_.emplace_back(models[0], group, options);
    options.sharding = ParameterSharding::none;
    wrappers_.emplace_back(models[1], group, options);
  }

  void run(const RandomStep& step, const RankStep& own) {
    for (int model = 0; model < 2; ++model) {
      const Tensor grad = models[model].parameters()[RandomModel::exact_matrix].grad();
      interpreter_.earlier_grads[model] =
          step.lends_grad[model] && grad.defined() ? grad.detach() : Tensor();
      if (step.clears[model]) models[model].zero_grad();
    }
    interpreter_.freeze(own);
    for (const RandomPass& pass : own.passes) {
      const bool is_last = &pass == &own.passes.back();
      const auto first_held = wrappers_[0].no_sync(!is_last || !step.synchronises[0]);
      const auto second_held = wrappers_[1].no_sync(!is_last || !step.synchronises[1]);
      const auto expect = [&](const std::function<void()>& backward) {
        if (!step.fails || !is_last) return backward();
        EXPECT_TRUE(throws(backward, {"index 9 is out of range"}));
      };
      const Tensor loss = interpreter_.loss(pass);
      if (!step.counted) {
        expect([&] { loss.backward(); });
      } else if (pass.count > 0 || step.models.size() == 1) {
        expect([&] { wrappers_[step.models[0]].backward(loss, pass.count); });
      } else {
        for (const int model : step.models) expect([&] { wrappers_[model].backward({}, 0); });
      }
    }
    wrappers_[0].join();
  }

  Models models;
  bool is_sharded;

 private:
  Interpreter interpreter_;
  std::deque<Ddp> wrappers_;
};

double tolerance_of(Dtype dtype) {
  if (dtype == Dtype::float64) return 1e-12;
  if (dtype == Dtype::float32) return 1e-5;
  return dtype == Dtype::float16 ? 5e-3 : 4e-2;
}

void compare(const Replica& replica, const OneProcess& reference, const RandomStep& step,
             int rank) {
  for (int model = 0; model < 2; ++model) {
    SCOPED_TRACE("model " + std::to_string(model));
    const Tensors weights = replica.models[model].parameters();
    Tensors shared{zeros({1}, float64)};
    for (int index = 0; index < RandomModel::weight_count; ++index) {
      const Tensor grad = weights[index].grad();
      if (reference.has_local_sum(model, index, rank)) {
        EXPECT_TRUE(grad.defined()) << "weight " << index;
      } else if (!replica.is_sharded || model > 0 ||
                 !reference.has_local_sum_anywhere(model, index)) {
        EXPECT_TRUE(
            near(grad, reference.gradient(model, index), tolerance_of(weights[index].dtype())))
            << "weight " << index;
      }
      if (grad.defined() && step.synchronises[model]) {
        shared.push_back(grad.flatten().to(Dtype::float64));
      }
    }
    const Tensors buffers = replica.models[model].buffers();
    for (int index = 0; index < RandomModel::buffer_count; ++index) {
      EXPECT_TRUE(near(buffers[index], reference.buffer(model, index, rank), 1e-6))
          << "buffer " << index;
      if (RandomModel::buffer_syncs[index]) shared.push_back(buffers[index].to(Dtype::float64));
    }
    if (testing::Test::HasFailure()) return;
    if (step.synchronises[model]) {
      EXPECT_TRUE(same_on_every_rank(cat(shared)));
    }
  }
}

/// A rank that waits for the second model's gradients cannot lend its slices of the first, so then
/// no other rank may have passes left.
RandomStep suited_to_sharding(RandomStep step) {
  if (step.synchronises[0] || !step.synchronises[1]) return step;
  for (RankStep& rank : step.ranks) rank.passes.erase(rank.passes.begin(), rank.passes.end() - 1);
  return step;
}

void run_program(const Group& group, std::uint32_t seed, ParameterSharding sharding) {
  constexpr std::array<std::size_t, 4> bucket_sizes{1, 200, 2500, 0};
  ProgramWriter writer(seed, group.size());
  const bool is_sharded = sharding != ParameterSharding::none;
  const auto next_step = [&] {
    return is_sharded ? suited_to_sharding(writer.next_step()) : writer.next_step();
  };
  RandomStep step = next_step();
  DdpOptions options{.bucket_bytes = bucket_sizes[seed % bucket_sizes.size()],
                     .checksum_interval = 3,
                     .sharding = sharding,
                     .smallest_sharded = seed % 3 == 0 ? 100 : 1};
  if (seed % 3 == 2 && !is_sharded) {
    options.bucket_hook = [](const GradientBucket& bucket, const Group& ranks) {
      ranks.all_reduce(bucket.flat);
    };
  }
  Replica replica(group, options, step.ranks[group.rank()]);
  OneProcess reference(group.size());
  for (int number = 0; number < 16 && !testing::Test::HasFailure(); ++number) {
    SCOPED_TRACE("seed " + std::to_string(seed) + ", step " + std::to_string(number));
    replica.run(step, step.ranks[group.rank()]);
    reference.run(step);
    compare(replica, reference, step, group.rank());
    for (int model = 0; model < 2; ++model) {
      if (!step.synchronises[model]) continue;
      optim::Sgd(replica.models[model].parameters(), {.lr = 1e-6}).step();
      reference.take_weights(model, replica.models[model]);
    }
    step = next_step();
  }
}

class RandomPrograms : public InEveryLayout {
 public:
  static void run_programs(ParameterSharding sharding, std::uint32_t usual_seeds) {
    detail::GroupOptions chosen = options();
    chosen.chunk_bytes = 1024;
    const Group ranks = make_group(chosen);
    const char* asked = std::getenv("LOCKSTEP_TEST_SEEDS");
    const auto seeds = asked != nullptr ? std::stoul(asked) : usual_seeds;
    for (std::uint32_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
      run_program(ranks, seed, sharding);
    }
  }
};

TEST_P(RandomPrograms, MatchOneProcess) { run_programs(ParameterSharding::none, 8); }
TEST_P(RandomPrograms, MatchOneProcessWhenFullySharded) {
  run_programs(ParameterSharding::full, 4);
}

TEST_P(RandomPrograms, MatchOneProcessWithShardedGradients) {
  run_programs(ParameterSharding::gradients, 2);
}

TEST_P(RandomPrograms, MatchOneProcessWithHybridSharding) {
  if (size % 2 != 0) GTEST_SKIP() << "The machines differ.";
  run_programs(ParameterSharding::hybrid, 2);
}

INSTANTIATE_TEST_SUITE_P(Reducer, RandomPrograms,
                         testing::Values(layouts[0], layouts[1], layouts[2]),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace lockstep::test
