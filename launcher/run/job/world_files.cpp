#include <sys/socket.h>
#include <sys/un.h>

#include <lockstep/launcher/run/job/world_files.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

/// `attach` is bind or connect.
template <class Attach>
detail::Descriptor mailbox_socket(const std::filesystem::path& folder, int flags, Attach attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  (folder / "mailbox").string().copy(address.sun_path, sizeof address.sun_path - 1);
  detail::Descriptor mailbox(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | flags, 0));
  if (attach(mailbox.number(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    detail::naming_file(address.sun_path, [] { detail::fail_with_errno("use the socket"); });
  }
  return mailbox;
}

}  // namespace

detail::Descriptor WorldFiles::open_mailbox() const {
  return mailbox_socket(folder, SOCK_NONBLOCK, ::bind);
}

void WorldFiles::send(const launch::StandInMessage& note) const {
  detail::write_all(mailbox_socket(folder, 0, ::connect), note.SerializeAsString());
}

std::optional<launch::StandInMessage> take_message(const detail::Descriptor& mailbox) {
  const std::string bytes = read_some(mailbox);
  launch::StandInMessage note;
  if (bytes.empty() || !note.ParseFromString(bytes)) return std::nullopt;
  return note;
}

}  // namespace lockstep::launcher
