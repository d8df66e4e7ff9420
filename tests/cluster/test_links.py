"""Addresses, keys, versions and the links between workers."""

import os
import socket
import stat
import threading
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from benchmarks.relay import Relay
from dllama.cli import main
from dllama.cluster import messages, root, sockets
from dllama.cluster.keys import ClusterKey, new_key
from dllama.cluster.options import ClusterOptions, parse_address
from dllama.errors import DllamaError, UsageError
from support.clusters import (
    CPU_ONLY,
    MODEL,
    assert_serves,
    engine_on,
    eventually,
    lone_reply,
    nodes,
    reply,
)
from support.workers import Worker, dllama


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    main.run(["keygen", "--key-file", str(path)])
    return path


@pytest.fixture(scope="module")
def workers(key_file):
    """Two without the key, and two with it: one from the file, one from the environment."""
    keyed = os.environ | {"DLLAMA_KEY": key_file.read_text()}
    settings = [((), None), ((), None), (("--key-file", key_file), None), ((), keyed)]
    with ExitStack() as stack:
        yield [
            stack.enter_context(Worker(*CPU_ONLY, "--cache-size", 0, *flags, env=env))
            for flags, env in settings
        ]


def refusal(addresses, **flags):
    with pytest.raises(DllamaError) as failure:
        engine_on(addresses, **flags)
    return str(failure.value)


def fake_names(monkeypatch, **hosts):
    """No test asks a real name server."""
    real = socket.getaddrinfo

    def look_up(name, port, **settings):
        found = hosts.get(name, [name])
        return [e for host in found for e in real(host, port, flags=socket.AI_NUMERICHOST)]

    monkeypatch.setattr(sockets, "getaddrinfo", look_up)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("10.0.0.2:9991", "10.0.0.2:9991"),
        (" Pi-4.Local ", "pi-4.local:9990"),
        ("tcp://pi:09991", "pi:9991"),
        ("[FD00::2]:9991", "[fd00::2]:9991"),
        ("[::1]", "[::1]:9990"),
        ("[fe80::1%enP2s0]:9991", "[fe80::1%enP2s0]:9991"),
    ],
)
def test_an_address_as_people_type_it(typed, meant):
    assert parse_address(typed) == meant


@pytest.mark.parametrize("typed", ["", "pi:0", "pi:65536", "pi:x", "::1:9990", "*:1", "a;b:1"])
def test_a_bad_address_shows_the_right_form(typed):
    with pytest.raises(UsageError, match="HOST:PORT or"):
        parse_address(typed)


@pytest.mark.parametrize(
    ("listed", "shares", "cause"),
    [
        ("a:1, A:1", None, "listed twice"),
        ([f"a:{port}" for port in range(1, 65)], None, "limit of 63"),
        ("auto", "1,1", "needs the workers in order"),
        ("auto a:1", None, "either"),
        ("a:1", "1,1,1", "3 numbers for 2 nodes"),
    ],
)
def test_a_bad_list_of_workers(listed, shares, cause):
    with pytest.raises(UsageError, match=cause):
        ClusterOptions.parse(listed, None, shares, None, 10, False)


def test_host_names_and_ipv6(monkeypatch, workers):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with Worker(*CPU_ONLY, "--host", "::1") as six:
        assert six.address.startswith("[::1]:")
        assert_serves([six.address, f"localhost:{workers[0].port}"])
        fake_names(monkeypatch, both=["::1", "127.0.0.1"])
        for worker in (six, workers[0]):
            assert_serves([f"both:{worker.port}"])


def test_an_unknown_host_name_is_named(monkeypatch):
    fake_names(monkeypatch)
    assert "nowhere:9990 has a host name that is not known" in refusal(["nowhere"], timeout=3600)


def test_a_worker_under_two_names_is_named(workers):
    assert "listed twice" in refusal([workers[0].address, f"localhost:{workers[0].port}"])


def test_a_port_that_is_no_workers_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"worker {address} does not answer" in refusal([address], timeout=1)


def overheard(pair, **flags):
    """All that crosses the links of two workers, to the root and to each other."""
    heard = []
    with ExitStack() as stack:
        links = [stack.enter_context(Relay(w.port, watch=heard.append)) for w in pair]
        assert_serves([link.address for link in links], **flags)
    return b"".join(heard)


def test_a_key_hides_every_link(workers, key_file):
    weights = MODEL.tensors["output.weight"].read(0, 511, 512).tobytes()[:32]
    telltales = [weights, b"PeerHello", b"residual", b"\xa4Data"]
    plain, hidden = overheard(workers[:2]), overheard(workers[2:], key_file=key_file)
    assert [text in plain for text in telltales] == [True] * 4
    assert [text in hidden for text in telltales] == [False] * 4


def test_a_wrong_or_missing_key_is_refused_at_once(workers, key_file, tmp_path):
    (tmp_path / "other").write_text(new_key())
    plain, keyed = workers[0].address, workers[2].address
    for address, key in ((keyed, tmp_path / "other"), (keyed, None), (plain, key_file)):
        # With this timeout, only a refusal can end the wait.
        assert "give both ends the same key" in refusal([address], key_file=key, timeout=3600)
    assert_serves([plain])
    assert_serves([keyed], key_file=key_file)


def test_a_worker_logs_each_root_that_it_refuses(monkeypatch, key_file, tmp_path):
    (tmp_path / "other").write_text(new_key())
    log = tmp_path / "log"

    def logs(text, **flags):
        before = log.read_text().count(text)
        refusal([worker.address], **flags)
        eventually(lambda: log.read_text().count(text) > before)

    with log.open("w") as file, Worker(*CPU_ONLY, "--key-file", key_file, stderr=file) as worker:
        logs("it lacks this worker's key", key_file=tmp_path / "other")
        with engine_on([worker.address], key_file=key_file):
            logs("Refused the root at 127.0.0.1: this worker is busy", key_file=key_file)
        monkeypatch.setattr(messages, "PROTOCOL_VERSION", 77)
        logs("Refused the root at 127.0.0.1: this worker speaks protocol", key_file=key_file)
    assert "--host 0.0.0.0" in log.read_text() and "--key-file" not in log.read_text()


@pytest.mark.parametrize("problem", ["it lacks this worker's key", "it has a key, unlike"])
def test_a_worker_logs_a_root_when_only_one_of_them_has_a_key(problem, key_file, tmp_path):
    log, is_keyed = tmp_path / "log", "lacks" in problem
    flags = *CPU_ONLY, *("--key-file", key_file) * is_keyed
    with log.open("w") as file, Worker(*flags, stderr=file) as worker:
        refusal([worker.address], key_file=None if is_keyed else key_file)
        eventually(lambda: problem in log.read_text())


def test_the_workers_public_key_alone_opens_nothing(monkeypatch, workers, key_file):
    pair = ClusterKey.pair
    stranger = zmq.curve_keypair()
    monkeypatch.setattr(ClusterKey, "pair", lambda k, r: stranger if r == "client" else pair(k, r))
    assert "same key" in refusal([workers[2].address], key_file=key_file, timeout=3600)


def test_keygen_makes_a_private_file_and_never_overwrites_one(key_file):
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    key = key_file.read_text()
    with pytest.raises(UsageError, match="exists"):
        main.run(["keygen", "--key-file", str(key_file)])
    assert key_file.read_text() == key != new_key() + "\n"


def test_a_key_as_people_save_it(key_file, tmp_path):
    saved, text = tmp_path / "saved", f" {key_file.read_text().strip().upper()}\r\n"
    saved.write_bytes(text.encode("utf-8-sig"))
    assert ClusterKey.find(str(saved)) == ClusterKey.find(str(key_file))
    saved.write_text(text[:-5])
    with pytest.raises(UsageError, match="dllama keygen"):
        ClusterKey.find(str(saved))


def test_a_worker_does_not_listen_beyond_its_machine_without_a_key():
    with pytest.raises(UsageError, match=r"keygen.*--insecure"):
        main.run(["worker", "--host", "0.0.0.0", "--port", "0"])


def test_a_port_in_use_is_named(workers):
    done = dllama("worker", "--port", workers[0].port, *CPU_ONLY)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"port {workers[0].port}" in done.stderr


def test_another_protocol_version_is_refused_with_both_named(monkeypatch, workers):
    ours = messages.PROTOCOL_VERSION
    later = {"type": "Hello", "version": 77, "session": "of another form", "more": 1}
    monkeypatch.setattr(messages, "Hello", lambda *_: msgspec.Raw(msgspec.msgpack.encode(later)))
    assert f"version {ours} and the root version 77" in refusal([workers[0].address])


class OneWay(Relay):
    """Lets only the root through: its connection is the first of each forming."""

    def __init__(self, port):
        self.open = threading.Semaphore(1)
        super().__init__(port)

    def _link(self, near):
        if self.open.acquire(blocking=False):
            super()._link(near)
        else:
            self._sockets.append(near)


def test_a_missing_link_between_workers_is_named_before_any_upload(monkeypatch, workers):
    monkeypatch.setattr(root.Root, "load", lambda *_: pytest.fail("weights were offered"))
    with OneWay(workers[1].port) as link:
        cause = refusal([workers[0].address, link.address], timeout=2)
    assert all(part in cause for part in (workers[0].address, link.address, "reach each other"))


@pytest.mark.slow
def test_of_two_workers_that_lose_each_other_one_is_kept(workers, caplog):
    with OneWay(workers[1].port) as link:
        link.open.release()
        flags = {"shares": "0,1,1", "max_memory": "1k", "timeout": 2}  # the root holds nothing
        with engine_on([workers[0].address, link.address], **flags) as engine:
            link._sockets[3].shutdown(socket.SHUT_RDWR)  # the second connection: the peer's
            open_mesh = engine._source._open_mesh
            engine._source._open_mesh = lambda: (link.open.release(), open_mesh())[1]
            assert list(reply(engine)) == lone_reply()
            assert nodes(engine) in ({workers[0].address}, {link.address})
    assert caplog.messages[0].endswith("lost their link")  # their addresses are not to blame
