#pragma once

namespace lockstep::detail {

/// The level to start MPI with. The library's own calls need only MPI_THREAD_SERIALIZED, and asking
/// for more can rule out a fabric. A program that calls MPI too gets MPI_THREAD_MULTIPLE, since its
/// calls may meet those of a group's thread.
int wanted_thread_level();

}  // namespace lockstep::detail
