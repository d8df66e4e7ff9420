"""Hosts in network namespaces of their own, on a switch that leads nowhere else. Needs root."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


class NoNamespaces(Exception):
    """This system does not allow them, or lacks iproute2."""


@dataclass(frozen=True)
class Host:
    pid: int  # of a process that holds the namespace open
    ip: str

    @property
    def prefix(self) -> list[str]:
        """Put before a command, it runs the command on this host."""
        return ["nsenter", "--target", str(self.pid), "--net"]

    def run(self, *commands: str) -> None:
        for command in commands:
            done = subprocess.run([*self.prefix, *command.split()], capture_output=True, text=True)
            if done.returncode:
                raise NoNamespaces(f"`{command}` failed: {done.stderr.strip()}")


@contextmanager
def private_hosts(count: int, mbit: int = 0) -> Iterator[list[Host]]:
    """With `mbit`, tc tbf holds each host's cable to that rate, in each direction."""
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace(""))
        switch.run("ip link add name switch up type bridge mcast_snooping 0")
        hosts = [stack.enter_context(_namespace(f"10.99.0.{n + 1}")) for n in range(count)]
        for number, host in enumerate(hosts):
            port = f"port{number}"
            switch.run(
                f"ip link add name {port} type veth peer name eth0 netns {host.pid}",
                f"ip link set {port} master switch up",
            )
            host.run(f"ip address add {host.ip}/24 dev eth0", "ip link set eth0 up")
            host.run("ip link set lo up")
            for end, device in ((switch, port), (host, "eth0")) if mbit else ():
                end.run(
                    f"tc qdisc add dev {device} root tbf rate {mbit}mbit burst 70k latency 50ms"
                )
        yield hosts


@contextmanager
def _namespace(ip: str) -> Iterator[Host]:
    command, pipe = ["unshare", "--net", "sh", "-c", "echo ready; read _"], subprocess.PIPE
    try:
        holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    except OSError as error:
        raise NoNamespaces(str(error)) from None
    with holder:  # closes its input, which ends it
        assert holder.stdout and holder.stderr
        if not holder.stdout.readline():
            raise NoNamespaces(holder.stderr.read().strip())
        yield Host(holder.pid, ip)
