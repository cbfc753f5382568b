"""What an operator deploys and watches: limits, TLS, logs, spans, and the files in configs/."""

import datetime
import ipaddress
import json
import logging
import re
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from kvgrove.errors import StartError
from kvgrove.gateway.insight.metrics import Metrics
from kvgrove.server.tls import tls_options
from kvgrove.settings import SETTING_FIELDS, Settings, load_settings, variable_name
from kvgrove.system import child_process, logs, machine
from tests.serving import ADMIN_KEY, PATIENCE_SECONDS, launch

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
SECRET = "xylophone"
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


def make_certificate(folder, password=None):
    """It signs itself, and so serves as authority, server and client."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    pem, cipher = serialization.Encoding.PEM, serialization.NoEncryption()
    cipher = serialization.BestAvailableEncryption(password) if password else cipher
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, cipher)
    )
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """What a server with mutual TLS, JSON logs and a collector left behind."""
    folder, seen = tmp_path_factory.mktemp("operations"), {"spans": [], "exported": b""}

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            seen["exported"] += (body := self.rfile.read(int(self.headers["content-length"])))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                seen["spans"] += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    collector = HTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    cert, key = make_certificate(folder)
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert]
    flags += ["--ssl-cert-reqs", 2, "--log-format", "json", "--disk-cache-gb", 0.01]
    flags += ["--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"]
    context = ssl.create_default_context(cafile=cert)
    with launch(tiny_model, folder, *flags) as server:
        url = server.wait_for_log(r"Ready at (https://[\d.:]+)/v1")[1]
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/live", verify=context)
        context.load_cert_chain(cert, key)
        with httpx.Client(base_url=url, verify=context, timeout=PATIENCE_SECONDS) as http:
            admin = {"authorization": f"Bearer {ADMIN_KEY}"}
            made = http.post("/admin/tenants", json={"name": "acme"}, headers=admin).json()
            http.headers["authorization"] = f"Bearer {made['api_key']}"
            body = {"model": str(tiny_model), "prompt": SECRET, "max_tokens": 3, "user": SECRET}
            headers = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01", "x-session-id": SECRET}
            seen["reply"] = http.post("/v1/completions", json=body, headers=headers)
            http.post("/v1/completions", json={**body, "model": SECRET})
            for path in (f"/v1/sessions/{SECRET}", f"/{SECRET}?{SECRET}", "/health"):
                http.get(path)
            while "kvgrove_cache_cached_tokens{" not in seen.get("metrics", ""):
                seen["metrics"] = http.get("/metrics", headers=admin).raise_for_status().text
    collector.shutdown()
    collector.server_close()
    return {**seen, "log": server.log()}


def test_json_logs_have_a_line_for_each_call_and_none_of_its_text(run):
    lines = [json.loads(line) for line in run["log"].splitlines()]
    calls = [line for line in lines if line["logger"] == "kvgrove.requests"]
    assert [call["status"] for call in calls] == [201, 200, 404, 200, 404]
    assert calls[1]["request_id"] == run["reply"].headers["x-request-id"]
    assert calls[1]["prompt_tokens"] == run["reply"].json()["usage"]["prompt_tokens"]
    assert (calls[1]["tenant"], calls[1]["outcome"]) == ("acme", "completed")
    assert SECRET not in run["log"]


def test_spans_join_the_clients_trace(run):
    spans = {span.name: span for span in run["spans"] if span.trace_id.hex() == TRACE_ID}
    whole = spans.pop("POST /v1/completions")
    assert list(spans) == ["prepare", "queue", "prefill", "output"]
    assert {span.parent_span_id for span in spans.values()} == {whole.span_id}
    assert whole.start_time_unix_nano < spans["output"].end_time_unix_nano
    assert spans["output"].end_time_unix_nano <= whole.end_time_unix_nano
    assert SECRET.encode() not in run["exported"]


@pytest.mark.parametrize("formatter", [logs._Text(), logs._Json()])
def test_an_error_in_a_request_is_logged_without_its_message(formatter):
    with pytest.raises(KeyError) as caught:
        {}[SECRET]
    failure = {"msg": "failed", "levelname": "ERROR", "name": "x", "exc_info": (0, caught.value, 0)}
    text = formatter.format(logging.makeLogRecord(failure | logs.request_fields("req_1")))
    assert ("req_1" in text, "KeyError" in text, SECRET in text) == (True, True, False)
    assert SECRET in formatter.format(logging.makeLogRecord(failure))


def test_tls_files_that_cannot_work_are_named(tmp_path):
    cert, key = make_certificate(tmp_path, b"password")
    for given, problem in [
        ({"ssl_keyfile": key}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": cert, "ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ssl_certfile": tmp_path / "none"}, "Cannot read .*none .--ssl-certfile"),
        ({"ssl_certfile": cert}, "and its private key"),
        ({"ssl_certfile": cert, "ssl_keyfile": key}, "encrypted"),
    ]:
        with pytest.raises(StartError, match=problem):
            tls_options(Settings(**given))


CGROUPS = {
    "v2, limited by a parent": {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
        "sys/fs/cgroup/pod/memory.max": "9000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 2000\nfile 5000\n",
    },
    "v1, in a container that sees only its own": {
        "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
        "sys/fs/cgroup/memory/memory.stat": "total_cache 5000\ntotal_rss 2000\n",
    },
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_cores_and_memory_follow_the_cgroup(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(machine, "visible_cores", lambda: 64)
    assert machine.usable_cores(tmp_path) == 64
    for name, text in CGROUPS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.usable_cores(tmp_path), machine.available_bytes(tmp_path)) == (3, 7000)


def test_a_worker_gets_the_quotas_threads_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(child_process, "visible_cores", lambda: 64)
    monkeypatch.setattr(child_process, "usable_cores", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert child_process.child_environment()["OMP_NUM_THREADS"] == "5"
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert child_process.child_environment()["OMP_NUM_THREADS"] == "3"


def dashboard_queries():
    panels = json.loads((CONFIGS / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [each.replace("$__rate_interval", "5m").replace("$instance", ".*") for each in queries]


def test_the_dashboard_and_alerts_name_only_series_that_are_exported(run):
    (group,) = yaml.safe_load((CONFIGS / "alerts.yml").read_text())["groups"]
    samples = [s for each in text_string_to_metric_families(run["metrics"]) for s in each.samples]
    assert "kvgrove_ray_info" not in {s.name for s in samples}
    on_ray = Metrics(ray_deployment="blue").registry
    assert on_ray.get_sample_value("kvgrove_ray_info", {"ray_deployment": "blue"}) == 1
    samples += [s for each in on_ray.collect() for s in each.samples]
    for query in [*dashboard_queries(), *(rule["expr"] for rule in group["rules"][1:])]:
        selectors = re.findall(r"(kvgrove_\w+)(\{.*?\})?", query)
        assert selectors, query
        grouped = {name for by in re.findall(r"by \((.*?)\)", query) for name in by.split(", ")}
        for name, matchers in selectors:
            wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers)).items()
            found = [s.labels for s in samples if s.name == name and wanted <= s.labels.items()]
            assert found, query
            joined = {"instance", "ray_deployment", *found[0]}
            assert name == "kvgrove_ray_info" or grouped <= joined, query


def test_the_dashboard_adds_up_the_figures_of_shared_workers_once_for_each_deployment():
    of_workers = r"kvgrove_(num_|tier_|spec_|forward_|replica|cache_(?!miss_|lost_))"
    queries = [each for each in dashboard_queries() if re.search(of_workers, each)]
    assert queries
    for query in queries:
        assert query.count("sum") == query.count("or max by (ray_deployment") > 0, query


@pytest.mark.acceptance
def test_promtool_accepts_the_queries_and_sees_an_alert_fire(tmp_path):
    if not (promtool := shutil.which("promtool")):
        pytest.skip("NOT CHECKED: promtool is not on PATH (it comes with Prometheus)")
    rules = [{"record": f"q{i}", "expr": each} for i, each in enumerate(dashboard_queries())]
    (tmp_path / "panels.yml").write_text(yaml.dump({"groups": [{"name": "x", "rules": rules}]}))
    alerts, name = str(CONFIGS / "alerts.yml"), "KvgroveRequestsFail"
    series = [
        {"series": f'kvgrove_requests_total{{instance="{where}",outcome="{how}"}}', "values": steps}
        for where, failures in (("a", "0+5x20"), ("b", "0+0x20"))
        for how, steps in (("failed", failures), ("completed", "0+100x20"))
    ]
    fired = {
        "exp_labels": {"instance": "a", "severity": "critical"},
        "exp_annotations": {"summary": "Over 1% of the admitted requests of a fail."},
    }
    expected = [{"eval_time": "15m", "alertname": name, "exp_alerts": [fired]}]
    case = {"interval": "1m", "input_series": series, "alert_rule_test": expected}
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [alerts], "tests": [case]}))
    subprocess.run([promtool, "check", "rules", alerts, tmp_path / "panels.yml"], check=True)
    subprocess.run([promtool, "test", "rules", tmp_path / "test.yml"], check=True)


@pytest.mark.acceptance
def test_promtool_counts_shared_workers_once_and_a_gateways_own_beside_them(tmp_path):
    if not (promtool := shutil.which("promtool")):
        pytest.skip("NOT CHECKED: promtool is not on PATH (it comes with Prometheus)")
    (query,) = (each for each in dashboard_queries() if "num_requests_running" in each)
    running = {"a": 1, "b": 1, "c": 10, "d": 100, "e": 100}
    values = {f'kvgrove_num_requests_running{{instance="{k}"}}': n for k, n in running.items()}
    for instance, name in {"a": "blue", "b": "blue", "c": "green"}.items():
        values[f'kvgrove_ray_info{{instance="{instance}",ray_deployment="{name}"}}'] = 1
    series = [{"series": name, "values": f"{value}+0x2"} for name, value in values.items()]
    check = {"expr": query, "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": 211}]}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.dump({"tests": [case]}))
    subprocess.run([promtool, "test", "rules", tmp_path / "test.yml"], check=True)


def test_the_container_files_set_only_variables_that_the_server_takes():
    _, pods = yaml.safe_load_all((CONFIGS / "kubernetes.yaml").read_text())
    (container,) = pods["spec"]["template"]["spec"]["containers"]
    compose = yaml.safe_load((CONFIGS / "compose.yaml").read_text())
    known = {variable_name(each.name) for each in SETTING_FIELDS}
    known |= {"KVGROVE_ADMIN_KEY", "KVGROVE_MASTER_KEY", "PGPASSWORD"}
    for variables in (
        dict(re.findall(r"(KVGROVE_\w+)=(\S+)", (ROOT / "Dockerfile").read_text())),
        compose["services"]["kvgrove"]["environment"],
        {each["name"]: each["value"] for each in container["env"]},
    ):
        assert set(variables) <= known
        assert load_settings({}, variables).sources
