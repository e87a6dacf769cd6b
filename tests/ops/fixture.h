#pragma once

#include <map>
#include <string>

#include <lockstep/array/files/safetensors.h>

#include "support/fixture_path.h"

namespace lockstep::test {

/// PyTorch's answers, as make_fixture.py wrote them.
inline const std::map<std::string, Array>& pytorch_answers() {
  static const std::map<std::string, Array> answers =
      load_safetensors(fixture_path("pytorch_answers.safetensors"));
  return answers;
}

}  // namespace lockstep::test
