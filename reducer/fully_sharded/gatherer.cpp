#include <algorithm>
#include <optional>
#include <utility>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/side_effect_log.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/fully_sharded/gatherer.h>

namespace lockstep::detail {

/// Sharded arrays that are gathered and evicted together.
struct Gatherer::Unit {
  /// Calls `visit` with each member that still lives, and its storage.
  template <class Visit>
  void for_each(const Visit& visit) const;

  std::vector<std::weak_ptr<Member>> members;
  std::optional<std::int64_t> number = {};  ///< Only units of parameters have one.
  std::uint64_t scope = 0;                  ///< The ResidencyScope of its latest use.
  Work arrival = {};
};

/// The source of one sharded storage. It is absent, on its way (it has a `whole`), or resident (the
/// storage shows that).
class Gatherer::Member final : public Shard {
 public:
  Member(std::shared_ptr<Gatherer> owner, const std::shared_ptr<Storage>& storage, LocalSlice slice)
      : owner_(std::move(owner)),
        storage_(storage),
        local_(owner_->exchange_.publish(std::move(slice))),
        first_version_(storage->version) {}

  void make_resident(Storage& storage) override {
    // The threads of a kernel come here too, after the thread that launched it.
    if (storage.data != nullptr && std::this_thread::get_id() != owner_->user_) return;
    if (storage.data == nullptr || !is_current()) owner_->fetch(unit);
    unit->scope = ResidencyScope::current();
    if (owner_->latest_ != unit) owner_->latest_ = unit;
  }

  Ranks& ranks() const override { return *owner_; }

  ElementRun own_run() const override {
    const Group& group = owner_->group();
    const IndexRange range = range_of_rank(local_->whole_length, group.size(), group.rank());
    return {range.begin, range.length()};
  }

  Array slice() override {
    write_back(*std::shared_ptr(storage_));
    return local_->values;
  }

  Array slice_to_write() override {
    owner_->exchange_.drain();
    const std::shared_ptr<Storage> storage(storage_);
    evict(*storage);
    ++storage->version;
    return local_->values;
  }

  Array sibling(const Array& values, const Shape& shape, std::uint64_t role) override {
    return owner_->make_array(values, shape, digest_with(local_->key, role));
  }

  std::shared_ptr<Storage> storage() const { return storage_.lock(); }
  const LocalSlice& local() const { return *local_; }
  std::uint64_t changes(const Storage& storage) const { return storage.version - first_version_; }
  /// An optimizer changes the slices of its state without asking.
  bool is_current() const { return whole_.defined() && slice_version_ == local_->values.version(); }

  void expect(Array whole) {
    whole_ = std::move(whole);
    slice_version_ = local_->values.version();
  }

  void show(Storage& storage) {
    if (storage.data != nullptr) return;
    storage.data = whole_.data<std::byte>();
    storage.owner = ArrayAccess::storage(whole_);
    version_when_gathered_ = storage.version;
  }

  /// A writer bumps the version before it writes, so an array that has once been changed is copied
  /// back at every call.
  void write_back(const Storage& storage) {
    if (storage.data == nullptr || storage.version == version_when_gathered_ || !is_current())
      return;
    owner_->exchange_.drain();
    const SideEffectLog::Pause unlogged;
    if (owner_->follows_rank_zero_) owner_->group().broadcast(whole_, 0);
    local_->values.copy_(peek_elements(whole_, own_run()));
    slice_version_ = local_->values.version();
  }

  void evict(Storage& storage) {
    write_back(storage);
    whole_ = {};
    if (storage.data != nullptr) release_memory(storage);
  }

  /// Kernels that a stream has yet to run would look for the memory in vain.
  static void release_memory(Storage& storage) {
    if (Backend& backend = backend_of(storage.device); backend.stream() != nullptr) {
      backend.record()->block_until_reached();
    }
    storage.data = nullptr;
    storage.owner.reset();
  }

  UnitHandle unit;

 private:
  std::shared_ptr<Gatherer> owner_;
  std::weak_ptr<Storage> storage_;
  std::shared_ptr<const LocalSlice> local_;
  std::uint64_t first_version_;
  Array whole_;
  std::uint64_t slice_version_ = 0;  ///< The version of the slice which `whole_` holds.
  std::uint64_t version_when_gathered_ = 0;
};

template <class Visit>
void Gatherer::Unit::for_each(const Visit& visit) const {
  for (const auto& weak : members) {
    const auto member = weak.lock();
    if (const auto storage = member ? member->storage() : nullptr) visit(*member, *storage);
  }
}

void Gatherer::attach(const std::shared_ptr<Storage>& storage, LocalSlice slice) {
  const auto member = std::make_shared<Member>(shared_from_this(), storage, std::move(slice));
  member->unit = std::make_shared<Unit>(Unit{{member}});
  storage->source = member;
}

Array Gatherer::make_array(const Array& slice, const Shape& shape, ShardKey key) {
  auto storage = std::make_shared<Storage>(nullptr, checked_bytes(shape, slice.dtype()),
                                           slice.device(), nullptr);
  attach(storage, {key, shape.numel(), ArrayAccess::read_only_while(slice, nullptr)});
  return ArrayAccess::whole(std::move(storage), shape, slice.dtype());
}

void Gatherer::take_over(const Array& array, ShardKey key) {
  if (follows_rank_zero_) group().broadcast(array, 0);
  const IndexRange own = range_of_rank(array.numel(), group().size(), group().rank());
  const Array slice = empty_once({own.length()}, array.dtype(), array.device());
  slice.copy_(peek_elements(array, {own.begin, own.length()}));
  const std::shared_ptr<Storage>& storage = ArrayAccess::storage(array);
  Member::release_memory(*storage);
  attach(storage, {key, array.numel(), slice});
}

void Gatherer::form_units(std::span<const Array> parameters, std::size_t unit_bytes) {
  std::size_t bytes = 0;
  for (const Array& parameter : parameters) {
    bytes += parameter.nbytes();
    if (parameter_units_.empty() || bytes > unit_bytes) {
      parameter_units_.push_back(
          std::make_shared<Unit>(Unit{.number = std::ssize(parameter_units_)}));
      bytes = parameter.nbytes();
    }
    const auto member = std::static_pointer_cast<Member>(ArrayAccess::storage(parameter)->source);
    member->unit = parameter_units_.back();
    member->unit->members.push_back(member);
  }
}

void Gatherer::fetch(const UnitHandle& unit) {
  user_ = std::this_thread::get_id();
  const std::uint64_t scope = ResidencyScope::current();
  evict_unless([&](const UnitHandle& held) {
    return held == unit || held == latest_ || (scope != 0 && held->scope == scope);
  });
  request(unit);
  prefetch_after(*unit);
  unit->arrival.wait();
  unit->for_each([](Member& member, Storage& storage) { member.show(storage); });
}

/// Starts to gather the members that are neither whole nor on their way.
void Gatherer::request(const UnitHandle& unit) {
  ArraysByKey wholes;
  unit->for_each([&](Member& member, Storage& storage) {
    if (member.is_current()) return;
    member.evict(storage);
    const LocalSlice& slice = member.local();
    wholes[slice.key] = empty_beside(slice.values, {slice.whole_length});
  });
  if (wholes.empty()) return;
  unit->arrival = exchange_.gather(wholes, settle_changes());
  unit->for_each([&](Member& member, Storage& /*storage*/) {
    if (!member.is_current()) member.expect(wholes.at(member.local().key));
  });
  if (std::ranges::count(held_, unit) == 0) held_.push_back(unit);
}

void Gatherer::prefetch_after(const Unit& unit) {
  if (!exchange_.overlaps() || !unit.number) return;
  // A program may go on reading its weights for ever, with no backward to end the trace.
  constexpr std::size_t longest_trace = 1 << 16;
  if (trace_.size() < longest_trace) trace_.push_back(*unit.number);
  auto found = std::find(plan_.begin() + place_in_plan_, plan_.end(), *unit.number);
  if (found == plan_.end()) found = std::ranges::find(plan_, *unit.number);
  if (found == plan_.end()) return;
  place_in_plan_ = ++found - plan_.begin();
  if (found != plan_.end()) request(parameter_units_[*found]);
}

void Gatherer::evict_unless(const std::function<bool(const UnitHandle&)>& is_needed) {
  std::erase_if(held_, [&](const UnitHandle& unit) {
    if ((options_.keeps_parameters && unit->number) || is_needed(unit)) return false;
    unit->for_each([](Member& member, Storage& storage) { member.evict(storage); });
    return true;
  });
}

std::uint64_t Gatherer::settle_changes() {
  for (const UnitHandle& unit : held_) {
    unit->for_each([](Member& member, const Storage& storage) { member.write_back(storage); });
  }
  std::uint64_t changes = other_changes_;
  for (const UnitHandle& unit : parameter_units_) {
    unit->for_each(
        [&](const Member& member, const Storage& storage) { changes += member.changes(storage); });
  }
  return changes;
}

void Gatherer::reduce(ArraysByKey gradients, double weight) {
  exchange_.reduce(std::move(gradients), weight, settle_changes());
}

void Gatherer::serve(ShardRequest::Kind kind) {
  evict_unless([](const UnitHandle& /*unit*/) { return false; });
  // All ranks must go on with the same units, or the same code would not make the same requests.
  if (options_.keeps_parameters) {
    for (const UnitHandle& unit : parameter_units_) request(unit);
  }
  exchange_.serve(kind, settle_changes());
  if (exchange_.overlaps() && kind == ShardRequest::Kind::end_of_backward) learn_order();
  trace_.clear();
  place_in_plan_ = 0;
}

/// All ranks follow one plan. Otherwise ranks that run the same code could prefetch differently,
/// and one would be left waiting for a round that no other joins.
void Gatherer::learn_order() {
  std::int64_t length = std::ssize(trace_);
  group().broadcast(Array::wrap(&length, {}, Dtype::int64), 0);
  if (length == 0) return;
  plan_ = std::exchange(trace_, {});
  plan_.resize(length);
  group().broadcast(Array::wrap(plan_.data(), {length}, Dtype::int64), 0);
}

}  // namespace lockstep::detail
