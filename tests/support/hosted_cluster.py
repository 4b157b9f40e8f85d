"""Three real RabbitMQ nodes, each on a host of its own, so that the cluster can be partitioned."""

import contextlib
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor

from broker_sched.local.install import rabbitmq_folders
from broker_sched.processes import kill_group
from tests.support import network, ports
from tests.support.lab import until

_PORT = 5672
# The node ends with its standard input, so also if we are killed.
_LAUNCHER = "epmd & rabbitmq-server & read line; kill -9 0"


class HostedNode:
    """What the fault suite uses of `LocalBroker`, which itself listens only on loopback."""

    def __init__(self, host, home, version, config, secret):
        self.host = host
        self.url = f"amqp://sched:{secret}@{host.address}:{_PORT}/%2F"
        self._home = home
        self._launcher = None
        home.mkdir(mode=0o700)
        (home / ".erlang.cookie").touch(mode=0o600)
        (home / ".erlang.cookie").write_text(secret)
        (home / "enabled_plugins").write_text("[].\n")
        (home / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {host.address}:{_PORT}\n"
            f"distribution.listener.interface = {host.peer_address}\n"
            f"default_user = sched\ndefault_pass = {secret}\n{config}"
        )
        self._environment = {
            "PATH": os.pathsep.join([*map(str, rabbitmq_folders(version)), os.environ["PATH"]]),
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": host.peer_address,
            "RABBITMQ_NODENAME": _name(host),
            "RABBITMQ_USE_LONGNAME": "true",
            "RABBITMQ_CONF_ENV_FILE": str(home / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(home / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_LOG_BASE": str(home / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }

    def start(self):
        with (self._home / "output.log").open("wb") as output:
            self._launcher = subprocess.Popen(
                self.host.command("/bin/sh", "-c", _LAUNCHER),
                env=self._environment,
                cwd=self._home,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        until(self.is_listening, 120)

    def kill(self):
        launcher, self._launcher = self._launcher, None
        if launcher:
            kill_group(launcher)
            launcher.communicate()
            until(lambda: not self.is_listening())

    def is_listening(self):
        return ports.is_listening(_PORT, self.host.address)

    def rabbitmqctl(self, *args):
        command = self.host.command("rabbitmqctl", *args)
        return subprocess.check_output(command, env=self._environment, text=True)

    def nodes_in_reach(self):
        """How many running nodes it sees, with itself."""
        return int(self.rabbitmqctl("eval", "length(rabbit_nodes:list_running())."))


def _name(host):
    return f"rabbit@{host.peer_address}"


@contextlib.contextmanager
def hosted_cluster(folder, version):
    with network.hosts(3) as hosts, contextlib.ExitStack() as stack:
        config = [
            "net_ticktime = 10",  # By default the nodes take a minute to give up on each other.
            "cluster_partition_handling = pause_minority",  # Or Mnesia stays split afterwards.
            "cluster_formation.peer_discovery_backend = classic_config",
        ]
        for n, host in enumerate(hosts):
            config.append(f"cluster_formation.classic_config.nodes.{n} = {_name(host)}")
        shared = version, "\n".join(config) + "\n", secrets.token_hex(16)
        nodes = [HostedNode(host, folder / f"node{n}", *shared) for n, host in enumerate(hosts, 1)]
        for node in nodes:
            stack.callback(node.kill)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(HostedNode.start, nodes))
        assert nodes[0].nodes_in_reach() == 3
        yield nodes
