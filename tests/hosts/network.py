"""Several hosts on one machine, made of namespaces, on a network with no route out.

    with Network(3, rate="1gbit") as hosts:
        job = hosts[0].start(*hosts.mpirun(), "examples/mlp")
        hosts[2].cut_off()

Host I is called hI, and has the address 10.77.0.(I+1) on its eth0. Its /tmp, /dev/shm and
/etc/hosts are its own. It shares all other files, as with NFS, and the numbers of processes.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from namespaces import Namespaces

ROOT = Path(__file__).resolve().parents[2]
SUBNET = "10.77.0"
MOST_HOSTS = 254


class Host(Namespaces):
    def __init__(self, index: int, name: str, switch: Namespaces) -> None:
        super().__init__()
        self.index = index
        self.name = name
        self.address = f"{SUBNET}.{index + 1}"
        self._switch = switch
        self._port = f"port{index}"

    def plug_in(self) -> None:
        peer = f"peer name eth0 netns {self.holder}"
        self._switch.ip(f"link add {self._port} up master switch type veth {peer}")
        self.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up")

    def cut_off(self) -> None:
        """Packets vanish both ways, and nobody is told. Before kill(), it makes a power cut."""
        self._switch.ip(f"link set {self._port} nomaster")

    def reconnect(self) -> None:
        self._switch.ip(f"link set {self._port} master switch")

    def pause(self) -> None:
        """Stops every process. The kernel still accepts connections and acknowledges data."""
        self.signal_all(signal.SIGSTOP)

    def resume(self) -> None:
        self.signal_all(signal.SIGCONT)

    def shape(self, rate: str | None = None, delay: str | None = None) -> None:
        """Limits what the host sends, as in "1gbit" and "5ms". No arguments lift the limits.

        A delay needs a kernel with netem.
        """
        tc = ("tc", "qdisc", "replace", "dev", "eth0")
        self.check(*tc, "root", "handle", "9:", "pfifo")
        self.check("tc", "qdisc", "delete", "dev", "eth0", "root")
        parent = ["root"]
        if delay:
            self.check(*tc, *parent, "handle", "1:", "netem", "delay", delay, "limit", 100_000)
            parent = ["parent", "1:"]
        if rate:
            self.check(*tc, *parent, "tbf", "rate", rate, "burst", "256kb", "latency", "50ms")

    def add_bridge(self, name: str = "docker0", address: str = "172.17.0.1/16") -> None:
        """An interface that is up and leads nowhere, as Docker leaves on every machine."""
        self.ip(
            f"link add {name} up type bridge",
            f"link add {name}-a up master {name} type veth peer name {name}-b",
            f"link set {name}-b up",
            f"address add {address} dev {name}",
        )


class Network:
    """The hosts, their processes and `folder` vanish on close(), or when this process dies.

    `names` may repeat. With `loopback_names` a host's own name resolves to 127.0.1.1, as Debian's
    installer has it. `shared` names folders in /tmp that the hosts must see, as they do `folder`,
    the sources and the working directory. `shm_size` is as in "64m".
    """

    def __init__(
        self,
        count: int,
        *,
        rate: str | None = None,
        delay: str | None = None,
        names: Sequence[str] | None = None,
        loopback_names: bool = False,
        shared: Iterable[Path] = (),
        shm_size: str = "50%",
    ) -> None:
        names = names or [f"h{index}" for index in range(count)]
        if not 1 <= count <= MOST_HOSTS or len(names) != count:
            raise ValueError(f"Network: needs 1 to {MOST_HOSTS} hosts with a name each: {count}")
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
            switch = stack.enter_context(Namespaces())
            switch.ip("link add switch up type bridge")
            self._hosts = [stack.enter_context(Host(*each, switch)) for each in enumerate(names)]
            for host in self:
                host.plug_in()
                self._furnish(host, [self.folder, ROOT, Path.cwd(), *shared], shm_size)
                self._name(host, loopback_names)
                if rate or delay:
                    host.shape(rate, delay)
            self.agent = self._write_agent()
            self.close = stack.pop_all().close

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._hosts)

    def __iter__(self) -> Iterator[Host]:
        return iter(self._hosts)

    def __getitem__(self, index: int) -> Host:
        return self._hosts[index]

    def hostfile(self, slots: int = 1) -> Path:
        path = self.folder / f"hostfile-{slots}"
        path.write_text("".join(f"{host.address} slots={slots}\n" for host in self))
        return path

    def mpirun(self, slots: int = 1, export: Iterable[str] = ()) -> list[str]:
        """The words that start `slots` ranks on each host. `export` has NAME or NAME=VALUE."""
        return [
            *("mpirun", "--allow-run-as-root", "--bind-to", "none"),
            *("--hostfile", str(self.hostfile(slots))),
            *("--mca", "plm_rsh_agent", str(self.agent)),
            *("--mca", "oob_tcp_if_include", "eth0", "--mca", "btl_tcp_if_include", "eth0"),
            *("--mca", "btl_vader_single_copy_mechanism", "none"),
            *(word for variable in export for word in ("-x", variable)),
        ]

    def _furnish(self, host: Host, shared: list[Path], shm_size: str) -> None:
        tmp = self.folder / f"tmp-{host.index}"
        tmp.mkdir()
        tmp.chmod(0o1777)
        for path in sorted({path.resolve() for path in shared}):
            if Path("/tmp") in path.parents:
                (tmp / path.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                host.check("mount", "--bind", path, tmp / path.relative_to("/tmp"))
        host.check("mount", "--rbind", tmp, "/tmp")
        host.check("mount", "-t", "tmpfs", "-o", f"size={shm_size}", "shm", "/dev/shm")

    def _name(self, host: Host, loopback_names: bool) -> None:
        own = "127.0.1.1" if loopback_names else host.address
        others = [f"{other.address} {other.name}" for other in self if other.name != host.name]
        table = self.folder / f"hosts-{host.index}"
        table.write_text("\n".join(["127.0.0.1 localhost", f"{own} {host.name}", *others, ""]))
        host.check("mount", "--bind", table, "/etc/hosts")
        host.check("hostname", host.name)

    def _write_agent(self) -> Path:
        """Stands in for ssh: `agent HOST WORDS...` runs them in a shell, with few variables."""
        lines = ["#!/bin/sh", "host=$1", "shift", "case $host in"]
        fresh = ["env", "-i", f"PATH={os.environ['PATH']}", f"HOME={self.folder}", "sh", "-c"]
        for host in self:
            command = shlex.join(host.command(*fresh, cwd=self.folder))
            lines.append(f'{host.address} | {shlex.quote(host.name)}) exec {command} "$*" ;;')
        lines += ["esac", 'echo "agent: there is no host $host" >&2', "exit 255", ""]
        agent = self.folder / "agent"
        agent.write_text("\n".join(lines))
        agent.chmod(0o755)
        return agent


def obstacle() -> str | None:
    """Why this process cannot make hosts, if it cannot."""
    for tool in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(tool):
            return f"{tool} is not installed, or not on the PATH"
    probe = "ip link add type bridge && ip link add type veth && mount -t tmpfs shm /dev/shm"
    command = ["unshare", "--net", "--mount", "sh", "-c", probe]
    done = subprocess.run(command, capture_output=True, text=True)
    return f"it takes root: {done.stderr.strip()}" if done.returncode else None
