"""Analysis on a Dask cluster."""

from contextlib import closing

import pytest

from agent.config import AnalysisConfig
from agent.demo.archive import LOOPBACK
from agent.pipeline.analysis import workers
from tests.support.fault_injection import (
    KILL_MARKER_NAME,
    kill_on_first_measurement,
    run_fault_task,
)
from tests.support.peers.tls import create_certificates
from tests.support.scenarios import analyze_annotated_study


def test_journey_dask_worker_killed_during_analysis_loses_nothing(
    live_node, dask_cluster, postgres, monkeypatch
):
    monkeypatch.setattr(workers, "run_task", kill_on_first_measurement)
    live_node.start(
        analysis={"scheduler": dask_cluster.scheduler_address},
        database_url=postgres.create_database(),
    )
    images = analyze_annotated_study(live_node)
    assert (live_node.context.file_store.root / KILL_MARKER_NAME).exists()
    assert len(live_node.wait_for_findings(images).nodules) == 1
    assert len(live_node.get_results(images)) == 1


def test_dask_worker_analyzes_over_tls(live_node, tmp_path):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    tls_settings = create_certificates(tmp_path)
    key_files = {
        f"tls_{role}_{kind}": str(tmp_path / name)
        for role in ("client", "scheduler", "worker")
        for kind, name in (("cert", "node.pem"), ("key", "node.key"))
    }
    security = distributed.Security(
        require_encryption=True, tls_ca_file=str(tmp_path / "ca.pem"), **key_files
    )
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        security=security,
        protocol="tls://",
    )
    live_node.resources.enter_context(cluster)
    assert cluster.scheduler_address.startswith("tls://")
    live_node.start(
        analysis={"scheduler": cluster.scheduler_address, "scheduler_tls": tls_settings}
    )
    images = analyze_annotated_study(live_node)
    assert len(live_node.wait_for_findings(images).nodules) == 1


def test_dask_worker_is_restarted_after_a_hung_task(dask_cluster, monkeypatch):
    monkeypatch.setattr(workers, "run_task", run_fault_task)
    settings = AnalysisConfig(scheduler=dask_cluster.scheduler_address, timeout_seconds=120)
    with (
        closing(workers.Worker(settings)) as worker,
        closing(workers.Worker(settings.model_copy(update={"timeout_seconds": 1}))) as hung_worker,
    ):
        first_process_id = worker.run("get_pid")
        with pytest.raises(workers.WorkerError, match="took over 1 s"):
            hung_worker.run("hang")
        with dask_cluster.get_client() as client:
            client.wait_for_workers(1, 120)
        assert worker.run("get_pid") != first_process_id
