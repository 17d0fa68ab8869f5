"""The chart and the example on a real API server and its controllers. No pod runs."""

import contextlib
import json
import secrets
import ssl
import subprocess

import httpx
import pytest
import yaml

from kvcached.transports.pki import init_pki
from tests.cluster.etcd_server import EtcdServer
from tests.deploy.tools import CHART, EVERYTHING, ROOT, from_conda, output
from tests.support import free_port, wait_until

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

_PATIENCE_SECONDS = 180


class Cluster:
    """On loopback. Its programs get this kubeconfig and an empty environment, so no other."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._env = {"HOME": str(folder)}
        self._kubeconfig = f"--kubeconfig={folder / 'kubeconfig'}"
        self._programs = from_conda("kube-apiserver", "kubernetes-server").parent
        port, token = free_port(), secrets.token_hex(16)
        url, key = f"https://localhost:{port}", folder / "accounts.key"
        init_pki(folder)
        output("openssl", "genrsa", "-out", key, "2048")
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        server = {"server": url, "certificate-authority": str(folder / "ca.crt")}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        self._start(
            "kube-apiserver",
            f"--etcd-servers={stack.enter_context(EtcdServer()).url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={folder / 'leaf.crt'}",
            f"--tls-private-key-file={folder / 'leaf.key'}",
            f"--token-auth-file={folder / 'tokens'}",
            f"--service-account-issuer={url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=192.0.2.0/24",
            # With no kubelet, a node would stay tainted as not ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        self.api = stack.enter_context(
            httpx.Client(
                base_url=url,
                headers={"authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=folder / "ca.crt"),
                params={"fieldValidation": "Strict"},
                trust_env=False,
                timeout=60,
            )
        )
        wait_until(self._is_ready, "the API server", _PATIENCE_SECONDS)
        self._start(
            "kube-controller-manager",
            self._kubeconfig,
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=daemonset,deployment,replicaset,serviceaccount,garbagecollector",
        )

    def helm(self, *arguments):
        helm = from_conda("helm", "kubernetes-helm")
        return output(helm, self._kubeconfig, *arguments, env=self._env)

    def create(self, path, manifest):
        reply = self.api.post(path, json=manifest)
        assert reply.is_success and "warning" not in reply.headers, (reply.text, reply.headers)

    def pods(self, name):
        """Those that are not being deleted."""
        selector = {"labelSelector": f"app.kubernetes.io/name={name}"}
        found = self.api.get("/api/v1/pods", params=selector).raise_for_status().json()["items"]
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def _start(self, program, *options):
        with (self._folder / f"{program}.log").open("wb") as log:
            command = [self._programs / program, *options]
            self._process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        self._stack.enter_context(self._process)
        self._stack.callback(self._process.kill)

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "kube-apiserver.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("kubernetes"), stack)
        for name, key in (("gpu", "nvidia.com/gpu"), ("reserved", "dedicated")):
            taints = [{"key": key, "value": "present", "effect": "NoSchedule"}]
            cluster.create(
                "/api/v1/nodes", {"metadata": {"name": name}, "spec": {"taints": taints}}
            )
        yield cluster


def nodes_with(cluster, name):
    """A DaemonSet ties each pod to its node by an affinity, which needs no scheduler."""
    nodes = set()
    for pod in cluster.pods(name):
        (required,) = pod["spec"]["affinity"]["nodeAffinity"].values()
        nodes.update(required["nodeSelectorTerms"][0]["matchFields"][0]["values"])
    return nodes


def test_install_upgrade_and_uninstall(cluster):
    def expect(nodes):
        for name in ("kvcached", "kvcached-janitor"):
            wait_until(lambda n=name: nodes_with(cluster, n) == nodes, name, _PATIENCE_SECONDS)

    release = "kv", CHART, "--namespace=cache"
    assert not cluster.helm("install", *release, "--create-namespace").stderr
    expect({"gpu"})
    assert not cluster.helm("upgrade", *release, "--values", EVERYTHING).stderr
    expect({"gpu", "reserved"})
    assert not cluster.helm("upgrade", *release, "--set=hostNetwork=true").stderr
    expect({"gpu"})
    cluster.helm("uninstall", "kv", "--namespace=cache")
    expect(set())


def test_the_example_engine_gets_the_charts_socket(cluster):
    deployment, service = yaml.safe_load_all((ROOT / "deploy/kubernetes/vllm.yaml").read_text())
    cluster.create("/apis/apps/v1/namespaces/default/deployments", deployment)
    cluster.create("/api/v1/namespaces/default/services", service)
    pod = wait_until(lambda: cluster.pods("vllm"), "the engine", _PATIENCE_SECONDS)[0]["spec"]
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert pod["volumes"][0]["hostPath"]["path"] == values["socketDir"]
    assert pod["securityContext"]["supplementalGroups"] == [values["group"]]
    assert json.loads(pod["containers"][0]["args"][1])["kv_connector"] == "KvcachedConnector"
