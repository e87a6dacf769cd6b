#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/array/error.h>
#include <lockstep/comm/work.h>

namespace lockstep {

namespace detail {
struct GroupState;
struct GroupAccess;
}  // namespace detail

/// Some rank died, froze, failed or disagreed. The message names it as "rank N".
struct GroupError : Error {
  using Error::Error;
};

/// The sum of booleans is "or", min and max propagate NaN, and a mean needs floating-point values.
enum class ReduceOp { sum, mean, min, max };

/// A handle to a set of ranks, which all make the same calls in the same order. The calls record
/// no history, so they refuse to overwrite a tensor that requires grad while recording is on.
///
/// Arrays may be on any device, and results are on the same one. A collective follows the work that
/// the device had been given when the call was made. Whatever comes after it sees its results.
class Group {
 public:
  /// The length of each rank's part along a dimension. Where it is left empty, the parts are as
  /// even as they can be, with the longer ones first.
  using Sizes = std::vector<std::int64_t>;
  struct Joined {
    Array array;
    Sizes sizes;
  };

  static Group world();  ///< Starts MPI unless the program has. A world of one with no launcher.

  int rank() const;
  int size() const;
  int local_rank() const;  ///< Among this group's ranks on this machine.
  int local_size() const;

  // In place. A reduction gives the same bits on every rank.
  void all_reduce(const Array&, ReduceOp = ReduceOp::sum) const;
  void broadcast(const Array&, int root) const;
  void reduce(const Array&, int root, ReduceOp = ReduceOp::sum) const;  ///< Changes only root's.

  // Into a new array. What is joined may differ in length along `dim`, and in nothing else.
  Array all_gather(const Array&, int dim = 0) const;
  Joined all_gather_with_sizes(const Array&, int dim = 0) const;
  Array gather(const Array&, int root, int dim = 0) const;  ///< Undefined on the other ranks.
  Joined gather_with_sizes(const Array&, int root, int dim = 0) const;
  /// This rank's part of root's array. Only root's array, dim and sizes count.
  Array scatter(const Array&, int root, int dim = 0, const Sizes& = {}) const;
  /// This rank's part of what all_reduce would give.
  Array reduce_scatter(const Array&, ReduceOp = ReduceOp::sum, int dim = 0,
                       const Sizes& = {}) const;
  /// Sends part r to rank r, and joins the parts that arrive.
  Array all_to_all(const Array&, int dim = 0, const Sizes& = {}) const;

  void barrier() const;
  /// The ranks that gave the same color, in their present order.
  Group split(int color) const;
  /// The same ranks, with an order of calls and a thread of their own.
  Group duplicate() const;

  // The same, on the group's thread. Leave the arrays alone until the work is done.
  Work all_reduce_async(const Array&, ReduceOp = ReduceOp::sum) const;
  Work broadcast_async(const Array&, int root) const;
  Work reduce_async(const Array&, int root, ReduceOp = ReduceOp::sum) const;
  WorkFor<Array> all_gather_async(const Array&, int dim = 0) const;
  WorkFor<Array> gather_async(const Array&, int root, int dim = 0) const;
  WorkFor<Array> scatter_async(const Array&, int root, int dim = 0, const Sizes& = {}) const;
  WorkFor<Array> reduce_scatter_async(const Array&, ReduceOp = ReduceOp::sum, int dim = 0,
                                      const Sizes& = {}) const;
  WorkFor<Array> all_to_all_async(const Array&, int dim = 0, const Sizes& = {}) const;
  Work barrier_async() const;
  WorkFor<Group> split_async(int color) const;

  /// A collective: zeros that this group reduces in place with no staging, as it does any
  /// contiguous slice that all ranks take alike. Ordinary memory on a GPU, or where none can be
  /// shared.
  Array allocate_shared(const Shape&, Dtype = Dtype::float32, Device = {}) const;

  /// Runs `job` on the group's thread, in order with its collectives. The job may make this
  /// group's blocking calls. What it throws goes to the Work, and does not break the group.
  Work submit(std::function<void()> job) const;

  /// Breaks the group: whoever waits in it, now or later, gets a GroupError that names this rank
  /// and gives the reason. Any thread may call it, and it does not wait for the other ranks.
  void abort(const std::string& reason) const noexcept;

 private:
  friend detail::GroupAccess;
  explicit Group(std::shared_ptr<detail::GroupState> state) : state_(std::move(state)) {}

  template <class Result>
  WorkFor<Result> submit_for(std::function<Result()> job) const;

  std::shared_ptr<detail::GroupState> state_;
};

}  // namespace lockstep
