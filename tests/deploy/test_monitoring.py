"""The alerts and the dashboards' files. test_compose.py runs the panels against a live run."""

import json
import re
import sys

import yaml

from tests.support.tools import ROOT, program, run

PROMETHEUS = ROOT / "deploy/prometheus"


def test_the_config_is_valid_and_the_alerts_pass_their_cases():
    run(program("promtool"), "check", "config", "prometheus.yml", cwd=PROMETHEUS)
    run(program("promtool"), "test", "rules", "alerts.test.yml", cwd=PROMETHEUS)


def test_every_alert_has_a_case_that_fires_and_an_entry_in_the_runbook():
    (group,) = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    cases = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    alerts = [rule for rule in group["rules"] if "alert" in rule]
    assert {rule["alert"] for rule in alerts} == {
        c["alertname"] for c in checks if "exp_alerts" in c
    }
    for rule in alerts:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        headings = re.findall(r"^## (.*)", (ROOT / page).read_text(), re.M)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_committed_dashboards_are_the_generated_ones(tmp_path):
    run(sys.executable, ROOT / "deploy/grafana/generate.py", tmp_path)
    run("diff", "-r", tmp_path, ROOT / "deploy/grafana/dashboards")
    titles = {json.loads(path.read_text())["title"] for path in tmp_path.iterdir()}
    assert titles == {"rollmesh: is it learning?", "rollmesh: where does the time go?"}
