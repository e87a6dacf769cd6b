// When work runs: as late as CUDA's rules allow, so that whatever lacks a wait reads poison.
// Callers hold lock_devices(), except where a function blocks.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

namespace cuda_host {

/// The work of one stream. It outlives the stream until that work has run.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  /// An event: the point at which a queue has run so many operations. With no queue, it is past.
  struct Point {
    std::shared_ptr<Queue> queue;
    std::uint64_t operations = 0;

    bool is_reached() const { return !queue || queue->finished_ >= operations; }
    /// Runs what this point depends on and nothing else. False if that is stuck on a peer.
    bool approach() const { return !queue || queue->run_until(operations); }
  };

  static std::shared_ptr<Queue> create(int device);

  int device() const { return device_; }
  Point end() { return {shared_from_this(), finished_ + pending_.size()}; }

  void enqueue(std::function<void()>);
  void enqueue_wait(Point);
  void enqueue_polled(std::function<bool()>);

  /// Runs every queue as far as its last polled operation. False if one is stuck.
  static bool serve_peers();
  /// Runs all the work of a GPU. It blocks.
  static void finish_device(int device);

 private:
  explicit Queue(int device) : device_(device) {}
  void push(std::function<bool()> attempt);
  bool run_until(std::uint64_t operations);

  int device_;
  std::deque<std::function<bool()>> pending_;
  std::uint64_t finished_ = 0;
  std::uint64_t after_last_polled_ = 0;
};

bool is_dry_run();

/// Counts a launch, and enqueues its work unless this is a dry run.
void enqueue_kernel(Queue&, std::function<void()>);

/// Blocks, and counts as a synchronisation of the host even if the point has passed.
void synchronize(const Queue::Point&);

/// Whether the point has passed. The first few `queries` run nothing, and later ones do.
bool query(const Queue::Point&, int& queries);

}  // namespace cuda_host
