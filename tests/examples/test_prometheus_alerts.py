"""The example's alerts, as promtool evaluates them on what a relay's metrics really say."""

import json
import shutil
import subprocess
from collections import defaultdict
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.desk import URL, Desk
from tests.support.examples import EXAMPLES
from tests.support.queue import sweep
from tests.support.relay import flow

pytestmark = pytest.mark.slow
FOLDER = EXAMPLES / "production"


def promtool(*arguments):
    if not (program := shutil.which("promtool")):
        pytest.skip("promtool is not on PATH. On Debian: apt-get install prometheus")
    ended = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


class Prometheus:
    """Scrapes two relays on one store, once a minute."""

    def __init__(self, desk, folder):
        self.desk, self.file = desk, folder / "test.json"
        self.series, self.minutes, self.checks = defaultdict(dict), 0, []

    def after(self, minutes, *firing):
        """Just these alerts are firing by then."""
        for _ in range(minutes):
            self.desk.advance(60)
            sweep(self.desk.queue)
            for family in text_string_to_metric_families(self.desk.ops.metrics().decode()):
                for name, labels, value, *_ in family.samples:
                    text = "".join(f'{label}="{each}",' for label, each in labels.items())
                    for relay in "ab":
                        self.series[f'{name}{{{text}instance="{relay}"}}'][self.minutes] = value
            self.minutes += 1
        wanted = [{"labels": f'{{alertname="Sluicegate{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        self.checks += [{"expr": query, "eval_time": f"{self.minutes - 1}m", "exp_samples": wanted}]

    def judge(self):
        series = [
            {
                "series": name,
                "values": " ".join(str(at.get(n, "stale")) for n in range(self.minutes)),
            }
            for name, at in self.series.items()
        ]
        test = {"interval": "1m", "input_series": series, "promql_expr_test": self.checks}
        self.file.write_text(json.dumps({"rule_files": [f"{FOLDER}/alerts.yml"], "tests": [test]}))
        promtool("test", "rules", self.file)


@pytest.fixture
def watched(tmp_path):
    with ExitStack() as stack:

        def make(top="", limit="1/minute", more=""):
            text = f"{top}\n{flow('f', URL, limit, more)}"
            desk = Desk(stack, tmp_path, f"sqlite:///{tmp_path}/store.db", text, serve=True)
            return desk, Prometheus(desk, tmp_path)

        yield make


def test_the_configuration_is_valid(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / "read.token").write_text("secret")
    promtool("check", "config", tmp_path / "prometheus.yml")


def test_a_healthy_backlog_fires_nothing(watched):
    desk, prometheus = watched()
    desk.put(60)
    for _ in range(15):
        desk.release(1)
        prometheus.after(1)
    prometheus.judge()


@pytest.mark.parametrize("scrapes_before", [0, 3])
def test_a_death_fires_though_nothing_is_kept(watched, scrapes_before):
    desk, prometheus = watched('keep = "0s"')
    if scrapes_before:
        prometheus.after(scrapes_before)
    desk.put(1)
    desk.release(1, "dead", status=400)
    prometheus.after(2, "MessagesDying")
    prometheus.after(20)
    prometheus.judge()


def test_a_dead_message_fires_until_it_is_dealt_with(watched):
    desk, prometheus = watched()
    desk.put(1)
    desk.release(1, "dead", status=400)
    prometheus.after(20, "DeadMessages")
    desk.ops.purge("f", "dead")
    prometheus.after(1)
    prometheus.judge()


@pytest.mark.parametrize("how", ["by command", "from the file"])
def test_a_backlog_left_in_an_uninstalled_flow_fires(watched, how):
    desk, prometheus = watched()
    desk.put(3)
    if how == "by command":
        desk.ops.uninstall("f")
    else:
        desk.queue.sync([], keep=3600)
        desk.ops.config = desk.config.model_copy(update={"flows": {}})
    prometheus.after(7, "UninstalledBacklog")
    desk.ops.purge("f")
    prometheus.after(7)
    prometheus.judge()


def test_a_backlog_that_cannot_clear_in_time_fires_before_it_expires_and_after(watched):
    desk, prometheus = watched(limit="1/h", more='expire_after = "30m"')
    desk.put(3)
    desk.release(1)
    prometheus.after(12, "BacklogWillExpire")
    prometheus.after(8, "BacklogWillExpire", "MessagesExpiring")
    prometheus.after(12, "MessagesExpired")
    prometheus.judge()
