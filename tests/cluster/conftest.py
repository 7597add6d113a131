import logging
import os
from unittest import mock

import pytest
from support import PATIENCE

WORKERS = 2


@pytest.fixture(scope="module")
def cluster():
    """Worker processes on loopback. With a GPU, they share it.

    Their sockets come and go, so they must not outlast a module: other tests count descriptors.
    """
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    timeouts = {
        # Otherwise a worker is given up if it happens to be restarting 15 s after an earlier death.
        "distributed.deploy.lost-worker-timeout": "1h",
        # A fetch from a worker that has just been killed takes this long to fail.
        "distributed.comm.timeouts.connect": "10s",
    }
    with (
        mock.patch.dict(os.environ),  # Dask sets variables for its workers in this process
        pytest.importorskip("dask").config.set(timeouts),
        distributed.LocalCluster(
            n_workers=WORKERS, threads_per_worker=1, silence_logs=logging.CRITICAL, **options
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    """The test runs in a folder of its own, which is not the workers'."""
    monkeypatch.chdir(tmp_path)

    def races():
        from gapless._native import Sim

        return Sim.take_races()

    with cluster.get_client() as client:
        client.wait_for_workers(WORKERS, timeout=PATIENCE)
        yield client
        assert set(client.run(races).values()) == {""}
        assert not [name for name in cluster.scheduler.worker_plugins if "gapless" in name]
