"""A real nginx on loopback, which serves several servers with TLS under one path prefix."""

import contextlib
import shutil
import subprocess

import trustme

from tests.support.lab import missing, until
from tests.support.ports import free_port, is_listening

_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    upstream broker_sched {{ {servers} }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate site.pem; ssl_certificate_key site.pem;
        {location}
    }}
}}
"""


@contextlib.contextmanager
def nginx(folder, location, *urls):
    """Yields its root URL. `location` is the block that passes requests to `broker_sched`."""
    if (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")) is None:
        missing("this test needs nginx")
    port = free_port()
    servers = " ".join(f"server {url.removeprefix('http://')};" for url in urls)
    (folder / "nginx.conf").write_text(
        _CONFIG.format(port=port, servers=servers, location=location)
    )
    certificate = trustme.CA().issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "site.pem")

    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(lambda: is_listening(port))
            yield f"https://127.0.0.1:{port}"
        finally:
            process.kill()
