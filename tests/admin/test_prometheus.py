"""The metrics, the alert rules and the dashboard against a real Prometheus."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import httpx

from tests.support import free_port, wait_until

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"


def promtool(*arguments, text=None):
    done = subprocess.run(
        ["promtool", *arguments], input=text, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_metrics(used):
    text = httpx.get(f"http://{used.admin_listen}/metrics", trust_env=False).text
    promtool("check", "metrics", text=text)


def test_each_alert_fires_for_its_cause_and_not_for_a_healthy_node():
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_every_query_of_the_dashboard_and_every_metric_of_the_alerts_has_data(used, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [
            {"job_name": "kvcached", "static_configs": [{"targets": [used.admin_listen]}]}
        ],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [
        re.sub(r"\$\w+", ".*", target["expr"].replace("$__rate_interval", "1m"))
        for panel in panels
        for target in panel["targets"]
    ]
    queries += re.findall(r"cgn_kvcached_\w+(?:\{.*?\})?", (MONITORING / "alerts.yml").read_text())
    queries.append('ALERTS{alertname="KvcachedFallback", name="buffered"}')

    def has_data(query):
        with contextlib.suppress(httpx.ConnectError):
            reply = http.get("/api/v1/query", params={"query": query})
            assert reply.status_code in (200, 503), reply.text
            return reply.is_success and reply.json()["data"]["result"]

    command = ["prometheus", f"--web.listen-address={address}", "--storage.tsdb.path=data"]
    with (
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as http,
        subprocess.Popen([*command, "--config.file=prometheus.yml"], cwd=tmp_path) as prometheus,
    ):
        try:
            for query in queries:
                wait_until(lambda query=query: has_data(query), query)
        finally:
            prometheus.kill()
