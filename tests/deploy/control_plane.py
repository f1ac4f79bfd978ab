"""A real etcd, API server, scheduler and controller manager on loopback, with made-up nodes."""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from rollpool.cli.child import free_port
from tests.support import conda
from tests.support.certificates import make_certificates
from tests.support.processes import Process

CHART = Path(__file__).parents[2] / "deploy" / "chart"
NAMESPACE = "rl"
PACKAGES = {"helm": "kubernetes-helm", "etcd": "etcd", "kube-apiserver": "kubernetes-server"}
# Not the node controller, which would taint nodes that have no kubelet.
CONTROLLERS = "deployment,replicaset,statefulset,garbagecollector,persistentvolume-binder"
GLOBAL = {"namespaces", "nodes", "persistentvolumes", "clusterroles", "clusterrolebindings"}


class ControlPlane:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        with ThreadPoolExecutor() as threads:
            self._helm, etcd, apiserver = threads.map(conda.program, PACKAGES, PACKAGES.values())
        self._tls, token, port = make_certificates(folder), secrets.token_hex(16), free_port()
        self._url = f"https://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self._url,
            verify=ssl.create_default_context(cafile=self._tls.tls_ca),
            headers={"authorization": f"Bearer {token}"},
            timeout=60,
            trust_env=False,
        )
        stack.enter_context(self.http)
        self._admin = self.kubeconfig(folder / "admin.json", token)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        (folder / "signing.pem").write_bytes(_signing_key())

        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            etcd,
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        )
        self.apiserver = self._start(
            apiserver,
            f"--etcd-servers={clients}",
            f"--secure-port={port}",
            f"--tls-cert-file={self._tls.tls_cert}",
            f"--tls-private-key-file={self._tls.tls_key}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={folder}/signing.pem",
            f"--service-account-signing-key-file={folder}/signing.pem",
            f"--service-account-issuer={self._url}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--authorization-mode=RBAC",
            "--watch-cache=false",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        self.apiserver.wait_until(self._ready)
        common = f"--kubeconfig={self._admin}", "--leader-elect=false", "--secure-port=0"
        self._start(apiserver.with_name("kube-scheduler"), *common)
        controllers = apiserver.with_name("kube-controller-manager")
        volumes = f"--flex-volume-plugin-dir={folder}"
        self._start(controllers, *common, volumes, f"--controllers={CONTROLLERS}")
        strictest = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("Namespace", {"name": NAMESPACE, "labels": strictest})

    def kubeconfig(self, path, token):
        cluster = {"server": self._url, "certificate-authority": str(self._tls.tls_ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return path

    def helm(self, *arguments, values=None):
        command = [self._helm, *arguments, "--namespace", NAMESPACE, "--kubeconfig", self._admin]
        homes = {f"HELM_{each}_HOME": str(self.folder) for each in ("CACHE", "CONFIG", "DATA")}
        done = subprocess.run(
            command + ["--values=-"] * (values is not None),
            input=json.dumps(values),
            env={**os.environ, **homes},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def call(self, method, path, body=None, *, version="v1", **params):
        """`path` starts with a resource's plural, as in "pods/NAME/status"."""
        scope = "" if path.partition("/")[0] in GLOBAL else f"namespaces/{NAMESPACE}/"
        url = f"/{'api' if version == 'v1' else 'apis'}/{version}/{scope}{path}"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"content-type": kind}
        response = self.http.request(method, url, json=body, params=params, headers=headers)
        if response.is_error:
            raise httpx.HTTPStatusError(response.text, request=response.request, response=response)
        return response.json()

    def create(self, kind, metadata, **fields):
        return self.submit({"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields})

    def submit(self, manifest, **params):
        plural = manifest["kind"].lower().replace("policy", "policie") + "s"
        version = manifest["apiVersion"]
        return self.call(
            "POST", plural, manifest, version=version, fieldValidation="Strict", **params
        )

    def pods(self, selector=""):
        listed = self.call("GET", "pods", labelSelector=selector)["items"]
        return {pod["metadata"]["name"]: pod for pod in listed}

    def add_node(self, name, labels, gpus):
        room = {"cpu": "64", "memory": "512Gi", "pods": "32", "nvidia.com/gpu": str(gpus)}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **labels}}
        self.create("Node", metadata, status={"capacity": room, "allocatable": room})

    def restart_apiserver(self):
        self.apiserver.kill()
        self.apiserver.start()
        self.apiserver.wait_until(self._ready)

    def _ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def _start(self, program, *flags):
        process = Process(program.name, [program, *flags], self.folder / f"{program.name}.log")
        process.start()
        self._stack.callback(process.stop)
        self._stack.callback(process.kill)
        return process


def _signing_key():
    return rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
