"""TLS, virtual hosts, odd passwords, and the least permissions that the manual names."""

import json
from urllib.parse import quote

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from broker_sched import BrokerUnavailable, ConfigError
from tests.support.clients import either_client
from tests.support.lab import Lab
from tests.support.pages import blocks
from tests.support.ports import free_port

PASSWORD = "p@ss:w/o?r#d,%é"
VHOST = "shop/eu 1"


def without_key_usage(authority):
    """The CA's certificate as `openssl req -x509` makes one, which a strict check refuses."""
    whole = x509.load_pem_x509_certificate(authority.cert_pem.bytes())
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    builder = x509.CertificateBuilder(
        whole.issuer,
        whole.subject,
        whole.public_key(),
        whole.serial_number,
        whole.not_valid_before_utc,
        whole.not_valid_after_utc,
        [each for each in whole.extensions if not isinstance(each.value, x509.KeyUsage)],
    )
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class Site:
    """A broker that demands a client certificate from a private CA."""

    def __init__(self, folder):
        self.folder = folder
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
        (folder / "lax-ca.pem").write_bytes(without_key_usage(authority))
        for name, host in (("node", "localhost"), ("client", "client.test")):
            issued = authority.issue_cert(host, common_name=name)
            issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
            issued.private_key_pem.write_to_path(folder / f"{name}.key")
        # With a chain of its own, or OpenSSL would send the lax certificate to the broker.
        chain = (folder / "client.pem").read_bytes() + authority.cert_pem.bytes()
        (folder / "chain.pem").write_bytes(chain)
        self.port = free_port()
        self.config = f"""
            listeners.ssl.1 = 127.0.0.1:{self.port}
            ssl_options.cacertfile = {folder}/ca.pem
            ssl_options.certfile = {folder}/node.pem
            ssl_options.keyfile = {folder}/node.key
            ssl_options.verify = verify_peer
            ssl_options.fail_if_no_peer_cert = true
            ssl_cert_login_from = common_name
            auth_mechanisms.1 = PLAIN
            auth_mechanisms.2 = EXTERNAL
        """

    def url(self, user="admin", host="localhost", **changes):
        files = {
            "cacertfile": "ca.pem",
            "certfile": "client.pem",
            "keyfile": "client.key",
        } | changes
        query = "&".join(f"{name}={self.folder / file}" for name, file in files.items() if file)
        login = f"{user}:{quote(PASSWORD, safe='')}@" if user else ""
        query += "" if user else "&auth_mechanism=EXTERNAL"
        return f"amqps://{login}{host}:{self.port}/{quote(VHOST, safe='')}?{query}"


@pytest.fixture(scope="module")
def site(private_broker, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("tls"))
    least = json.loads(blocks("docs/clusters.md", "json")[0])["permissions"]
    everything = dict.fromkeys(("configure", "write", "read"), ".*")
    permissions = [*least, *({"user": user} | everything for user in ("admin", "client"))]
    definitions = {
        "vhosts": [{"name": VHOST}],
        "users": [{"name": each["user"], "password": PASSWORD, "tags": []} for each in permissions],
        "permissions": [each | {"vhost": VHOST} for each in permissions],
    }
    (site.folder / "users.json").write_text(json.dumps(definitions))
    config = f"{site.config}\nload_definitions = {site.folder}/users.json"
    plugins = {"RABBITMQ_ENABLED_PLUGINS": "rabbitmq_auth_mechanism_ssl"}
    with private_broker(config=config, variables=plugins):
        yield site


@pytest.fixture
def lab(site, tmp_path):
    with Lab(site.url(), tmp_path) as lab:
        yield lab


@either_client
def test_jobs_run_over_tls_with_a_password_or_with_the_certificate_alone(site, lab, make):
    lab.fleet()
    for user in ("admin", None):
        client = make(lab, url=site.url(user))
        assert client.submit("echo", args=["x" * 200_000]).result(30) == [["x" * 200_000], {}]


@either_client
def test_a_broker_that_cannot_be_trusted_gets_no_job(site, lab, make):
    for url, cause in [
        (site.url(cacertfile="other-ca.pem"), "certificate verify failed"),
        (site.url(host="127.0.0.1"), "mismatch"),
        (site.url(certfile=None, keyfile=None), "cannot reach"),
    ]:
        with pytest.raises(BrokerUnavailable, match=cause) as caught:
            make(lab, url=url, submit_timeout=2).submit("noop")
        assert "p%40ss" not in str(caught.value)


def test_the_least_permissions_are_enough_and_keep_a_publisher_from_steering(site, lab, tmp_path):
    lab = lab.enter_context(Lab(site.url(), tmp_path, "sched"))
    lab.server(url=site.url("server"))
    worker = lab.worker("--queue", "default", url=site.url("worker"))
    caller, publisher = (lab.new_client(url=site.url(user)) for user in ("caller", "publisher"))

    retried = publisher.submit("fail", args=["retried", 1], delay=0.1)
    assert caller.job(retried.id).result(30) == 2
    assert lab.ended(publisher.submit("fail.unless", args=["never"]))["state"] == "failed"
    running = caller.submit("polite", args=["polite"])
    running.cancel()
    assert lab.ended(running)["state"] == "cancelled"
    with pytest.raises(ConfigError, match="lacks a permission"):
        retried.cancel()
    assert "lost the broker" not in worker.output


@either_client
def test_strict_checks_of_a_private_ca_can_be_turned_on_and_off(site, lab, make):
    lax = site.url(cacertfile="lax-ca.pem", certfile="chain.pem")
    with pytest.raises(BrokerUnavailable, match="add x509_strict=false"):
        make(lab, url=f"{lax}&x509_strict=true", submit_timeout=2).submit("noop")
    assert make(lab, url=f"{lax}&x509_strict=False").submit("noop", id="sent").id == "sent"
