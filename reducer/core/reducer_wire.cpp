// What the Reducer does differently when its ranks are on several machines.
#include <algorithm>
#include <atomic>

#include <lockstep/base/environment.h>
#include <lockstep/reducer/core/bucket_size.h>
#include <lockstep/reducer/core/reducer.h>

namespace lockstep::detail {
namespace {

constexpr std::size_t bucket_bytes_off_the_network = 1 << 20;

void warn_once_of_idle_wire(const Group& group) {
  static std::atomic<bool> warned = false;
  if (group.rank() != 0 || warned.exchange(true)) return;
  warn(
      "--wire (DdpOptions::wire) has no effect, since all ranks are on one machine; with several "
      "ranks, LOCKSTEP_SHARED_MEMORY=0 makes it act between them");
}

std::size_t bytes_of(std::span<const NamedArray> parameters, std::span<const std::size_t> chosen) {
  std::size_t bytes = 0;
  for (const std::size_t index : chosen) bytes += slot_bytes(parameters[index].values);
  return bytes;
}

}  // namespace

void Reducer::choose_transport(std::span<const std::size_t> trainable) {
  const bool has_network = node_count(group_) > 1;
  if (!has_network && options_.wire != Wire::float32) warn_once_of_idle_wire(group_);
  const Wire wire = has_network ? options_.wire : Wire::float32;
  if (wire == Wire::bfloat16) travels_as_ = Dtype::bfloat16;
  if (wire == Wire::float16) travels_as_ = Dtype::float16;
  if (wire == Wire::powersgd) power_sgd_.emplace(parameters_, options_.powersgd_rank, group_);
  overlaps_ = options_.overlap && environment_number("LOCKSTEP_OVERLAP") != 0 && !power_sgd_;

  bucket_bytes_ = options_.bucket_bytes;
  if (bucket_bytes_ > 0) return;
  bucket_bytes_ = has_network ? guessed_bucket_bytes(bytes_of(parameters_, trainable))
                              : bucket_bytes_off_the_network;
  // A measurement differs from run to run, so it may only choose what cannot change any bits. The
  // layout can change those of NCCL's sums, of a hook's, and of values that are rounded.
  measures_link_ = has_network && wire == Wire::float32 && all_on_host_ && !options_.hook;
}

void Reducer::fit_buckets_to_link(std::span<const std::size_t> with_slots) {
  if (!measures_link_) return;
  bucket_bytes_ = measured_bucket_bytes(group_, bytes_of(parameters_, with_slots));
}

/// It comes after the ledger, so it leaves out what no rank used, and steps that have failed.
void Reducer::exchange_compressed(const Ledger& ledger, const EventHandle& ready) {
  if (!power_sgd_ || total_count_ == 0) return;
  PowerSgd::Step step{.ready = ready, .share = passes_.unit / total_count_};
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (!ledger.get(Ledger::Mark::used, index)) continue;
    const Entry& entry = entries_[index];
    if (entry.side) step.others.push_back(*entry.side);
    if (entry.slot == nullptr) continue;
    if (is_compressed(*entry.slot)) {
      step.gradients.push_back({index, *entry.slot});
    } else {
      step.others.push_back(*entry.slot);
    }
  }
  power_sgd_->reduce(step);
  stats_.collectives += 2;
}

}  // namespace lockstep::detail
