// What a run checks about its options before any work is done.
#pragma once

#include <lockstep/comm/group.h>
#include <lockstep/nn/module.h>
#include <lockstep/train/options.h>

namespace lockstep::detail {

/// A collective. Throws if the ranks were given different settings, or settings that cannot work.
void require_valid_settings(const train::Options&, const Group&);

/// Throws if a run of `model` could not write a file, or would lose one by it.
void require_writable_outputs(const train::Options&, const nn::Module& model);

}  // namespace lockstep::detail
