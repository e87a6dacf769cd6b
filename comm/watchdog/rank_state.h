// The state of this rank, as the rest of the library tells it to the watchdog. Each heartbeat is a
// snapshot of it. Nothing here waits for the watchdog's thread or for the network.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail::watchdog {

using control::Heartbeat;
using control::ProgressStamp;
using control::Stage;

/// A copy of a value, kept so that its `to_string` runs only if a heartbeat needs the text.
class LazyText {
 public:
  LazyText() = default;
  template <class T>
    requires std::is_trivially_copyable_v<T>
  explicit LazyText(const T& value) : format_(&format<T>) {
    static_assert(sizeof value <= sizeof bytes_);
    std::memcpy(bytes_.data(), &value, sizeof value);
  }

  std::string str() const { return format_ != nullptr ? format_(bytes_.data()) : ""; }

 private:
  template <class T>
  static std::string format(const std::byte* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return to_string(value);
  }

  std::array<std::byte, 192> bytes_{};
  std::string (*format_)(const std::byte*) = nullptr;
};

/// How far this rank has got in one group.
class GroupProgress {
 public:
  /// All members of the group give the same `id`, and the same `job`, which names their watchdog.
  GroupProgress(std::uint64_t id, std::uint64_t job);
  GroupProgress(const GroupProgress&) = delete;
  GroupProgress& operator=(const GroupProgress&) = delete;
  ~GroupProgress();

  /// Starts collective number `sequence`, which `to_string(call)` describes. It neither formats nor
  /// allocates.
  template <class Call>
  void enter(std::uint64_t sequence, const Call& call) {
    enter(sequence, LazyText(call));
  }
  void enter(std::uint64_t sequence, const LazyText& call);
  void finish();

  /// Lives while the group waits for its peers. A nested wait is part of the outer one.
  class Wait {
   public:
    explicit Wait(GroupProgress&);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

    /// Call it after each poll. `blocks` says whether the wait holds up a thread of the program.
    void goes_on(std::chrono::duration<double> waited, bool blocks);

   private:
    GroupProgress& group_;
    const bool is_outermost_;
    std::chrono::duration<double> counted_{};
  };

 private:
  friend Heartbeat make_heartbeat(std::uint64_t job);

  const std::uint64_t id_;
  const std::uint64_t job_;
  LazyText call_;
  std::uint64_t entered_ = 0;
  std::uint64_t finished_ = 0;
  std::atomic<std::uint64_t> wait_serial_ = 0;  ///< Odd during a wait.
  std::atomic<double> waited_ = 0;
  std::atomic<bool> blocks_ = false;
};

/// Counts what threads are doing, to tell a deadlock from a delay. A rank is stuck only if its main
/// thread waits for a group, and every job that is running waits for peers.
class BusyScope {
 public:
  enum class By { running_a_job, waiting_for_a_group };
  [[nodiscard]] explicit BusyScope(By);
  BusyScope(const BusyScope&) = delete;
  BusyScope& operator=(const BusyScope&) = delete;
  ~BusyScope();

 private:
  std::atomic<int>* count_;
};

/// A peer has left a group, and so a collective has failed.
struct PeerGone : GroupError {
  PeerGone(const std::string& message, ProgressStamp when) : GroupError(message), left(when) {}
  ProgressStamp left;
};
/// Call it as the error reaches the program. If the peer was on its way out, a verdict blames it.
void note_missed(const PeerGone&);
/// Whether an error message merely repeats the PeerGone that was noted.
bool tells_of_missed_peer(std::string_view message);

ProgressStamp current_stamp();
/// Stages only advance, and the first `ending` is kept. Returns whether the stage has changed.
bool set_stage(Stage, const std::string& ending);
void begin_section(const std::string& name);
void end_section(const std::string& name);

/// Covers only the groups of that job. The watchdog's thread fills in the fields that are its own.
Heartbeat make_heartbeat(std::uint64_t job);
/// The seconds for which the program has been held up by other ranks.
double time_blocked();
/// Where this rank is, as in "host a, pid 12, step 7, last collective barrier() as collective 3".
std::string whereabouts();

/// A random number other than 0.
std::uint64_t random_id();

}  // namespace lockstep::detail::watchdog
