// Lockstep's counterpart of each op, layer and optimizer in signatures.py.
#pragma once

#include <string>

#include "argument.h"

namespace lockstep::opinfo {

/// The tensors that the op of this name gives for these arguments.
Tensors call_op(const std::string& name, const Arg& arguments);

}  // namespace lockstep::opinfo
