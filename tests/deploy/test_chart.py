"""What the chart renders. `test_kubernetes.py` gives it to a real API server."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import attrs
import pytest
import yaml

from kvcached.config import load_config
from kvcached.config.schema import TABLES
from kvcached.endpoint import Endpoint
from kvcached.services.runtime.process import start_seconds, stop_seconds
from kvcached.transports.rdma.options import Options
from tests.cluster.helpers import chain, join
from tests.deploy.tools import CHART, EVERYTHING, from_conda, output


class Release:
    def __init__(self, *options):
        helm = from_conda("helm", "kubernetes-helm")
        text = output(helm, "template", "kv", CHART, "--namespace=ns", *options).stdout
        self.objects = {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text)}
        self.template = self.objects["DaemonSet", "kv"]["spec"]["template"]
        self.pod = self.template["spec"]
        (self.container,) = self.pod["containers"]
        self.toml = self.objects["ConfigMap", "kv"]["data"]["cognitora.toml"]

    def config(self, folder):
        (folder / "config.toml").write_text(self.toml)
        return load_config(folder / "config.toml")


@pytest.mark.parametrize("options", [(), ("--values", EVERYTHING)], ids=["defaults", "everything"])
def test_it_lints_and_the_daemon_finds_what_its_config_names(options, tmp_path, caplog):
    output(from_conda("helm", "kubernetes-helm"), "lint", "--strict", CHART, *options)
    release = Release(*options)
    config, container = release.config(tmp_path), release.container
    assert not caplog.text
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert set(mounts) == {volume["name"] for volume in release.pod["volumes"]}
    kv, owned = tomllib.loads(release.toml)["kv"], release.pod["initContainers"][0]["command"][2:]
    for key in ("uds", "ssd_dir", "index_dir", "ram_path"):
        assert any(map(Path(kv[key]).is_relative_to, owned)), key
    assert set(owned) <= set(mounts.values()) - {"/etcd"}
    assert any(map(config.security.key_file.is_relative_to, mounts.values()))
    assert config.security.require_mtls == bool(options)
    listeners = config.kv.listen, config.kv.quic_listen, config.kv.admin_listen
    assert [port["containerPort"] for port in container["ports"]] == [at.port for at in listeners]
    domain = "example.internal" if options else "cluster.local"
    assert config.cluster.peers[-1] == (f"kv-peers.ns.svc.{domain}.", config.kv.quic_listen.port)
    service = release.objects["Service", "kv-peers"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= release.template["metadata"]["labels"].items()
    assert container["resources"]["requests"]["memory"] == ("2Gi" if options else "5Gi")
    assert container["image"].endswith(version("cgn-kvcached"))


def test_every_value_has_its_effect(tmp_path):
    given = yaml.safe_load(EVERYTHING.read_text())
    release = Release("--values", EVERYTHING, "--set=podMonitor.enabled=true")
    config, pod, container = release.config(tmp_path), release.pod, release.container
    assert (config.kv.transport, config.kv.quic_listen) == ("rdma", Endpoint("::", 7191))
    assert Options.read(config.kv.plugins["rdma"]).gid_index == 3
    assert config.cluster.name == given["config"]["cluster"]["name"]
    assert config.cluster.peers[0].host == "elsewhere"
    assert container["resources"]["limits"] == {"cpu": 4, "rdma/shared": 2}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert container["securityContext"]["allowPrivilegeEscalation"] is True
    assert container["securityContext"]["readOnlyRootFilesystem"] is False
    assert pod["securityContext"]["supplementalGroups"] == [44]
    assert (container["env"][1:], container["envFrom"]) == (
        given["extraEnv"],
        given["extraEnvFrom"],
    )
    assert pod["volumes"][-2:] == given["extraVolumes"]
    metadata = release.template["metadata"]
    assert given["podAnnotations"].items() <= metadata["annotations"].items()
    assert (given["podLabels"] | given["commonLabels"]).items() <= metadata["labels"].items()
    janitor = release.objects["DaemonSet", "kv-janitor"]["spec"]["template"]["spec"]
    for each in (pod, janitor):
        assert each["affinity"] == given["affinity"]
        assert [t["key"] for t in each["tolerations"]][:2] == ["dedicated", "nvidia.com/gpu"]
    peers, grpc, metrics = release.objects["NetworkPolicy", "kv"]["spec"]["ingress"]
    networks = [source["ipBlock"]["cidr"] for source in peers["from"][1:]]
    assert networks == ["10.0.0.0/8", "192.0.2.7/32", "fd00::7/128"]
    assert grpc["from"] == peers["from"] + given["networkPolicy"]["grpcFrom"]
    assert [rule["ports"][0]["port"] for rule in (peers, grpc, metrics)] == [7191, 7090, 9191]
    monitor = release.objects["PodMonitor", "kv"]["spec"]
    assert metadata["labels"][monitor["jobLabel"]] == "kvcached"
    assert monitor["podMetricsEndpoints"][0]["port"] == container["ports"][2]["name"]


def test_values_from_the_command_line(tmp_path):
    changes = "config.kv.ram_gib=0.5,config.kv.transport=tcp,hostNetwork=true,joinPeers=false"
    release = Release("--set", changes, "--set=arenaDir=")
    config = release.config(tmp_path)
    assert (config.kv.ram_gib, config.kv.ram_path, config.cluster.peers) == (0.5, None, ())
    assert (release.pod["hostNetwork"], release.pod["dnsPolicy"]) == (
        True,
        "ClusterFirstWithHostNet",
    )
    assert release.container["ports"][1]["protocol"] == "TCP"
    assert ("DaemonSet", "kv-janitor") not in release.objects


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("afinity.a=b", "afinity"),
        ("config.kv.ram_gb=8", "ram_gb"),
        ("config.kv.ram_gib=8Gi", "ram_gib"),
        ("config.cluster.node_id=all", "node_id"),
        ("config.kv.admin_listen=127.0.0.1:9091", "could not reach"),
        ("tlsSecret=a,config.security.require_mtls=false", "remove one"),
        ("hostNetwork=true,networkPolicy.enabled=true", "does not cover"),
        ("updateStrategy.rollingUpdate.maxSurge=1", "two daemons"),
    ],
)
def test_a_mistake_is_refused_by_name(change, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Release("--set", change)


def test_the_values_schema_has_every_value_and_every_key_of_the_config():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert schema.keys() == values.keys() | {"enabled", "global"}
    for table, kind in TABLES.items():
        # These two would have to differ from node to node.
        keys = attrs.fields_dict(kind).keys() - {"node_id", "quic_advertise"}
        assert schema["config"]["properties"][table]["properties"].keys() == keys


def test_the_janitor_keeps_the_arena_through_an_upgrade_and_removes_it_at_the_end(
    make_daemon, tmp_path
):
    janitor = Release().objects["DaemonSet", "kv-janitor"]["spec"]["template"]["spec"]
    *command, _ = (part.replace("$$", "$") for part in janitor["containers"][0]["command"])
    daemon = make_daemon(ram_path=tmp_path / "arena", ram_gib=1 / 256)
    files, janitors = sorted(tmp_path.iterdir()), []
    try:
        for _ in range(2):
            janitors.append(
                subprocess.Popen([*command, tmp_path / "arena"], stdout=subprocess.PIPE)
            )
            assert janitors[-1].stdout.readline().startswith(b"watching")
        daemon.stop()
        for process, left in zip(janitors, (files, []), strict=True):
            process.terminate()
            process.communicate(timeout=60)
            assert (process.returncode, sorted(tmp_path.iterdir())) == (0, left)
    finally:
        for process in janitors:
            process.terminate()
    assert len(files) == 2


def test_a_pod_drains_when_its_node_goes_and_not_for_an_upgrade(make_daemon, tmp_path):
    release, arena = Release(), tmp_path / "arena"
    janitor = release.objects["DaemonSet", "kv-janitor"]["spec"]["template"]["spec"]
    *watch, _ = (part.replace("$$", "$") for part in janitor["containers"][0]["command"])
    *pre_stop, path = release.container["lifecycle"]["preStop"]["exec"]["command"]
    assert path == "/arena/arena"
    nodes = [make_daemon(start=False, ram_path=arena), make_daemon(start=False)]
    leaving, staying = join(nodes)
    data = chain("pre-stop").put(leaving)
    programs = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "CGN_CONFIG": str(nodes[0].config_path), "PATH": programs}
    with subprocess.Popen([*watch, arena], stdout=subprocess.PIPE) as watching:
        try:
            assert watching.stdout.readline().startswith(b"watching")
            subprocess.run([*pre_stop, arena], env=env, check=True)
            assert not any(staying.locate(data.digests))
        finally:
            watching.terminate()
        subprocess.run([*pre_stop, arena], env=env, check=True)
        assert all(staying.locate(data.digests))
        nodes[0].stop()


def test_the_limits_on_a_start_and_a_stop_grow_with_ram():
    release = Release("--set=config.kv.ram_gib=500")
    probe = release.container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= start_seconds(500 << 30)
    assert release.pod["terminationGracePeriodSeconds"] == stop_seconds(500 << 30) + 10 + 65
    undrained = Release("--set=config.kv.ram_gib=500,drainSeconds=0")
    assert undrained.pod["terminationGracePeriodSeconds"] == stop_seconds(500 << 30) + 10
    assert "lifecycle" not in undrained.container
    chosen = Release("--set=terminationGracePeriodSeconds=7")
    assert chosen.pod["terminationGracePeriodSeconds"] == 7
