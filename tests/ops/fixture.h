#pragma once

#include <map>
#include <string>

#include <lockstep/array/files/safetensors.h>

namespace lockstep::test {

/// PyTorch's answers, as make_fixture.py wrote them.
inline const std::map<std::string, Array>& pytorch_answers() {
  static const std::map<std::string, Array> answers = load_safetensors(PYTORCH_ANSWERS);
  return answers;
}

}  // namespace lockstep::test
