#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include <lockstep/base/scoped.h>
#include <lockstep/comm/watchdog/activity.h>

namespace lockstep::detail::watchdog {
namespace {

struct Activities {
  std::mutex mutex;
  std::vector<const ActivitySource*> sources;
  std::atomic<std::int64_t> step = -1;
};

Activities& activities() {
  static Immortal<Activities> instance;
  return instance.value;
}

}  // namespace

ActivitySource::ActivitySource(std::function<ReducerReport()> describe)
    : describe_(std::move(describe)) {
  const std::scoped_lock lock(activities().mutex);
  activities().sources.push_back(this);
}

ActivitySource::~ActivitySource() {
  const std::scoped_lock lock(activities().mutex);
  std::erase(activities().sources, this);
}

void publish_step(std::int64_t step) { activities().step = step; }

void add_activity(Heartbeat& report) {
  const std::scoped_lock lock(activities().mutex);
  for (const ActivitySource* source : activities().sources) {
    report.reducers.push_back(source->describe_());
    report.step = std::max(report.step, report.reducers.back().synchronisations);
  }
  if (const std::int64_t step = activities().step; step >= 0) report.step = step;
}

}  // namespace lockstep::detail::watchdog
