// Offering an op kernel that has not been seen to work, such as one that calls cuDNN.
//
// Its first call of each kind also runs what it would replace, and compares the two. On a
// difference or an error it gives one warning and is never asked again, so it can cost time but not
// a result.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include <lockstep/array/backend/op_kernels.h>

namespace lockstep::detail {

class SelfCheck {
 public:
  /// What tells the calls apart that a library is likely to run with different kernels.
  using Kind = std::vector<std::int64_t>;

  explicit SelfCheck(std::string name) : name_(std::move(name)) {}

  bool has_failed() const { return has_failed_; }
  bool has_passed(const Kind&) const;
  void fail(std::string_view reason);
  /// Whether `found` may be used. It waits for the device. Expected values that are all 0, or not
  /// finite, prove nothing, so the next call of that kind is checked again.
  bool compare(const Kind&, const std::vector<Array>& found, const std::vector<Array>& expected);

  static void describe(Kind& kind, const Array& array) {
    kind.push_back(array.defined() ? static_cast<int>(array.dtype()) : -1);
  }
  static void describe(Kind& kind, const AttentionParams& params) {
    kind.push_back(params.causal ? 1 : 0);
  }
  static void describe(Kind& kind, const ConvolutionParams& params) {
    const Window& window = params.window;
    for (const Window::Pair& pair : {window.size, window.stride, window.padding, window.dilation}) {
      kind.insert(kind.end(), pair.begin(), pair.end());
    }
    kind.push_back(params.groups);
  }

  static std::vector<Array> results(const Array& result) { return {result}; }
  static std::vector<Array> results(const Forward& result) { return {result.output}; }
  static std::vector<Array> results(const AttentionGrads& grads) {
    return {grads.query, grads.key, grads.value};
  }

 private:
  std::string name_;
  std::atomic<bool> has_failed_ = false;
  mutable std::mutex mutex_;
  std::set<Kind> passed_;
};

/// As kernel.offer(version), with that check. `name` is for the warning.
template <class Kernel, class Version>
void offer_checked(Kernel& kernel, const char* name, Version version) {
  using Answer = typename Kernel::Answer;
  kernel.offer([fallback = kernel, check = std::make_shared<SelfCheck>(name), version](
                   const char* op, const auto&... arguments) -> Answer {
    if (check->has_failed()) return std::nullopt;
    Answer answer;
    try {
      answer = version(op, arguments...);
    } catch (const std::exception& error) {
      check->fail(error.what());
    }
    SelfCheck::Kind kind;
    (SelfCheck::describe(kind, arguments), ...);
    if (!answer || check->has_passed(kind)) return answer;
    auto expected = fallback(op, arguments...);
    if (check->compare(kind, SelfCheck::results(*answer), SelfCheck::results(expected)))
      return answer;
    return expected;
  });
}

}  // namespace lockstep::detail
