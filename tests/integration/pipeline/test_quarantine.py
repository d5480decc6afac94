"""An acknowledged instance is quarantined only for a fault of its own study."""

import errno

import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from agent.dicom import header
from agent.pipeline.intake import indexing
from tests.support.simulation.pixels import make_tiny_series


def test_corrupt_row_of_simultaneous_study_does_not_quarantine(fast_node):
    fast_node.start().analyze(make_tiny_series(PatientID="CORRUPT"))
    with fast_node.context.database.write(run_hooks=False) as session:
        session.execute(text("UPDATE studies SET prior_search = 'damaged'"))
    assert fast_node.analyze(make_tiny_series(10, PatientID="NORMAL")).lung_rads == "4A"
    assert not fast_node.context.file_store.quarantine.exists()


@pytest.mark.parametrize(
    ("module", "function_name", "error"),
    [
        (header, "read_to_pixels", OSError(errno.EIO, "Input/output error")),
        (header, "read_to_pixels", MemoryError()),
        (indexing, "update_study_metadata", OperationalError(None, None, ConnectionError())),
        (indexing, "update_study_metadata", OSError(errno.ENOSPC, "No space left on device")),
        (indexing, "update_study_metadata", MemoryError()),
    ],
)
def test_instance_stays_in_inbox_during_fault_of_node(
    fast_node, monkeypatch, module, function_name, error
):
    def raise_error(*_):
        raise error

    fast_node.start().send(*(images := make_tiny_series(10)))
    with monkeypatch.context() as patch:
        patch.setattr(module, function_name, raise_error)
        # After a restart, the headers are read from the files.
        fast_node.restart().advance(10)
        assert len(fast_node.inbox.list_backlog()) == len(images)
    assert fast_node.wait_for_findings(images).lung_rads == "4A"
