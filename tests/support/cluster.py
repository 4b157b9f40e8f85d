"""Three real RabbitMQ nodes on loopback."""

import contextlib
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor

from broker_sched.local.broker import LocalBroker
from broker_sched.local.install import rabbitmq_folders
from tests.support.ports import free_port


@contextlib.contextmanager
def cluster(folder, version):
    port = str(free_port())
    # One port mapper for all, which outlives each node.
    mapper = [rabbitmq_folders(version)[-1] / "epmd", "-port", port, "-address", "127.0.0.1"]
    names = [f"node{n}@localhost" for n in (1, 2, 3)]
    config = "cluster_formation.peer_discovery_backend = classic_config\n" + "".join(
        f"cluster_formation.classic_config.nodes.{n} = {name}\n" for n, name in enumerate(names)
    )
    shared = {".erlang.cookie": secrets.token_hex(16), "password": secrets.token_hex(16)}
    with contextlib.ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(mapper)).kill)
        nodes = []
        for name in names:
            (home := folder / name.partition("@")[0] / "rabbitmq").mkdir(parents=True)
            for file, text in shared.items():
                (home / file).touch(mode=0o600)
                (home / file).write_text(text)
            variables = {"RABBITMQ_NODENAME": name, "ERL_EPMD_PORT": port}
            nodes.append(LocalBroker(home.parent, version, config, variables))
            stack.callback(nodes[-1].kill)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(LocalBroker.start, nodes))
        running = nodes[0].rabbitmqctl("eval", "length(rabbit_nodes:list_running()).")
        assert running.strip() == "3"
        yield nodes
