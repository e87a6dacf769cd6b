#include <mutex>
#include <utility>

#include <lockstep/base/scoped.h>
#include <lockstep/comm/watchdog/activity.h>

namespace lockstep::detail {
namespace {

struct ActivityBoard {
  std::mutex mutex;
  std::vector<const ReducerActivity*> reducers;
  std::atomic<std::int64_t> step = -1;
};

ActivityBoard& activity_board() {
  static Immortal<ActivityBoard> instance;
  return instance.value;
}

}  // namespace

Activity current_activity() {
  ActivityBoard& board = activity_board();
  Activity activity;
  if (const std::int64_t step = board.step; step >= 0) activity.step = step;
  const std::scoped_lock lock(board.mutex);
  for (const ReducerActivity* reducer : board.reducers) {
    activity.reducers.push_back(reducer->snapshot());
  }
  return activity;
}

void publish_step(std::int64_t step) { activity_board().step = step; }

ReducerActivity::ReducerActivity(std::vector<std::string> parameter_names)
    : names_(std::move(parameter_names)), expected_(names_.size()) {
  const std::scoped_lock lock(activity_board().mutex);
  activity_board().reducers.push_back(this);
}

ReducerActivity::~ReducerActivity() {
  const std::scoped_lock lock(activity_board().mutex);
  std::erase(activity_board().reducers, this);
}

void ReducerActivity::set_layout(std::vector<std::vector<std::size_t>> layout) {
  const std::scoped_lock lock(activity_board().mutex);
  layout_ = std::move(layout);
}

void ReducerActivity::begin_backward() {
  for (std::atomic<int>& count : expected_) count.store(0, std::memory_order_relaxed);
  sent_ = 0;
  phase_ = ReducerPhase::backward;
}

void ReducerActivity::expect(std::size_t parameter, int more) {
  std::atomic<int>& count = expected_[parameter];
  count.store(count.load(std::memory_order_relaxed) + more, std::memory_order_relaxed);
}

void ReducerActivity::end_synchronisation() {
  ++synchronisations_;
  phase_ = ReducerPhase::idle;
}

ReducerSnapshot ReducerActivity::snapshot() const {
  ReducerSnapshot now{phase_, synchronisations_, layout_.size(), sent_, {}};
  if (now.phase != ReducerPhase::backward || now.sent >= now.buckets) return now;
  for (const std::size_t parameter : layout_[now.sent]) {
    if (expected_[parameter] > 0) now.awaited.push_back(names_[parameter]);
  }
  return now;
}

}  // namespace lockstep::detail
