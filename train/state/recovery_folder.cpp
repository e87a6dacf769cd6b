#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <ranges>
#include <sstream>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/job_folder.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/train/state/recovery_folder.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

/// A rank may be killed while it writes, so a record has a checksum.
struct RecordHeader {
  std::int64_t step;
  std::uint64_t bytes;
  std::uint64_t crc;
};

}  // namespace

void RecordFile::overwrite(std::string_view bytes) {
  if (const std::size_t size = bytes.size(); size > mapped_bytes_) {
    // On a full disk, a write to a page that has no block yet would raise SIGBUS.
    if (posix_fallocate(file_.number(), 0, static_cast<off_t>(size)) != 0) return;
    void* address = mmap(nullptr, size, PROT_WRITE, MAP_SHARED, file_.number(), 0);
    if (address == MAP_FAILED) return;
    mapping_.reset(address, [size](void* start) { munmap(start, size); });
    mapped_bytes_ = size;
  }
  std::memcpy(mapping_.get(), bytes.data(), bytes.size());
}

std::optional<RecoveryFolder> RecoveryFolder::of(const fs::path& folder) {
  const auto job = control::JobFolder::from_environment();
  if (!job) return std::nullopt;
  return RecoveryFolder(job->path / fmt::format("recovery-{:x}", hash_value(folder)));
}

fs::path RecoveryFolder::path_of(const Rescued& rescued) const {
  return world_folder(rescued.world) /
         fmt::format("state {} {} {}", rescued.step, rescued.ranks, rescued.needs_records);
}

Rescued RecoveryFolder::newest_of(std::int64_t world) const {
  Rescued newest;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(world_folder(world), ignored)) {
    Rescued found{.world = world};
    std::string word;
    std::istringstream(entry.path().filename()) >> word >> found.step >> found.ranks >>
        found.needs_records;
    if (path_of(found) == entry.path()) newest = std::max(newest, found);
  }
  return newest;
}

Rescued RecoveryFolder::newest() const {
  Rescued newest;
  for (int world = control::world_number(); world-- > 0;)
    newest = std::max(newest, newest_of(world));
  return newest;
}

bool RecoveryFolder::has_saved(std::int64_t step) const {
  return newest_of(control::world_number()).step >= step;
}

fs::path RecoveryFolder::record_file(std::int64_t world, int rank, std::size_t slot) const {
  return world_folder(world) / fmt::format("rank-{}.{}", rank, slot);
}

void RecoveryFolder::write_record(const StepMark& mark) {
  const std::size_t slot = records_written_++ % records_.size();
  if (!records_[slot]) {
    const fs::path file = record_file(control::world_number(), mark.rank, slot);
    std::error_code ignored;
    fs::create_directories(file.parent_path(), ignored);
    records_[slot].emplace(control::touch(file));
  }
  const RecordHeader header{mark.replicated.step, mark.own.size(), crc32_of(mark.own)};
  records_[slot]->overwrite(std::string(reinterpret_cast<const char*>(&header), sizeof header) +
                            mark.own);
}

std::optional<NamedArrays> RecoveryFolder::read_record(const Rescued& rescued, int rank) const {
  for (std::size_t slot = 0; slot < records_.size(); ++slot) {
    try {
      InputFile file(record_file(rescued.world, rank, slot));
      RecordHeader header{};
      file.read(&header, sizeof header, "the header");
      if (header.step != rescued.step) continue;
      const std::string bytes = file.read_text(header.bytes, "the arrays");
      if (crc32_of(bytes) == header.crc) return unpack_arrays(bytes);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the rank had not written it.
    }
  }
  return std::nullopt;
}

void RecoveryFolder::remove_all_but(std::int64_t world) const {
  std::error_code ignored;
  for (int earlier = control::world_number(); earlier-- > 0;) {
    if (earlier != world) fs::remove_all(world_folder(earlier), ignored);
  }
}

std::optional<RescuedState> RescuedState::find(const RecoveryFolder& folder, const Group& group,
                                               std::int64_t saved_step) {
  Rescued own = folder.newest();
  std::vector<Rescued> all(group.size());
  constexpr std::int64_t fields = sizeof own / sizeof(std::int64_t);
  Array::wrap(all.data(), {group.size() * fields}, Dtype::int64)
      .copy_(group.all_gather(Array::wrap(&own, {fields}, Dtype::int64)));
  const auto best = std::ranges::max_element(all);
  if (best->step <= saved_step) return std::nullopt;

  if (best->needs_records != 0 && best->ranks == group.size()) {
    const bool has_record = folder.read_record(*best, group.rank()).has_value();
    if (const auto fault = first_complaint(
            group, has_record ? "" : "it had not finished that step, or its machine is gone",
            "has lost its own part")) {
      if (group.rank() == 0)
        warn(fmt::format(
            "the job goes back to its last save, since the state after step {} is not whole: {}",
            best->step, *fault));
      return std::nullopt;
    }
  }
  return RescuedState{*best, static_cast<int>(best - all.begin())};
}

NamedArrays RescuedState::read(const RecoveryFolder& folder, const Group& group,
                               const StateParts& parts) const {
  Snapshot snapshot;
  on_one_rank(group, reader, [&] {
    snapshot = read_state(folder.path_of(rescued));
    naming_file(folder.path_of(rescued), [&] { parts.require_fit(snapshot); });
  });
  if (rescued.ranks != group.size()) return hand_out(group, snapshot.arrays, {}, reader);
  NamedArrays arrays = folder.read_record(rescued, group.rank()).value_or(NamedArrays());
  arrays.merge(hand_out(group, snapshot.arrays, snapshot.differences, reader));
  return arrays;
}

}  // namespace lockstep::detail
