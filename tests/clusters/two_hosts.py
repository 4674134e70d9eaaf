"""A workstation that serves S3 and MLflow, and two bare machines that `ray up` makes a cluster."""

import itertools
import json
import shlex
import shutil
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config

from tests.clusters import manifests
from tests.clusters.hosts import ADDRESSES, HOME, PATH, Host, require
from tests.support import CHECKOUT, wait_until

BUCKET = "bucket"
S3_SECRET, URL_PASSWORD, DATABASE_PASSWORD = "s3-secret-3f9a", "url-secret-77c1", "db-secret-b20e"
CLUSTER_FILE = "launch/on-premises.yaml"

_S3_PORT = 9000
_S3_ACCESS = {
    "AWS_ENDPOINT_URL": f"http://{ADDRESSES['workstation']}:{_S3_PORT}",
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": S3_SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
}
_PYTHON = f"python{sysconfig.get_python_version()}"
_VENV = f"{HOME}/strumamba/venv"
# Where a machine has the package, once the cluster file has installed it.
INSTALLED = f"{_VENV}/lib/{_PYTHON}/site-packages/strumamba_dist"


class Site:
    def __init__(self, folder, stack):
        require("sshd", "ssh", "ssh-keygen", "rsync", "kubectl", "postgres")
        self._folder, self._stack, self._numbers = folder, stack, itertools.count()
        self.workstation = self._host("workstation")
        self.workstation.make_bridge()
        self._serve_mlflow()
        s3_server = ("-m", "moto.server", "--host=0.0.0.0", f"--port={_S3_PORT}")
        self.workstation.serve("s3", sys.executable, *s3_server)
        self._prepare_checkout()
        self.head, self.worker = self._machine("head"), self._machine("worker")
        self.workstation.run("ray", "up", "--yes", "--disable-usage-stats", CLUSTER_FILE)
        self.workstation.serve("dashboard", "ray", "dashboard", CLUSTER_FILE)
        for name, port in {"s3": _S3_PORT, "mlflow": 5000, "dashboard": 8265}.items():
            self.workstation.wait_for(name, port)
        with self.s3() as s3:
            s3.create_bucket(Bucket=BUCKET)
        self._wait_for_worker()

    def replace_worker(self):
        """Cut its power, and bring up a new host from its image. Ray is not started on it."""
        lost = self.worker
        lost.cut_power()
        self.worker = self._machine("worker", image=lost.home)

    def _machine(self, name, image=None):
        """One CPU, an sshd and access to S3. It has the package's dependencies, but not it."""
        host = self._host(name)
        host.plug_into(self.workstation)
        variables = _S3_ACCESS | {
            "PATH": f"{Path(sys.base_prefix, 'bin')}:/usr/bin:/bin",
            "PIP_NO_INDEX": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "GPU": 0}',
            "RAY_worker_niceness": "0",
            # Ray takes a minute to give up on a silent node.
            "RAY_health_check_timeout_ms": "3000",
        }
        exports = [f"export {key}={shlex.quote(value)}\n" for key, value in variables.items()]
        (host.home / ".bashrc").write_text("".join(exports))
        _lend_dependencies(host)
        if image:
            no_cache = shutil.ignore_patterns(".cache", "host_key*")
            shutil.rmtree(host.home / "strumamba")
            shutil.copytree(image, host.home, symlinks=True, ignore=no_cache, dirs_exist_ok=True)
        shutil.copy(self.workstation.home / ".ssh/strumamba.pub", host.home / "authorized")
        host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "host_key")
        options = (f"HostKey={HOME}/host_key", "AuthorizedKeysFile=authorized", "StrictModes=no")
        sshd = (shutil.which("sshd", path=PATH), "-De", "-f", "/dev/null")
        host.serve("sshd", *sshd, *(f"-o{option}" for option in options))
        host.wait_for("sshd", 22)
        return host

    def submit(self, script, *arguments):
        return self.workstation.start("ray", "submit", CLUSTER_FILE, script, "--", *arguments)

    def submit_job(self, command, **variables):
        """`ray job submit`, through a shell that expands the variables as KubeRay's does."""
        submit = "ray job submit --address http://127.0.0.1:8265 --working-dir . --"
        return self.workstation.start("bash", "-c", f"{submit} {command}", **variables)

    def on_head(self, *command):
        """Start a command in the head's own shell."""
        return self.head.start("bash", "-c", f"source ~/.bashrc; {shlex.join(command)}")

    @contextmanager
    def s3(self):
        client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{_S3_PORT}",
            region_name="us-east-1",
            aws_access_key_id="tester",
            aws_secret_access_key=S3_SECRET,
            config=Config(proxies={}),
        )
        with self.workstation.network():
            yield client

    def upload(self, folder, prefix):
        with self.s3() as s3:
            for file in filter(Path.is_file, folder.rglob("*")):
                key = f"{prefix}/{file.relative_to(folder)}"
                s3.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def keys(self, prefix):
        with self.s3() as s3:
            found = s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
        return [entry["Key"] for entry in found]

    def read(self, key):
        with self.s3() as s3:
            return s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def result(self, prefix):
        return json.loads(self.read(f"{prefix}/result.json"))

    def _host(self, name):
        host = Host(name, self._folder / f"{next(self._numbers)}-{name}")
        self._stack.callback(host.close)
        return host

    def _serve_mlflow(self):
        """The Kubernetes manifest's own command, on PostgreSQL."""
        host, server = self.workstation, manifests.container("services", "mlflow")
        database = _variables(manifests.container("services", "database"))
        host.outside("/tmp/password").write_text(database["POSTGRES_PASSWORD"])
        # PostgreSQL refuses to run as root.
        as_user = ("unshare", "--map-user=999", "--map-group=999")
        login = ("--username", database["POSTGRES_USER"], "--pwfile=/tmp/password")
        host.run(*as_user, "initdb", "--no-sync", "--auth=scram-sha-256", *login, "/tmp/database")
        with host.outside("/tmp/database/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet scram-sha-256\n")
        create = f"echo 'create database {database['POSTGRES_DB']}' | \"$@\" --single"
        host.run("sh", "-c", f"{create} -F -D /tmp/database postgres", "sh", *as_user, "postgres")
        host.serve("postgres", *as_user, "postgres", "-F", "-D/tmp/database", "-h*", "-k/tmp")
        host.wait_for("postgres", 5432)
        volume = f"={server['volumeMounts'][0]['mountPath']}"
        command = [word.replace(volume, "=/tmp/artifacts") for word in server["command"]]
        host.serve("mlflow", *command, cwd="/tmp", **_variables(server))

    def _prepare_checkout(self):
        """What the user does: build the wheel, make a key, fill in the cluster file's capitals."""
        host = self.workstation
        for name in ("launch", "k8s"):
            shutil.copytree(CHECKOUT / name, host.home / name)
        host.run("hatchling", "build", "-t", "wheel", "-d", f"{HOME}/dist", cwd=CHECKOUT)
        (host.home / ".gitignore").write_text(".ray\n.ssh\ndist\n")
        (host.home / ".ssh").mkdir()
        host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ".ssh/strumamba")
        text = (CHECKOUT / CLUSTER_FILE).read_text()
        for blank, value in {
            "HEAD_ADDRESS": ADDRESSES["head"],
            "WORKER_ADDRESS": ADDRESSES["worker"],
            "SSH_USER": "root",
            "MLFLOW_URL": f"http://tester:{URL_PASSWORD}@mlflow:5000",
        }.items():
            text = text.replace(blank, value)
        (host.home / CLUSTER_FILE).write_text(text)

    def _wait_for_worker(self):
        try:
            wait_until(self.worker.outside("/tmp/ray/ray_current_cluster").exists)
        except AssertionError as error:
            for log in self.head.outside("/tmp/ray").glob("session_2*/logs/monitor.*"):
                error.add_note(log.read_text()[-4000:])
            raise


def _variables(container):
    return {entry["name"]: entry.get("value", DATABASE_PASSWORD) for entry in container["env"]}


def _lend_dependencies(host):
    """There is no package index here, so the machine's environment starts with links to ours."""
    lent = host.outside("/tmp/dependencies")
    lent.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "strumamba" not in entry.name:
            (lent / entry.name).symlink_to(entry)
    packages = host.outside(INSTALLED).parent
    packages.mkdir(parents=True)
    (packages / "lent.pth").write_text("/tmp/dependencies\n")
    ray = host.outside(f"{_VENV}/bin/ray")
    ray.parent.mkdir()
    ray.write_text(f"#!{_VENV}/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
    ray.chmod(0o755)
