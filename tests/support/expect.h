// Assertions that the tests share.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include <lockstep/array/error.h>

namespace lockstep::test {

/// Whether `action` throws a Failure whose message holds every one of `fragments`.
template <class Failure = Error>
testing::AssertionResult throws(const std::function<void()>& action,
                                std::initializer_list<std::string_view> fragments) {
  try {
    action();
  } catch (const Failure& failure) {
    const std::string message = failure.what();
    for (const std::string_view fragment : fragments) {
      if (message.find(fragment) == std::string::npos) {
        return testing::AssertionFailure() << "'" << fragment << "' is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace lockstep::test

/// EXPECT_ERROR(statement, "fragment", ...): it throws an Error that says all of these.
#define EXPECT_ERROR(statement, ...) \
  EXPECT_TRUE(::lockstep::test::throws([&] { static_cast<void>(statement); }, {__VA_ARGS__}))
