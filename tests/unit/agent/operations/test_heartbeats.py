"""Which periodic tasks stop the watchdog notifications, and the format of the heartbeat file."""

import json

from agent.runtime.heartbeats import FILE_NAME, HeartbeatRegistry, read_heartbeats


def test_heartbeats_do_not_count_failing_task_as_hung():
    heartbeats = HeartbeatRegistry()
    heartbeat = heartbeats.register("intake", 60)
    heartbeat.succeeded_at -= 3600
    heartbeat.record_failure("the database does not respond")
    assert heartbeats.is_responsive


def test_heartbeats_count_task_without_progress_as_hung():
    heartbeats = HeartbeatRegistry()
    heartbeats.register("intake", 60).alive_at -= 3600
    assert not heartbeats.is_responsive


def test_heartbeat_file_keeps_its_stored_keys(tmp_path):
    heartbeats = HeartbeatRegistry()
    heartbeat = heartbeats.register("intake", 60)
    heartbeat.record_progress("study 1")
    heartbeats.write(tmp_path)
    (record,) = json.loads((tmp_path / FILE_NAME).read_bytes())
    assert record.keys() == {"name", "patience", "alive_at", "well_at", "doing", "error"}
    assert read_heartbeats(tmp_path) == [heartbeat]
