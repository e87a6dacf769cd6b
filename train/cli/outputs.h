// What a run checks about its files before any work is done.
#pragma once

#include <lockstep/nn/module.h>
#include <lockstep/train/options.h>

namespace lockstep::detail {

/// Throws if a run of `model` could not write a file, or would lose one by it.
void require_writable_outputs(const train::Options&, const nn::Module& model);

}  // namespace lockstep::detail
