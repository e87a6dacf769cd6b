// The side-effect log, with which activation checkpointing runs code again as if for the first
// time.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/philox.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {

/// The side effects of some code on this thread: its random draws, and what it read and overwrote
/// in arrays that existed before it began. Logs nest.
class SideEffectLog {
 public:
  /// While one lives, no log records what this thread does.
  class Pause {
   public:
    [[nodiscard]] Pause();

   private:
    Scoped<SideEffectLog*> none_;
  };

  /// The innermost one that is recording or replaying on this thread, or null.
  static SideEffectLog* current();

  void record(const std::function<void()>& code);
  /// Runs `code` with the recorded draws, and with the overwritten arrays as they were at first.
  /// Afterwards those arrays, their versions and every generator are as before this call.
  /// It refuses if another array that the code read has changed since.
  void replay(const std::function<void()>& code);

  /// Whether `array` was made before the recording began.
  bool predates(const Array& array) const;
  bool is_replaying() const;

  void before_read(const Array&);
  void before_write(const Array&);
  Draw draw(const std::function<Draw()>& fresh);

 private:
  /// The bytes and the version of a storage at some moment.
  struct Snapshot {
    explicit Snapshot(const std::shared_ptr<Storage>&);
    void restore() const;

    std::shared_ptr<Storage> storage;
    std::uint64_t version;
    Array bytes;
  };

  struct Read {
    std::weak_ptr<Storage> storage;
    std::uint64_t version;
    Shape shape;
  };

  bool rewinds(const std::shared_ptr<Storage>&) const;
  void recover_changed_reads();

  SideEffectLog* outer_ = nullptr;
  bool replaying_ = false;
  std::uint64_t first_serial_ = 0;
  std::vector<Snapshot> overwritten_;
  std::map<std::uint64_t, Read> reads_;  ///< By the serial of their storage.
  std::vector<Draw> draws_;
  std::size_t draws_replayed_ = 0;
};

}  // namespace lockstep::detail
