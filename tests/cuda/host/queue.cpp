#include "queue.h"

#include <cuda_host.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "devices.h"

namespace cuda_host {
namespace {

using namespace std::chrono_literals;

/// As on a GPU, the host cannot get ahead without limit.
constexpr std::size_t deepest_queue = 4096;
constexpr int fruitless_queries = 3;
constexpr auto pause_while_stuck = 100us;
constexpr auto pause_while_idle = 20ms;

std::atomic<std::int64_t> synchronizations = 0;

std::atomic<std::int64_t> launch_count = 0;
std::atomic<bool> dry_run = false;

using Queues = std::vector<std::shared_ptr<Queue>>;

bool make_progress(const Queue::Point& point) {
  const auto lock = lock_devices();
  if (point.approach()) return true;
  Queue::serve_peers();
  return point.is_reached();
}

void block_until(const Queue::Point& point) {
  while (!make_progress(point)) std::this_thread::sleep_for(pause_while_stuck);
}

/// Another process may need our polled operations while all our threads wait for that process.
void serve_peers_in_background() {
  static const std::jthread server([](const std::stop_token& token) {
    for (bool is_idle = true; !token.stop_requested();) {
      std::this_thread::sleep_for(is_idle ? pause_while_idle : 10 * pause_while_stuck);
      const auto lock = lock_devices();
      is_idle = Queue::serve_peers();
    }
  });
}

}  // namespace

std::shared_ptr<Queue> Queue::create(int device) {
  auto& queues = immortal<Queues>();
  std::erase_if(
      queues, [](const auto& queue) { return queue.use_count() == 1 && queue->pending_.empty(); });
  return queues.emplace_back(new Queue(device));
}

void Queue::enqueue(std::function<void()> work) {
  push([work = std::move(work)] {
    work();
    return true;
  });
}

void Queue::enqueue_wait(Point point) {
  push([point = std::move(point)] { return point.approach(); });
}

void Queue::enqueue_polled(std::function<bool()> poll) {
  push(std::move(poll));
  after_last_polled_ = end().operations;
  serve_peers_in_background();
}

void Queue::push(std::function<bool()> attempt) {
  if (pending_.size() >= deepest_queue) run_until(finished_ + 1);
  pending_.push_back(std::move(attempt));
}

// An event can only capture the past, so a queue never comes to wait for itself.
bool Queue::run_until(std::uint64_t operations) {
  while (finished_ < operations) {
    if (!pending_.front()()) return false;
    // What the operation holds may call CUDA as it is destroyed, so that comes last.
    const auto finished = std::move(pending_.front());
    pending_.pop_front();
    ++finished_;
  }
  return true;
}

bool Queue::serve_peers() {
  bool is_done = true;
  for (const auto& queue : Queues(immortal<Queues>())) {
    is_done &= queue->run_until(queue->after_last_polled_);
  }
  return is_done;
}

void Queue::finish_device(int device) {
  std::vector<Point> ends;
  {
    const auto lock = lock_devices();
    for (const auto& queue : immortal<Queues>()) {
      if (queue->device() == device) ends.push_back(queue->end());
    }
  }
  ++synchronizations;
  for (const Point& end : ends) block_until(end);
}

void synchronize(const Queue::Point& point) {
  ++synchronizations;
  block_until(point);
}

bool query(const Queue::Point& point, int& queries) {
  if (point.is_reached()) return true;
  if (queries >= fruitless_queries) return make_progress(point);
  ++queries;
  return false;
}

void enqueue_kernel(Queue& queue, std::function<void()> work) {
  ++launch_count;
  if (!dry_run) queue.enqueue(std::move(work));
}

std::int64_t host_synchronizations() { return synchronizations; }
std::int64_t launches() { return launch_count; }
void begin_dry_run() { dry_run = true; }
bool is_dry_run() { return dry_run; }

}  // namespace cuda_host
