#include <atomic>
#include <mutex>
#include <utility>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/array/core/side_effect_log.h>

namespace lockstep::detail {
namespace {

struct OpenScopes {
  int depth = 0;
  std::uint64_t outermost = 0;
};

thread_local OpenScopes open_scopes;

class OnDemand final : public StorageSource {
 public:
  explicit OnDemand(std::function<Array(ElementRun)> read, std::int64_t elements)
      : read_(std::move(read)), elements_(elements) {}

  void make_resident(Storage& storage) override {
    if (is_resident_) return;
    const std::scoped_lock lock(mutex_);
    if (is_resident_) return;
    const SideEffectLog::Pause unlogged;
    const Array values = read_({0, elements_});
    storage.data = values.data<std::byte>();
    storage.owner = ArrayAccess::storage(values);
    is_resident_ = true;
  }

  Array peek(ElementRun run) override { return is_resident_ ? Array() : read_(run); }

 private:
  std::function<Array(ElementRun)> read_;
  std::int64_t elements_;
  std::mutex mutex_;
  std::atomic<bool> is_resident_ = false;
};

StorageSource* source_of(const Array& array) {
  return array.defined() ? ArrayAccess::storage(array)->source.get() : nullptr;
}

Array peek_at_source(const Array& array, ElementRun run) {
  StorageSource* const source = source_of(array);
  return source != nullptr && covers_storage(array) ? source->peek(run) : Array();
}

}  // namespace

ResidencyScope::ResidencyScope() {
  OpenScopes& scopes = open_scopes;
  if (scopes.depth++ == 0) ++scopes.outermost;
}

ResidencyScope::~ResidencyScope() { --open_scopes.depth; }

std::uint64_t ResidencyScope::current() {
  return open_scopes.depth > 0 ? open_scopes.outermost : 0;
}

Array Shard::own_part_of(const Array& array) const { return peek_elements(array, own_run()); }

Array read_on_demand(const Shape& shape, Dtype dtype, std::function<Array(ElementRun)> read) {
  auto storage = std::make_shared<Storage>(nullptr, checked_bytes(shape, dtype), Device(), nullptr);
  storage->source = std::make_shared<OnDemand>(std::move(read), shape.numel());
  return ArrayAccess::whole(std::move(storage), shape, dtype);
}

void make_resident(const Array& array) {
  if (StorageSource* source = source_of(array)) source->make_resident(*ArrayAccess::storage(array));
}

bool covers_storage(const Array& array) {
  return array.nbytes() == ArrayAccess::storage(array)->bytes && array.is_contiguous();
}

bool has_sharded_storage(const Array& array) {
  return dynamic_cast<Shard*>(source_of(array)) != nullptr;
}

Shard* shard_of(const Array& array) {
  auto* const shard = dynamic_cast<Shard*>(source_of(array));
  return shard != nullptr && covers_storage(array) ? shard : nullptr;
}

Array local_part(const Array& array) {
  Shard* const shard = shard_of(array);
  return shard != nullptr ? shard->slice() : array;
}

Array local_part_to_write(const Array& array) {
  Shard* const shard = shard_of(array);
  return shard != nullptr ? shard->slice_to_write() : array;
}

Array peek_elements(const Array& array, ElementRun run) {
  if (Array peeked = peek_at_source(array, run); peeked.defined()) return peeked;
  return array.reshape({array.numel()}).slice(0, run.first, run.first + run.count);
}

Array peek_whole(const Array& array) {
  // A rank whose slice is the whole must still take part in the other ranks' all-gather.
  if (has_sharded_storage(array)) return array;
  const Array peeked = peek_at_source(array, {0, array.numel()});
  return peeked.defined() ? peeked.reshape(array.shape()) : array;
}

const void* identity_of(const Array& array) {
  if (!has_sharded_storage(array)) return array.data();
  return ArrayAccess::offset(array) == 0 ? ArrayAccess::storage(array).get() : nullptr;
}

}  // namespace lockstep::detail
