#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/array/files/formats.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/section.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/train/state/parallel_write.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t bytes_in_a_write = 4 << 20;

/// A run of bytes in one of the state's files, which are numbered in the order of their names.
struct Extent {
  std::int64_t file = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  std::int64_t crc = 0;

  auto operator<=>(const Extent&) const = default;
};

/// The arrays that this rank has yet to write, which it takes out in bounded chunks.
class WriteQueue {
 public:
  struct Chunk {
    Extent place;
    Array values;  ///< Contiguous, and on "cpu".

    std::string_view bytes() const { return {values.data<char>(), values.nbytes()}; }
  };

  void push(std::int64_t file, std::int64_t offset, const Array& values) {
    if (values.numel() > 0) waiting_.push_back({{file, offset}, values});
  }

  std::optional<Chunk> pop(std::int64_t most_bytes) {
    if (waiting_.empty()) return std::nullopt;
    auto& [place, rest] = waiting_.front();
    rest = rest.reshape({rest.numel()});
    const std::int64_t count = most_bytes / static_cast<std::int64_t>(size_of(rest.dtype()));
    Chunk chunk{place, rest.slice(0, 0, count).to(Device()).contiguous()};
    chunk.place.bytes = std::ssize(chunk.bytes());
    chunk.place.crc = crc32_of(chunk.bytes());
    taken_.push_back(chunk.place);
    place.offset += chunk.place.bytes;
    rest = rest.slice(0, count, rest.numel());
    if (rest.numel() == 0) waiting_.pop_front();
    return chunk;
  }

  std::vector<Extent>& taken() { return taken_; }

 private:
  std::deque<Chunk> waiting_;
  std::vector<Extent> taken_;
};

/// The state's files, as one rank has opened them. After a failure it writes nothing more, so that
/// the rank can go on through the collectives.
class StateFiles {
 public:
  StateFiles(std::filesystem::path folder, std::vector<std::string> names)
      : folder_(std::move(folder)), names_(std::move(names)), descriptors_(names_.size()) {}

  const std::vector<std::string>& names() const { return names_; }
  const std::string& failure() const { return failure_; }

  void attempt(std::size_t file, const std::function<void()>& action) {
    try {
      if (failure_.empty()) naming_file(folder_ / names_[file], action);
    } catch (const Error& error) {
      failure_ = error.what();
    }
  }

  void open_all(int flags) {
    for (std::size_t file = 0; file < names_.size(); ++file) {
      attempt(file, [&] {
        const std::filesystem::path path = folder_ / names_[file];
        descriptors_[file] = Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0666));
        if (!descriptors_[file].is_open()) fail_with_errno("write");
      });
    }
  }

  void write(const Extent& place, std::string_view bytes) {
    attempt(place.file, [&] { write_at(descriptors_[place.file], place.offset, bytes); });
  }

  void flush() {
    for (std::size_t file = 0; file < names_.size(); ++file) {
      attempt(file, [&] { flush_to_disk(descriptors_[file]); });
    }
  }

 private:
  std::filesystem::path folder_;
  std::vector<std::string> names_;
  std::vector<Descriptor> descriptors_;
  std::string failure_;
};

struct ShardedEntry {
  std::int64_t file;
  std::string name;
  Array array;
};

/// For rank 0: queues a file's header and whole arrays, and notes where its sharded ones begin.
void lay_out_file(std::int64_t file, const NamedArrays& arrays, WriteQueue& queue,
                  std::map<std::pair<std::int64_t, std::string>, std::int64_t>& offsets) {
  const SafetensorsHeader header = lay_out_safetensors(arrays, {{"format", "pt"}});
  const std::string start = encode_safetensors_header(header);
  queue.push(file, 0,
             Array::from_vector<std::uint8_t>({start.begin(), start.end()}, {std::ssize(start)}));
  for (const auto& entry : header.entries) {
    const auto offset = static_cast<std::int64_t>(start.size() + entry.begin);
    if (has_sharded_storage(arrays.at(entry.name))) {
      offsets[{file, entry.name}] = offset;
    } else {
      queue.push(file, offset, arrays.at(entry.name));
    }
  }
}

/// A collective: what this rank must write. Rank 0 has made the files by the time it returns.
WriteQueue plan_writes(const Group& group, const std::map<std::string, NamedArrays>& contents,
                       StateFiles& files) {
  WriteQueue queue;
  std::vector<ShardedEntry> sharded;
  std::vector<std::string> description;
  std::map<std::pair<std::int64_t, std::string>, std::int64_t> known_offsets;
  for (std::int64_t file = 0; file < std::ssize(files.names()); ++file) {
    const NamedArrays& arrays = contents.at(files.names()[file]);
    if (group.rank() == 0) {
      files.attempt(file, [&] { lay_out_file(file, arrays, queue, known_offsets); });
    }
    for (const auto& [name, array] : arrays) {
      if (!has_sharded_storage(array)) continue;
      sharded.push_back({file, name, array});
      description.push_back(fmt::format("'{}' ({} {})", name, array.dtype(), array.shape()));
    }
  }
  require_same_lines("SavedState", "sharded arrays", group, description);
  if (group.rank() == 0) files.open_all(O_CREAT | O_EXCL);

  std::vector<std::int64_t> offsets(sharded.size() + 1);  // An array needs an element to point to.
  std::ranges::transform(sharded, offsets.begin(), [&](const ShardedEntry& entry) {
    return known_offsets[{entry.file, entry.name}];
  });
  group.broadcast(Array::wrap(offsets.data(), {std::ssize(offsets)}, Dtype::int64), 0);
  for (auto offset = offsets.begin(); const auto& [file, name, array] : sharded) {
    Shard& shard = *shard_of(array);
    const auto before = shard.own_run().first * static_cast<std::int64_t>(size_of(array.dtype()));
    if (shard.ranks().is_first_replica()) queue.push(file, *offset + before, shard.slice());
    ++offset;
  }
  return queue;
}

/// A collective. In each round every rank sends its next chunk, behind the Extent that places it.
void stream_to_rank_zero(const Group& group, WriteQueue& queue, StateFiles& files) {
  const std::int64_t most_bytes = std::max<std::int64_t>(bytes_in_a_write / group.size(), 16 << 10);
  while (true) {
    std::string message;
    if (const auto chunk = queue.pop(most_bytes)) {
      message.assign(reinterpret_cast<const char*>(&chunk->place), sizeof(Extent));
      message += chunk->bytes();
    }
    const auto [joined, sizes] = group.gather_with_sizes(
        Array::wrap(message.data(), {std::ssize(message)}, Dtype::uint8), 0);
    if (std::ranges::max(sizes) == 0) return;
    if (group.rank() != 0) continue;
    for (std::string_view rest(joined.data<char>(), joined.nbytes()); !rest.empty();) {
      Extent place;
      std::memcpy(&place, rest.data(), sizeof place);
      files.write(place, rest.substr(sizeof place, place.bytes));
      rest.remove_prefix(sizeof place + place.bytes);
    }
  }
}

/// A collective: on rank 0, the extents of all ranks.
std::vector<Extent> gather_extents(const Group& group, std::vector<Extent>& own) {
  constexpr std::int64_t fields = sizeof(Extent) / sizeof(std::int64_t);
  const Array all =
      group.gather(Array::wrap(own.data(), {std::ssize(own), fields}, Dtype::int64), 0);
  if (!all.defined()) return {};
  return {all.data<Extent>(), all.data<Extent>() + all.size(0)};
}

FileChecksums join_checksums(std::vector<Extent> extents, const std::vector<std::string>& names) {
  std::ranges::sort(extents);
  FileChecksums sums;
  for (const auto& [file, offset, bytes, crc] : extents) {
    FileChecksum& sum = sums[names[file]];
    if (std::cmp_not_equal(offset, sum.bytes)) {
      fail("{}: the ranks' slices do not meet at byte {}", names[file], sum.bytes);
    }
    sum = {sum.bytes + bytes, join_crc32(sum.crc, static_cast<std::uint32_t>(crc), bytes)};
  }
  return sums;
}

}  // namespace

FinishWriting write_in_parallel(const Group& group, const Snapshot& own,
                                const std::filesystem::path& folder, bool all_see_folder) {
  const std::map<std::string, NamedArrays> contents = files_of(own);
  std::vector<std::string> names;
  names.reserve(contents.size());
  for (const auto& [name, arrays] : contents) names.push_back(name);
  const auto files = std::make_shared<StateFiles>(folder, names);
  WriteQueue queue = plan_writes(group, contents, *files);

  if (all_see_folder || group.rank() == 0) {
    const Section section("reading or writing files");
    if (group.rank() != 0) files->open_all(0);
    while (const auto chunk = queue.pop(bytes_in_a_write))
      files->write(chunk->place, chunk->bytes());
    // On rank 0's machine the page cache has the bytes, and rank 0 flushes them while training goes
    // on.
    if (first_rank_on_machine(group) != 0) files->flush();
  }
  if (!all_see_folder) stream_to_rank_zero(group, queue, *files);

  const Snapshot description{own.step, own.ranks, own.settings, own.parts};
  const std::optional<std::string> failure = first_complaint(group, files->failure(), "failed");
  const std::vector<Extent> extents = gather_extents(group, queue.taken());
  return [=] {
    if (failure) throw Error(*failure);
    files->flush();
    if (!files->failure().empty()) throw Error(files->failure());
    write_manifest(folder, description, join_checksums(extents, names));
    verify_state(folder);
  };
}

}  // namespace lockstep::detail
