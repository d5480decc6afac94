"""The systemd units and the Prometheus alert rules, checked by their own tools."""

import json
import re
import subprocess

import pytest

from tests.support.environment import ROOT, find_program

ALERT_RULES = ROOT / "conf" / "alerts.yml"


@pytest.fixture(params=["perinode.service", "perinode-worker.service"])
def unit_path(request, tmp_path):
    """A copy of a unit whose programs exist on this machine."""
    content = (ROOT / "systemd" / request.param).read_text()
    (tmp_path / request.param).write_text(re.sub(r"/opt/perinode/bin/\w+", "/bin/true", content))
    return tmp_path / request.param


def run_systemd_analyze(*arguments):
    program = find_program("systemd-analyze", "systemd")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def test_systemd_unit_is_valid(unit_path):
    result = run_systemd_analyze("verify", unit_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_systemd_unit_is_hardened(unit_path):
    result = run_systemd_analyze("security", "--offline=true", unit_path)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", result.stdout)[1]) < 2.5


def run_promtool(*arguments):
    return subprocess.run([find_program("promtool", "Prometheus"), *arguments]).returncode


def test_alert_rules_are_valid():
    assert run_promtool("check", "rules", ALERT_RULES) == 0


def test_alert_rules_fire_for_stalled_task(tmp_path):
    labels = {"kind": "loop", "subject": "intake", "remedy": "Restart"}
    selector = ",".join(f'{name}="{value}"' for name, value in labels.items())
    alert = {
        "exp_labels": labels | {"severity": "critical"},
        "exp_annotations": {"summary": "loop: intake. Restart."},
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": f"perinode_alarm_seconds{{{selector}}}", "values": "0+60x9"}],
        "alert_rule_test": [
            {"eval_time": "6m", "alertname": name, "exp_alerts": alerts}
            for name, alerts in (("PerinodeStuck", [alert]), ("PerinodeNeedsAttention", []))
        ],
    }
    test_path = tmp_path / "test.yml"
    test_path.write_text(json.dumps({"rule_files": [str(ALERT_RULES)], "tests": [case]}))
    assert run_promtool("test", "rules", test_path) == 0
