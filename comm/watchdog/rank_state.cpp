#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <random>
#include <utility>
#include <vector>

#include <lockstep/base/fork.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/comm/watchdog/activity.h>
#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep::detail::watchdog {
namespace {

struct RankState {
  ForkSafeMutex mutex;
  std::vector<const GroupProgress*> groups;
  std::vector<std::string> sections;
  LazyText last_call;
  ProgressStamp now{random_id()};
  Stage stage = Stage::running;
  std::string ending;
  std::optional<PeerGone> missed;

  std::atomic<double> blocked = 0;
  std::atomic<int> running_jobs = 0;
  std::atomic<int> waits_of_main = 0;
};

RankState& rank_state() {
  static Immortal<RankState> instance;
  return instance.value;
}

bool on_main_thread() {
  thread_local const bool is_main = gettid() == getpid();
  return is_main;
}

struct Activities {
  std::mutex mutex;
  std::vector<const ActivitySource*> sources;
  std::atomic<std::int64_t> step = -1;
};

Activities& activities() {
  static Immortal<Activities> instance;
  return instance.value;
}

void add_activity(Heartbeat& heartbeat) {
  const std::scoped_lock lock(activities().mutex);
  for (const ActivitySource* source : activities().sources) {
    heartbeat.reducers.push_back(source->describe());
    heartbeat.step = std::max(heartbeat.step, heartbeat.reducers.back().synchronisations);
  }
  if (const std::int64_t step = activities().step; step >= 0) heartbeat.step = step;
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

GroupProgress::GroupProgress(std::uint64_t id, std::uint64_t job) : id_(id), job_(job) {
  const std::scoped_lock lock(rank_state().mutex);
  rank_state().groups.push_back(this);
}

GroupProgress::~GroupProgress() {
  const std::scoped_lock lock(rank_state().mutex);
  std::erase(rank_state().groups, this);
}

void GroupProgress::enter(std::uint64_t sequence, const LazyText& call) {
  const std::scoped_lock lock(rank_state().mutex);
  entered_ = sequence;
  rank_state().last_call = call_ = call;
}

void GroupProgress::finish() {
  const std::scoped_lock lock(rank_state().mutex);
  finished_ = entered_;
  ++rank_state().now.collectives;
}

GroupProgress::Wait::Wait(GroupProgress& group)
    : group_(group), is_outermost_(group.wait_serial_ % 2 == 0) {
  if (!is_outermost_) return;
  group_.waited_.store(0, std::memory_order_relaxed);
  ++group_.wait_serial_;
}

GroupProgress::Wait::~Wait() {
  if (is_outermost_) ++group_.wait_serial_;
}

void GroupProgress::Wait::goes_on(std::chrono::duration<double> waited, bool blocks) {
  const double more = (waited - std::exchange(counted_, waited)).count();
  group_.blocks_.store(blocks, std::memory_order_relaxed);
  if (is_outermost_) group_.waited_.store(waited.count(), std::memory_order_relaxed);
  if (blocks) rank_state().blocked.fetch_add(more, std::memory_order_relaxed);
}

BusyScope::BusyScope(By by)
    : count_(by == By::running_a_job ? &rank_state().running_jobs
             : on_main_thread()      ? &rank_state().waits_of_main
                                     : nullptr) {
  if (count_ != nullptr) ++*count_;
}

BusyScope::~BusyScope() {
  if (count_ != nullptr) --*count_;
}

void note_missed(const PeerGone& gone) {
  const std::scoped_lock lock(rank_state().mutex);
  rank_state().missed = gone;
}

bool tells_of_missed_peer(std::string_view message) {
  const std::scoped_lock lock(rank_state().mutex);
  return rank_state().missed && message.find(rank_state().missed->what()) != std::string_view::npos;
}

ProgressStamp current_stamp() {
  const std::scoped_lock lock(rank_state().mutex);
  return rank_state().now;
}

bool set_stage(Stage stage, const std::string& ending) {
  const std::scoped_lock lock(rank_state().mutex);
  if (stage <= rank_state().stage) return false;
  rank_state().stage = stage;
  if (rank_state().ending.empty()) rank_state().ending = ending;
  return true;
}

void begin_section(const std::string& name) {
  const std::scoped_lock lock(rank_state().mutex);
  rank_state().sections.push_back(name);
}

void end_section(const std::string& name) {
  const std::scoped_lock lock(rank_state().mutex);
  std::vector<std::string>& sections = rank_state().sections;
  sections.erase(std::next(std::find(sections.rbegin(), sections.rend(), name)).base());
}

Heartbeat make_heartbeat(std::uint64_t job) {
  Heartbeat heartbeat{.job = job, .host = control::host_name(), .pid = getpid()};
  RankState& own = rank_state();
  const std::scoped_lock lock(own.mutex);
  add_activity(heartbeat);
  heartbeat.now = own.now;
  heartbeat.stage = own.stage;
  heartbeat.ending = own.ending;
  if (!own.sections.empty()) heartbeat.section = own.sections.back();
  heartbeat.last_collective = own.last_call.str();
  if (own.missed) {
    const std::string_view message = own.missed->what();
    heartbeat.missed = own.missed->left;
    heartbeat.missed_in = message.substr(0, message.find(':'));
  }

  int waits = 0;
  for (const GroupProgress* group : own.groups) {
    const std::uint64_t serial = group->wait_serial_;
    const bool is_waiting = serial % 2 == 1;
    if (is_waiting) ++waits;
    if (group->job_ != job) {
      heartbeat.waits_in_another_job |= is_waiting && group->blocks_;
      continue;
    }
    heartbeat.groups.push_back({group->id_, group->entered_, group->finished_});
    if (!is_waiting) continue;
    heartbeat.waits.push_back(
        {group->id_, group->entered_, serial, group->call_.str(), group->waited_, group->blocks_});
  }
  heartbeat.is_stuck = own.waits_of_main > 0 && own.running_jobs <= waits;
  return heartbeat;
}

double time_blocked() { return rank_state().blocked; }

std::string whereabouts() { return whereabouts_of(make_heartbeat(0)); }

std::uint64_t random_id() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1)(source);
}

}  // namespace lockstep::detail::watchdog
