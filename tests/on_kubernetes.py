"""What the tests on the rig's Kubernetes share. They run side by side, so each touches only its own objects."""

import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import yaml
from harness import until

from launcher.executors.kubernetes.submission import RESULTS_LABEL, results_label


def kubectl(*arguments, admin=False, body=None):
    config = ["--kubeconfig", os.environ["RIG_KUBE_ADMIN"]] if admin else []
    text = None if body is None else json.dumps(body)
    done = subprocess.run(["kubectl", *config, *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Namespace:
    """The volume has the same path in the pods as here, so that tests can read what the runs write."""

    def __init__(self, project):
        self._project, self.volume = project, os.environ["RIG_KUBE_VOLUME"]
        self.dir = Path(self.volume, uuid.uuid4().hex[:12])
        self.dir.mkdir()
        self.results = self.dir / "runs"
        self.image = os.environ["RIG_KUBE_IMAGE"]
        self.on = ("cluster=kube", f"job.container={self.image}", f"results_dir={self.dir.name}/runs")
        self._ours = f"--selector={RESULTS_LABEL}={results_label(str(self.results))}"
        self.configure()

    def configure(self, **keys):
        section = {"executor": "kubernetes", "volumes": {"shared": self.volume}, **keys}
        self._project.write("conf/cluster/kube.yaml", yaml.safe_dump(section))

    def objects(self, kind):
        return json.loads(kubectl("get", kind, self._ours, "--output=json"))["items"]

    def running_pods(self, count):
        """Wait until just so many run, and name them in order. The kubelet tells of a start or an end only later."""
        names = []

        def are_so_many():
            names[:] = (pod["metadata"]["name"] for pod in self.objects("pods") if pod["status"]["phase"] == "Running")
            return len(names) == count

        until(are_so_many)
        return sorted(names)

    def close(self):
        kubectl("delete", "jobs", self._ours, "--wait=false")
        shutil.rmtree(self.dir, ignore_errors=True)
