// Parts of Lockstep that are loaded on first use, since merely linking CUDA costs every program
// memory and time.
#pragma once

#include <string_view>

namespace lockstep::detail {

/// The address of `symbol` in liblockstep_NAME.so, which stays loaded. That file lies beside
/// liblockstep.so, or else in the folder that LOCKSTEP_PLUGIN_PATH names.
/// Null if there is no such file. One that cannot be loaded, or lacks the symbol, is an error.
void* load_plugin_symbol(std::string_view name, const char* symbol);

}  // namespace lockstep::detail
