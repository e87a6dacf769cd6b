#include <algorithm>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/side_effect_log.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {
namespace {

thread_local SideEffectLog* current_log = nullptr;

}  // namespace

SideEffectLog::Snapshot::Snapshot(const std::shared_ptr<Storage>& original)
    : storage(original), version(original->version), bytes(raw_bytes(original).clone()) {}

void SideEffectLog::Snapshot::restore() const {
  raw_bytes(storage).copy_(bytes);
  storage->version = version;
}

SideEffectLog::Pause::Pause() : none_(current_log, nullptr) {}

SideEffectLog* SideEffectLog::current() { return current_log; }

void SideEffectLog::record(const std::function<void()>& code) {
  first_serial_ = Storage::next_serial();
  const Scoped outer(outer_, current_log);
  const Scoped current(current_log, this);
  code();
}

void SideEffectLog::replay(const std::function<void()>& code) {
  recover_changed_reads();
  std::vector<Snapshot> present;
  present.reserve(overwritten_.size());
  for (const Snapshot& past : overwritten_) present.emplace_back(past.storage);
  const OnExit come_back([&] {
    for (const Snapshot& snapshot : present) snapshot.restore();
  });
  for (const Snapshot& past : overwritten_) past.restore();

  draws_replayed_ = 0;
  const Scoped replaying(replaying_, true);
  const Scoped current(current_log, this);
  code();
}

bool SideEffectLog::predates(const Array& array) const {
  return ArrayAccess::storage(array)->serial < first_serial_;
}

bool SideEffectLog::rewinds(const std::shared_ptr<Storage>& storage) const {
  return std::ranges::count(overwritten_, storage, &Snapshot::storage) > 0;
}

bool SideEffectLog::is_replaying() const {
  return replaying_ || (outer_ != nullptr && outer_->is_replaying());
}

/// An array that the code read and that has changed since is rewound too, if its values were
/// preserved.
void SideEffectLog::recover_changed_reads() {
  for (const auto& [serial, read] : reads_) {
    const auto storage = read.storage.lock();
    if (!storage || storage->version == read.version || rewinds(storage)) continue;
    if (storage->preserved && storage->preserved->version == read.version) {
      overwritten_.emplace_back(storage->preserved).storage = storage;
      continue;
    }
    fail(
        "checkpoint: a tensor (shape {}) that the segment reads was changed in place after the "
        "forward pass, so the segment cannot be run again",
        read.shape);
  }
}

void SideEffectLog::before_read(const Array& array) {
  if (replaying_ || !predates(array)) return;
  if (outer_ != nullptr) outer_->before_read(array);
  const auto& storage = ArrayAccess::storage(array);
  note_use_by_graph(array);
  reads_.try_emplace(storage->serial, Read{storage, array.version(), array.shape()});
}

void SideEffectLog::before_write(const Array& array) {
  if (replaying_ || !predates(array)) return;
  if (outer_ != nullptr) outer_->before_write(array);
  const auto& storage = ArrayAccess::storage(array);
  if (!rewinds(storage)) overwritten_.emplace_back(storage);
}

Draw SideEffectLog::draw(const std::function<Draw()>& fresh) {
  if (!replaying_) return draws_.emplace_back(outer_ != nullptr ? outer_->draw(fresh) : fresh());
  if (draws_replayed_ == draws_.size()) {
    fail("checkpoint: the segment made {} random draws at first, and more when it ran again",
         draws_.size());
  }
  return draws_[draws_replayed_++];
}

}  // namespace lockstep::detail
