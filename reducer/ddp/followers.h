#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/nn/module.h>

namespace lockstep::detail {

/// Keeps the parameters and buffers of a process's other replicas equal to those of its first.
///
/// A follower's parameter is no leaf: its history leads to the leader's. So the engine's dependency
/// count covers all the replicas, and the Reducer, hooks and grad() see one gradient, the whole
/// one.
class Followers {
 public:
  /// Moves each module to its device. The first leads.
  Followers(std::span<const std::unique_ptr<nn::Module>>, std::span<const Device>);

  /// Before a forward pass: copies what has changed in the leader, and nothing else.
  void follow();
  /// After it: what changed meanwhile is each replica's own doing, and must not be copied.
  void note_forward(std::size_t replicas_that_ran);
  /// Combines in the leader the buffers that any replica changed, each by its BufferSync and over
  /// the replicas that ran. The next follow() spreads them, and the leader's other buffers.
  void merge_buffers();

 private:
  /// One tensor, in every replica.
  struct Family {
    bool leader_has_news() const;
    void copy_news();

    Tensor leader;
    Tensors followers;
    std::optional<std::uint64_t> version_followed;
    std::uint64_t versions_merged = 0;  ///< Of a buffer: the sum over all replicas.
    std::optional<nn::BufferSync> sync;
  };

  static void link_gradients(const Family&);
  static std::uint64_t sum_of_versions(const Family&);

  std::vector<Family> parameters_;
  std::vector<Family> buffers_;
  std::size_t followers_that_ran_ = 0;  ///< Since the last merge. They are the first ones.
};

}  // namespace lockstep::detail
