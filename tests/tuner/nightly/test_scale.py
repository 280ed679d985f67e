"""Several workers, in processes and on a real Ray cluster."""

import os
import signal
import socket
import threading

import pytest

from gemmtune.db import best_config, measurements
from gemmtune.db.connection import Database
from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.workers import pool
from gemmtune.tuner.workers.process_link import ProcessLink
from tests.db.conftest import PASSWORD
from tests.samples import ROOT
from tests.tuner.nightly.conftest import JOB
from tests.tuner.scripted import InlineLink
from tests.tuner.workers.test_supervisor import wait_until

NODE = {"num_cpus": 0, "num_gpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
HEAD = NODE | {"include_dashboard": False}
MANY = JOB.replace('["128x1024", "256x1024"]', str([f"{64 * count}x1024" for count in range(1, 9)]))


def workers_by_shape(site):
    found = {}
    for stage, n, pid in map(str.split, site.worker().logged("calls")):
        if stage == "screen":
            found.setdefault(n, set()).add(pid)
    return found


def test_two_workers_share_the_shapes_and_one_postgresql(site, postgresql):
    site.write(f'db = "{postgresql}"\n' + MANY)
    worker = site.worker()
    assert len(site.nightly([ProcessLink(worker, worker.environment) for _ in range(2)]).published) == 8
    shares = workers_by_shape(site).values()
    assert {len(pids) for pids in shares} == {1}
    assert len(set.union(*shares)) == 2
    assert best_config(1, 64, 1024, postgresql).time_us


def test_nothing_that_a_run_prints_or_writes_shows_the_password(site, postgresql, scripted_command, capfd):
    site.write(JOB.replace('csv = "table.csv"', 'report = "report.html"').replace('"128x1024", ', ""))
    assert scripted_command("--db", postgresql, "--dry-run") == 0
    with pytest.raises(InputError, match="is empty"):  # The dry run made no table.
        Database(postgresql)
    assert scripted_command("--db", postgresql.replace("+psycopg", "")) == 0
    written = [path.read_text() for path in site.folder.iterdir()]
    assert scripted_command("--db", postgresql.replace("tuner:", "other:")) == 2
    assert "other:***@127.0.0.1" in site.summary()["errors"][0]
    assert scripted_command(postgresql) == 2  # --db was forgotten.
    assert (site.folder / "report.html").exists()
    assert PASSWORD not in "".join([*written, str(site.summary()), *capfd.readouterr()])


def test_a_lost_workers_shape_goes_to_another(site):
    site.write(MANY)
    (site.folder / "lost").mkdir()
    (site.folder / "lost" / "no more starts").touch()
    lost, good = site.worker(), site.worker()
    lost.folder = site.folder / "lost"
    assert len(site.nightly([ProcessLink(lost, lost.environment), InlineLink(good)]).published) == 8
    summary = site.nightly([ProcessLink(lost, site.worker(driver="2").environment)])
    assert summary.status == "failure"
    assert "no worker is left" in summary.errors[0]


def test_a_device_is_tuned_in_the_environment_that_most_of_its_kind_have(site):
    with pool.supervised([InlineLink(site.worker(driver)) for driver in "122"]) as worker_pools:
        assert [(environment.driver, len(worker_pool)) for environment, worker_pool in worker_pools.items()] == [
            ("2", 2)
        ]


@pytest.fixture
def ray(tmp_path, monkeypatch):
    """Kept to loopback."""
    # Ray's head asks cloud metadata services where it runs, even with statistics off, unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    offline = {"HOME": tmp_path, "RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
    for name, value in offline.items():
        monkeypatch.setenv(name, str(value))
    # Ray's client server forks while gRPC's threads run, and gRPC's fork handlers then crash some of its children.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return pytest.importorskip("ray")


@pytest.fixture
def cluster(ray):
    """Two nodes on loopback that each claim one GPU."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args=HEAD)
    try:
        cluster.add_node(**NODE)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_a_ray_cluster_carries_on_through_a_crash_and_a_dead_node(site, cluster, caplog):
    from gemmtune.tuner.workers import ray_link

    site.write(MANY)
    worker = site.worker(faults={320: "segfault once"})

    def kill_a_node():
        try:
            wait_until(lambda: len(workers_by_shape(site)) >= 2)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=True)
        finally:
            hold.unlink()

    (hold := site.folder / "hold").touch()  # Keeps both workers in their first shape until then.
    on_sigterm = signal.getsignal(signal.SIGTERM)
    killer = threading.Thread(target=kill_a_node)
    killer.start()
    summary = site.nightly(ray_link.connect(cluster.address, worker))
    killer.join()
    assert (summary.status, len(summary.published)) == ("success", 8)
    assert worker.logged("spent")
    assert "A worker is lost" in caplog.text
    assert signal.getsignal(signal.SIGTERM) is on_sigterm
    assert measurements(site.db).failure.isna().all()

    site.write(f'ray = "{cluster.address}"\n' + JOB)  # Now real kernels, on the node that is left.
    assert (site.command(), len(site.summary()["published"])) == (0, 2)


@pytest.mark.slow
def test_ray_client_reaches_a_cluster_from_outside(site, ray):
    from ray.cluster_utils import Cluster

    from gemmtune.tuner.workers import ray_link

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster = Cluster(initialize_head=True, head_node_args={**HEAD, "ray_client_server_port": port})
    try:
        wait_until(lambda: is_listening(port))
        summary = site.nightly(ray_link.connect(f"ray://127.0.0.1:{port}", site.worker(faults={128: "segfault once"})))
    finally:
        ray.shutdown()
        cluster.shutdown()
    assert (summary.status, len(summary.published), bool(site.worker().logged("spent"))) == ("success", 2, True)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def other_version(*arguments, **options):
    from ray._private.utils import check_version_info

    check_version_info({"ray_version": "2.0.0", "python_version": "3.11.0"}, "here")


def not_a_node(*arguments, **options):
    raise ConnectionError("Failed to connect to Ray cluster") from RuntimeError("No node info found")


def crashed_server(*arguments, **options):
    raise ConnectionAbortedError(
        "Initialization failure from server:\nRuntimeError: Starting Ray client server failed."
    )


@pytest.mark.parametrize(
    ("init", "advice"),
    [
        (other_version, "Ray: 2.0.0"),
        (not_a_node, "use ray://HOST:10001"),
        (crashed_server, "GRPC_ENABLE_FORK_SUPPORT=0"),
    ],
)
def test_a_ray_cluster_that_cannot_be_joined_gets_one_line(site, ray, monkeypatch, capsys, init, advice):
    monkeypatch.setattr(ray, "init", init)
    with socket.create_server(("127.0.0.1", 0)) as head:
        site.write(f'ray = "127.0.0.1:{head.getsockname()[1]}"\n' + JOB)
        assert site.command() == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert advice in line


def test_a_ray_cluster_that_is_down_gets_one_line_and_a_summary(site, ray, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.write(f'ray = "127.0.0.1:{closed.getsockname()[1]}"\n' + JOB)
        assert (site.command(), site.summary()["status"]) == (2, "failure")
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot reach a Ray cluster" in line
    assert "refused" in line
