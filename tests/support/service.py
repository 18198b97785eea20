"""A real `runner serve` over TLS, and a client with the habits of TAO's notebooks."""

import contextlib
import io
import json
import re
import shutil
import subprocess
import tarfile

import machines
import psutil
import requests
import safetensors.torch
import tiny_data
import trustme
from harness import LAB, ROOT, wait_for

from runner.config import imports

KEYS = {"first": "the-first-users-key", "second": "the/second-users-key"}


class Service:
    """It offers `detect`, shrunk and with weights of its own, and the tests' raw loop as `points`."""

    def __init__(self, lab):
        self.lab, self.port = lab, machines.free_port()
        detect = shutil.copytree(ROOT / "experiments/detect", lab.folder / "experiments/detect")
        with imports.on_path([detect]):
            safetensors.torch.save_file(__import__("resnet").ResNet18(0).state_dict(), detect / "start.safetensors")
        config = re.sub("hf://[^']*", str(detect / "start.safetensors"), (detect / "config.yaml").read_text())
        (detect / "config.yaml").write_text(config.replace("[240, 320]", "[48, 64]"))
        points = shutil.copytree(LAB, lab.folder / "experiments/points")
        shutil.copy(points / "raw.yaml", points / "config.yaml")
        lab.write("users", "".join(f"{name} {key}\n" for name, key in KEYS.items()))
        (authority := trustme.CA()).cert_pem.write_to_path(lab.folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(lab.folder / "tls.pem")
        self.url, self.ca = f"https://127.0.0.1:{self.port}/tao", str(lab.folder / "ca.pem")

    def start(self, *options, env=None):
        tls = ["--tls-cert=tls.pem", "--tls-key=tls.pem", "--prefix=tao/", "--users=users", "--max-upload=1"]
        variables = {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "offline", "HF_HUB_OFFLINE": "1"} | (env or {})
        self.process = self.lab.start("serve", f"--port={self.port}", "--workers=2", *tls, *options, env=variables)
        wait_for(lambda: "Serving" in self.process.output() or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.output()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        for process in self.lab.processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # it went with its parent
                process.kill()

    def client(self, name="first"):
        return Client(self, KEYS[name])


class Client:
    def __init__(self, service, key):
        self.service, self.session = service, requests.Session()
        self.session.verify, self.session.trust_env = service.ca, False
        granted = self.session.get(f"{service.url}/api/v1/login/{key}").json()
        self.user, self.token = granted["user_id"], granted["token"]
        self.session.headers["Authorization"] = f"Bearer {self.token}"
        self.base = f"{service.url}/api/v1/user/{self.user}"

    def send(self, method, path, body=None, **options):
        """As text, so with no Content-Type."""
        return self.session.request(
            method, f"{self.base}/{path}", data=None if body is None else json.dumps(body), **options
        )

    def ok(self, method, path, body=None, status=None, **options):
        reply = self.send(method, path, body, **options)
        assert reply.status_code == (status or (201 if method == "POST" else 200)), reply.text
        return reply.json()

    def refused(self, method, path, body=None, status=400, **options):
        reply = self.ok(method, path, body, status, **options)
        assert reply["error_code"] == status
        return reply["error_desc"]

    def model(self, arch="points", spec=None, **fields):
        path = f"model/{self.ok('POST', 'model', {'network_arch': arch, **fields})['id']}"
        if spec:
            self.ok("POST", f"{path}/specs/train", spec)
        return path

    def dataset(self, archive=None, form="kitti"):
        name = self.ok("POST", "dataset", {"type": "object_detection", "format": form})["id"]
        if archive:
            self.ok("POST", f"dataset/{name}/upload", files={"file": archive})
        return name

    def post(self, owner, *actions, parent=None):
        return [f"{owner}/job/{each}" for each in self.ok("POST", f"{owner}/job", {"job": parent, "actions": actions})]

    def message(self, job):
        return self.ok("GET", job)["result"]["detailed_status"]["message"]

    def ended(self, job, status="Done"):
        found = wait_for(lambda: (now := self.ok("GET", job))["status"] in ("Done", "Error") and now)
        assert found["status"] == status, found["result"]["detailed_status"]
        return found

    def files(self, job):
        with tarfile.open(fileobj=io.BytesIO(self.send("GET", f"{job}/download").content)) as archive:
            return {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}

    def download(self, job):
        """Unpacked by tar, as a notebook does it. Returns the folder."""
        target = self.service.lab.folder / "downloads"
        target.mkdir(exist_ok=True)
        reply = self.send("GET", f"{job}/download")
        reply.raise_for_status()
        subprocess.run(["tar", "-xz", "-C", target], input=reply.content, check=True)
        return target / job.rpartition("/")[2]

    def place(self, job):
        """Of its run or sweep."""
        name = job.rpartition("/")[2]
        return self.service.lab.folder / "runs/.service" / self.user / "jobs" / name / name

    def run(self, job):
        import runner

        return runner.RunDir.open(self.place(job))


def packed(members):
    """From names to bytes, or to a TarInfo's attributes."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            entry, data = tarfile.TarInfo(name), content if isinstance(content, bytes) else b""
            for key, value in ({"size": len(data)} if isinstance(content, bytes) else content).items():
                setattr(entry, key, value)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def cells(folder, form="kitti"):
    tiny_data.detect(folder := folder / f"cells-{form}", form)
    return packed({str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")})
