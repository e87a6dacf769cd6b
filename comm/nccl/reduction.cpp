#include <algorithm>
#include <vector>

#include <lockstep/comm/core/staging.h>
#include <lockstep/comm/nccl/reduction.h>

namespace lockstep::detail {
namespace {

using Step = nccl::Operation::Kind;

/// NCCL would round each partial sum of 16-bit floats.
DeviceCopy copy_for_arithmetic(const Array& array, const EventHandle& ready) {
  return {{array, ready}, size_of(array.dtype()) == 2 ? Dtype::float32 : array.dtype()};
}

DeviceCopy terms_of(const ScaledSegment& scaled) {
  return copy_for_arithmetic(scaled.segment.array, scaled.segment.ready);
}

nccl::Operation in_place(Step step, const DeviceCopy& terms, const ScaledSegment& scaled) {
  return {.kind = step,
          .source = terms.values(),
          .destination = terms.values(),
          .ready = terms.ready(),
          .op = scaled.segment.op,
          .factor = scaled.factor};
}

}  // namespace

bool suits_nccl(const Segment& segment) {
  const bool compares = segment.op == ReduceOp::min || segment.op == ReduceOp::max;
  const bool would_drop_nan = compares && is_floating(segment.array.dtype());
  return segment.array.device().kind() == Device::Kind::cuda && !would_drop_nan &&
         !segment.travels_as;
}

void all_reduce_on_gpus(NcclTeam& team, std::span<const ScaledSegment> segments) {
  std::vector<DeviceCopy> copies;
  std::vector<nccl::Operation> operations;
  for (const ScaledSegment& scaled : segments) {
    operations.push_back(in_place(Step::all_reduce, copies.emplace_back(terms_of(scaled)), scaled));
  }
  team.run(std::move(operations));
  for (const DeviceCopy& copy : copies) copy.write_back();
}

void reduce_on_gpus(NcclTeam& team, const ScaledSegment& scaled, int root, bool is_root) {
  const DeviceCopy terms = terms_of(scaled);
  nccl::Operation operation = in_place(Step::reduce, terms, scaled);
  operation.peer = root;
  if (!is_root) operation.destination = {};
  team.run({operation});
  if (is_root) terms.write_back();
}

void reduce_scatter_on_gpus(NcclTeam& team, const ScaledSegment& scaled, const Group::Sizes& sizes,
                            int rank, const Array& part) {
  // The result comes first, so that the event of the terms covers its memory too.
  const DeviceCopy result = copy_for_arithmetic(part, scaled.segment.ready);
  const DeviceCopy terms = terms_of(scaled);
  nccl::Operation whole = in_place(Step::reduce_scatter, terms, scaled);
  whole.destination = result.values();

  std::vector<nccl::Operation> operations;
  if (std::ranges::min(sizes) == std::ranges::max(sizes)) {
    operations.push_back(whole);
  } else {
    std::int64_t begin = 0;
    for (int owner = 0; owner < std::ssize(sizes); begin += sizes[owner++]) {
      nccl::Operation& piece = operations.emplace_back(whole);
      piece.kind = Step::reduce;
      piece.source = whole.source.slice(0, begin, begin + sizes[owner]);
      piece.peer = owner;
      if (owner != rank) piece.destination = {};
    }
  }
  team.run(std::move(operations));
  result.write_back();
}

}  // namespace lockstep::detail
