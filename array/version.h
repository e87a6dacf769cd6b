#pragma once

namespace lockstep {

/// The version of the loaded library, as in "1.2.0".
const char* version();

}  // namespace lockstep
