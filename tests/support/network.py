"""Hosts in network namespaces, which can be cut off from each other but not from us.

Each host has one link to us, and another to a switch that has a namespace of its own.
"""

import contextlib
import secrets
import subprocess
from dataclasses import dataclass


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True)


@dataclass
class Host:
    namespace: str
    address: str
    """Where we reach it."""
    peer_address: str
    """Where the other hosts reach it."""
    switch: str
    port: str

    def command(self, *command):
        return ["ip", "netns", "exec", self.namespace, *command]

    @contextlib.contextmanager
    def cut_off(self):
        """Its link stays up, so packets vanish and no connection is told."""
        _ip(f"-n {self.switch} link set {self.port} nomaster")
        try:
            yield
        finally:
            _ip(f"-n {self.switch} link set {self.port} master switch")


def why_no_hosts():
    """Why hosts cannot be made here, or None if they can."""
    try:
        with hosts(1):
            return None
    except FileNotFoundError:
        return "iproute2 is not installed"
    except subprocess.CalledProcessError as error:
        return error.stderr.strip()


@contextlib.contextmanager
def hosts(count):
    tag = f"sched{secrets.token_hex(3)}"
    # 198.18.0.0/15 is reserved for tests, so these routes hide no real network.
    ours = f"198.18.{secrets.randbelow(256)}"
    with contextlib.ExitStack() as stack:

        def new_namespace(name):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")  # Its links go with it.
            _ip(f"-n {name} link set lo up")
            return name

        switch = new_namespace(f"{tag}-switch")
        _ip(f"-n {switch} link add switch up type bridge")
        made = []
        for n in range(count):
            name = new_namespace(f"{tag}-{n}")
            host = Host(name, f"{ours}.{4 * n + 2}", f"198.19.0.{n + 1}", switch, f"port{n}")
            _ip(f"link add {name} up type veth peer name clients netns {name}")
            _ip(f"address add {ours}.{4 * n + 1}/30 dev {name}")
            _ip(f"-n {switch} link add {host.port} type veth peer name peers netns {name}")
            _ip(f"-n {switch} link set {host.port} up master switch")
            for link, address in (
                ("clients", f"{host.address}/30"),
                ("peers", f"{host.peer_address}/24"),
            ):
                _ip(f"-n {name} address add {address} dev {link}")
                _ip(f"-n {name} link set {link} up")
            made.append(host)
        yield made
