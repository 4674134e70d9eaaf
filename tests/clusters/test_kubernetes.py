"""The manifests against a real API server. test_two_hosts.py runs their entrypoints."""

import gzip
import json
import os
import shlex
import shutil
import string
import time
from contextlib import closing
from importlib import metadata

import pytest
from packaging.version import Version

from strumamba_dist.cli.overrides import job_from
from strumamba_dist.train.config import FaultConfig
from tests.clusters import manifests
from tests.clusters.hosts import Host, require
from tests.support import CHECKOUT, finish, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")

OVERLAYS = [*manifests.JOBS, "services"]


@pytest.fixture(scope="module")
def apply(real_data, tmp_path_factory):
    """Has the server judge resources without storing them. Gives the exit status and output."""
    require("etcd", "kube-apiserver", "openssl")
    with closing(Host("workstation", tmp_path_factory.mktemp("kubernetes"))) as host:

        def kubectl(*arguments):
            server = ("--server=https://127.0.0.1:6443", "--certificate-authority=apiserver.crt")
            return finish(host.start("kubectl", *server, "--token=token", *arguments))

        def send(resources, *options):
            # Not as a List, which kubectl would validate itself.
            (host.home / "sent.json").write_text("\n".join(map(json.dumps, resources)))
            strictly = ("--server-side", "--validate=strict", "--warnings-as-errors")
            return kubectl("apply", *strictly, *options, "--filename=sent.json")

        (host.home / "tokens").write_text("token,tester,1,system:masters\n")
        host.run("openssl", "genrsa", "-out", "accounts.key", "2048")
        host.serve("etcd", "etcd", "--unsafe-no-fsync")
        host.serve(
            *("server", "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=."),
            *("--endpoint-reconciler-type=none", "--token-auth-file=tokens"),
            *("--service-account-issuer=tests", "--service-account-key-file=accounts.key"),
            "--service-account-signing-key-file=accounts.key",
        )
        host.wait_for("server", 6443)
        wait_until(lambda: time.sleep(0.5) or kubectl("get", "--raw=/readyz")[0] == 0)
        definition = gzip.decompress((real_data / "ray.io_rayjobs.yaml.gz").read_bytes())
        (host.home / "rayjobs.yaml").write_bytes(definition)
        for status, output in (
            kubectl("apply", "--server-side", "--filename=rayjobs.yaml"),
            send(manifests.build("services")),
        ):
            assert status == 0, output
        wait_until(lambda: time.sleep(0.5) or kubectl("get", "rayjobs")[0] == 0)
        yield lambda resources: send(resources, "--dry-run=server")


def pods(overlay):
    """What the operator and the controllers would make. Only a pod meets admission control."""
    templates = manifests.pod_templates(overlay)
    if "database" in templates:  # a StatefulSet adds its claims
        claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
        templates["database"]["spec"]["volumes"] = [claim]
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template["metadata"] | {"name": name, "namespace": "strumamba"},
            "spec": template["spec"],
        }
        for name, template in templates.items()
    ]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_server_accepts_the_overlay_and_its_pods(apply, overlay):
    resources = manifests.build(overlay) + pods(overlay)
    status, output = apply(resources)
    assert status == 0, output
    assert output.count("serverside-applied") == len(resources)


def test_server_refuses_mistakes(apply):
    misspelt = manifests.only("gpu/pretrain", "RayJob")
    misspelt["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicass"] = 2
    as_root, _, unequal = pods("gpu/pretrain")
    as_root["spec"]["securityContext"]["runAsUser"] = 0
    unequal["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"] = 1
    for resource, cause in (
        (misspelt, "replicass"),
        (as_root, "violates PodSecurity"),
        (unequal, "nvidia.com/gpu"),
    ):
        status, output = apply([resource])
        assert status != 0 and cause in output, output


@pytest.mark.parametrize("overlay", manifests.JOBS)
def test_entrypoint_fits_its_settings_and_its_pods(overlay):
    job, settings = manifests.only(overlay, "RayJob")["spec"], manifests.only(overlay, "ConfigMap")
    words = shlex.split(string.Template(job["entrypoint"]).substitute(settings["data"]))
    wrapper, _, _, script, *arguments = words
    assert os.access(CHECKOUT / wrapper, os.X_OK) and (CHECKOUT / script).is_file()
    for part in manifests.pod_templates(overlay):
        source = manifests.container(overlay, part)["envFrom"][0]
        assert source["configMapRef"]["name"] == settings["metadata"]["name"]
    cluster = job["rayClusterSpec"]
    assert (
        Version(cluster["rayVersion"]).release[:2] == Version(metadata.version("ray")).release[:2]
    )

    commands = {"launch/pretrain.py": "pretrain", "launch/finetune.py": "finetune"}
    if script in commands:
        config = job_from(commands[script], arguments[0], arguments[1:])
        limits = manifests.container(overlay, "worker")["resources"]["limits"]
        replicas = cluster["workerGroupSpecs"][0]["replicas"]
        assert config.workers == replicas * limits.get("nvidia.com/gpu", 1)
        assert (config.device == "cuda") == ("nvidia.com/gpu" in limits)
        assert config.out.startswith("s3://")


def test_pods_outlast_the_save():
    lingers = manifests.container("gpu/pretrain", "worker")["lifecycle"]["preStop"]["exec"]
    for part in ("head", "worker"):
        pod = manifests.pod_templates("gpu/pretrain")[part]["spec"]
        assert FaultConfig().grace < int(lingers["command"][1])
        assert int(lingers["command"][1]) < pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_nothing_is_exposed_and_no_secret_is_written_down(overlay):
    text = json.dumps(manifests.build(overlay))
    for word in (
        '"Secret"',
        "NodePort",
        "LoadBalancer",
        "hostPort",
        "hostNetwork",
        "enableIngress",
    ):
        assert word not in text
    assert "Ingress" not in {resource["kind"] for resource in manifests.build(overlay)}


def test_network_policy_lets_only_the_needed_pods_in():
    def part(selector):
        return selector.get("matchLabels", {}).get("app.kubernetes.io/component", "any")

    policies = [r["spec"] for r in manifests.build("services") if r["kind"] == "NetworkPolicy"]
    assert any(
        policy["podSelector"] == {} and "Ingress" in policy["policyTypes"] for policy in policies
    )
    job, server, database = (
        part({"matchLabels": manifests.pod_templates(overlay)[name]["metadata"]["labels"]})
        for overlay, name in (
            ("cpu/shard", "head"),
            ("services", "mlflow"),
            ("services", "database"),
        )
    )
    assert {
        (part(peer["podSelector"]), part(policy["podSelector"]))
        for policy in policies
        for rule in policy.get("ingress", [])
        for peer in rule["from"]
    } == {(job, job), ("kuberay-operator", job), (job, server), (server, database)}


def test_stop_hook_is_content_when_no_job_runs(tmp_path):
    require()
    with closing(Host("head", tmp_path)) as host:
        assert host.run(CHECKOUT / "k8s/driver", "stop") == ""
        assert finish(host.start(CHECKOUT / "k8s/driver", "run", "sh", "-c", "exit 7"))[0] == 7
        assert host.run(CHECKOUT / "k8s/driver", "stop") == ""
