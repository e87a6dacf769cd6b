#pragma once

namespace lockstep {

/// Of the library that is loaded, as in "1.2.0".
const char* version();

}  // namespace lockstep
