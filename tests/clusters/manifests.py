"""The Kubernetes manifests, as kustomize builds them."""

import functools
import subprocess

import yaml

from tests.support import CHECKOUT

OVERLAYS = CHECKOUT / "k8s" / "overlays"
JOBS = sorted(str(path.relative_to(OVERLAYS)) for path in OVERLAYS.glob("[cg]pu/*"))


@functools.cache
def _text(overlay):
    return subprocess.check_output(["kubectl", "kustomize", OVERLAYS / overlay], text=True)


def build(overlay):
    return list(yaml.safe_load_all(_text(overlay)))


def only(overlay, kind):
    (found,) = (resource for resource in build(overlay) if resource["kind"] == kind)
    return found


def pod_templates(overlay):
    """By the part that each plays."""
    if overlay == "services":
        kinds = {"mlflow": "Deployment", "database": "StatefulSet"}
        return {part: only(overlay, kind)["spec"]["template"] for part, kind in kinds.items()}
    job = only(overlay, "RayJob")["spec"]
    return {
        "submitter": job["submitterPodTemplate"],
        "head": job["rayClusterSpec"]["headGroupSpec"]["template"],
        "worker": job["rayClusterSpec"]["workerGroupSpecs"][0]["template"],
    }


def container(overlay, part):
    (found,) = pod_templates(overlay)[part]["spec"]["containers"]
    return found
