// Makes and drops many groups. Its argument says how:
//
//   in_turn  one after another, some of which break with messages on their way
//   at_once  until no more can be made
//   abort    one rank aborts a group, in which all the others wait
//   threads  none; it prints its number of threads
#include <iostream>
#include <string>
#include <vector>

#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;

void say(const std::string& line) { std::cout << line + '\n' << std::flush; }

void use_groups_in_turn(const Group& world) {
  for (int round = 0; round < 60; ++round) {
    const Group group = world.duplicate();
    const Array numbers = Array::full({3}, round);
    group.all_reduce(numbers);
    if (numbers.to_vector<int>() != std::vector(3, round * world.size()))
      throw Error("a wrong sum");
    try {
      // Rank 0 leaves the group, so it never receives the others' handshakes.
      if (round % 5 == 0 && world.rank() > 0) group.barrier();
    } catch (const GroupError& error) {
      if (std::string(error.what()).find("rank 0 has left") == std::string::npos) throw;
    }
  }
  say("all sums were right");
}

void abort_a_group(const Group& world) {
  const Group group = world.duplicate();
  try {
    world.rank() == 5 ? group.abort("enough") : group.barrier();
  } catch (const GroupError& error) {
    say(error.what());
  }
  world.barrier();
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  const Group world = Group::world();
  const std::string how = argv[1];
  if (how == "in_turn") use_groups_in_turn(world);
  if (how == "abort") abort_a_group(world);
  if (how == "threads") say(std::to_string(num_threads()) + " threads");
  for (std::vector<Group> kept; how == "at_once" && kept.size() < 100;)
    kept.push_back(world.duplicate());
} catch (const Error& error) {
  say(error.what());
  return 1;
}
