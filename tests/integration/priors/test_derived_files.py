"""A damaged derived file is rebuilt or done without, and a prior never blocks the next scan."""

import pytest

from agent.operations.admin_commands import retry_studies
from agent.operations.retention import purge_expired
from cadcore.analysis import scan
from tests.support.simulation.derived_files import damage_file
from tests.support.simulation.pixels import describe_findings, make_tiny_series

PURGE_AT_ONCE = {"storage": {"keep_days": 0}}


@pytest.fixture(autouse=True)
def use_off_centre_patches(monkeypatch):
    """A tiny series has its nodules at its edge, so no patch is centred on one."""

    def find_containing_patch(patches, position):
        return next((patch for patch in patches if patch.grid.contains(position)), None)

    monkeypatch.setattr(scan, "find_nearest_patch", find_containing_patch)


def damage_files(node, images, pattern, damage="truncate"):
    """Damage the study's artifacts and cached stages that match `pattern`, and return their paths."""
    file_store, study_uid = node.context.file_store, images[0].StudyInstanceUID
    paths = [
        *file_store.get_artifact_directory(study_uid).glob(pattern),
        *file_store.get_cache_directory(study_uid).glob(pattern),
    ]
    assert paths
    for path in paths:
        damage_file(path, damage)
    return paths


def analyze_and_purge(node, images):
    node.start(**PURGE_AT_ONCE).analyze(images)
    node.advance(1)
    purge_expired(node.context)
    assert node.get_study(images).purged_at


@pytest.mark.parametrize("damage", ["truncate", "garble", "delete"])
def test_damaged_files_of_stored_prior_are_rebuilt(fast_node, damage):
    fast_node.start().analyze(prior := make_tiny_series(6, days_ago=365))
    directory = fast_node.context.file_store.get_artifact_directory(prior[0].StudyInstanceUID)
    contents = {path: path.read_bytes() for path in directory.glob("[lp]*.json")}
    damage_files(fast_node, prior, "*.json", damage)
    assert fast_node.analyze(make_tiny_series(10)).lung_rads == "4B"
    assert {path: path.read_bytes() for path in contents} == contents


def test_damaged_files_of_current_scan_are_rebuilt(fast_node):
    findings = fast_node.start().analyze(images := make_tiny_series(10))
    paths = damage_files(fast_node, images, "*.json", "empty")
    retry_studies(fast_node.context, [images[0].StudyInstanceUID], "it")
    assert describe_findings(fast_node.wait_for_findings(images)) == describe_findings(findings)
    assert all(path.stat().st_size for path in paths)


@pytest.mark.parametrize(
    ("pattern", "expected_change"),
    [("lung-map-*", "uncertain"), ("patch-*", "uncertain"), ("search-*", "growing")],
)
def test_damaged_file_of_purged_prior_is_done_without(fast_node, pattern, expected_change):
    analyze_and_purge(fast_node, prior := make_tiny_series(6, days_ago=365))
    damage_files(fast_node, prior, pattern)
    fast_node.restart(pacs={"roles": ["sender", "destination"]})
    findings = fast_node.analyze(images := make_tiny_series(10))
    assert [nodule.change for nodule in findings.nodules] == [expected_change]
    assert fast_node.get_results(images)


def test_purged_scan_with_damaged_patch_is_retrieved_again(fast_node):
    fast_node.pacs.add(images := make_tiny_series(10))
    analyze_and_purge(fast_node, images)
    (path,) = damage_files(fast_node, images, "patch-*", "empty")
    retry_studies(fast_node.restart().context, [images[0].StudyInstanceUID], "it")
    assert fast_node.wait_for_findings(images).lung_rads == "4A"
    assert path.stat().st_size


def test_purged_scan_that_cannot_be_rebuilt_fails_and_keeps_its_result(fast_node):
    analyze_and_purge(fast_node, images := make_tiny_series(10))
    damage_files(fast_node, images, "patch-*")
    retry_studies(fast_node.context, [images[0].StudyInstanceUID], "it")
    assert fast_node.wait_for_findings(images).lung_rads == "4A"
    study = fast_node.get_study(images)
    assert study.state == "failed"
    assert "is damaged" in study.get_job("analysis").error


def test_oversized_prior_is_left_out_with_its_cause(fast_node):
    fast_node.pacs.add(make_tiny_series(6, days_ago=365, is_oversized=True))
    findings = fast_node.start().analyze(images := make_tiny_series(10))
    assert [nodule.change for nodule in findings.nodules] == ["uncertain"]
    assert findings.priors[0].unusable.values == {"cause": "the analysis killed its worker"}
    assert fast_node.get_results(images)


@pytest.mark.parametrize("oversized_days_ago", [200, 700])
def test_oversized_prior_leaves_other_prior_in_use(fast_node, oversized_days_ago):
    fast_node.pacs.add(make_tiny_series(6, days_ago=oversized_days_ago, is_oversized=True))
    fast_node.pacs.add(usable_prior := make_tiny_series(6, days_ago=365))
    findings = fast_node.start().analyze(make_tiny_series(10))
    used_uids = [prior.study_uid for prior in findings.priors if not prior.unusable]
    assert (len(findings.priors), used_uids) == (2, [usable_prior[0].StudyInstanceUID])


@pytest.mark.parametrize("kill_count", [1, 2, 3, 4])
def test_transient_worker_kills_cost_no_prior(fast_node, kill_count):
    fast_node.start().analyze(prior := make_tiny_series(6, days_ago=365))
    fast_node.pacs.add(prior)
    fast_node.worker_kill_count = kill_count
    assert fast_node.analyze(make_tiny_series(10)).lung_rads == "4B"
