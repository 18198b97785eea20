"""What the service refuses."""

import gzip
import io
import os
import re
import sqlite3
import subprocess
import sys
import tarfile
import time
import uuid

import jwt
import pytest
import requests
from click.testing import CliRunner
from harness import Lab
from service import KEYS, Service, cells, packed

import runner
from runner.cli import commands
from runner.service.api.auth import Users
from runner.service.errors import Refused
from runner.service.store import uploads
from runner.service.store.database import Records


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    service = Service(Lab(tmp_path_factory.mktemp("service")))
    yield service.start()
    service.close()


@pytest.fixture
def api(service):
    return service.client()


def test_health_and_the_api_description_need_no_token(service):
    for url in (f"{service.url}/api/v1/health/liveness", f"{service.url[:-4]}/api/v1/health/readiness"):
        assert ((reply := requests.get(url, verify=service.ca)).status_code, reply.json()) == (201, "OK")
    assert (
        "/tao/api/v1/user/{user_id}/model"
        in requests.get(f"{service.url}/api/v1/openapi.json", verify=service.ca).json()["paths"]
    )


def test_taos_other_routes_are_there(service, api):
    def get(path):
        return api.session.get(f"{service.url}/{path}")

    assert get("api/v1/health").json() == ["liveness", "readiness"]
    assert get("api/v1/auth").json() == {"user_id": api.user}
    assert requests.get(f"{service.url}/api/v1/auth", verify=service.ca).status_code == 401
    assert get("openapi.json").json() == get("api/v1/openapi.json").json()
    assert all("/tao/api/v1/openapi.json" in get(path).text for path in ("swagger", "redoc"))


def test_no_key_reaches_a_log_or_a_record(service, api):
    reply = api.session.get(f"{service.url}/api/v1/login/a-wrong-key")
    assert reply.status_code == 401 and "a-wrong-key" not in reply.text
    assert api.session.post(f"{service.url}/api/v1/login/{KEYS['first']}").status_code == 405
    stored = b"".join(file.read_bytes() for file in service.lab.folder.glob("runs/**/*") if file.is_file())
    for key in ("a-wrong-key", *KEYS.values()):
        assert key not in service.process.output() and key.encode() not in stored
    assert (service.lab.folder / "runs/.service/records.sqlite").stat().st_mode & 0o077 == 0


def test_only_a_token_that_the_server_signed_is_taken(api):
    leases = jwt.decode(api.token, options={"verify_signature": False})
    for token in ("", "x", api.token[:-4] + "AAAA", jwt.encode(leases, None, "none"), jwt.encode(leases, "x" * 64)):
        assert "Bearer" in api.refused("GET", "model", status=401, headers={"Authorization": f"Bearer {token}".strip()})


def test_a_token_ends_with_its_time_or_its_key_and_a_made_key_is_shown_once(lab, monkeypatch):
    monkeypatch.delenv("RUNNER_API_KEY", raising=False)
    records = Records(lab.folder / "records.sqlite")
    key, again = Users(records, None, 60).new_key, Users(records, None, 60)
    granted = again.log_in(key)
    assert again.new_key is None and again.holder(granted["token"]) == granted["user_id"]
    with pytest.raises(Refused, match="expired"):
        again.holder(Users(records, None, -5).log_in(key)["token"])
    monkeypatch.setenv("RUNNER_API_KEY", "another-key-of-enough-length")
    with pytest.raises(Refused, match="no longer valid"):
        Users(records, None, 60).holder(granted["token"])
    assert "RUNNER_API_KEY" not in os.environ


def test_failed_logins_are_limited_for_each_address_and_a_logout_outlasts_the_server(lab, monkeypatch):
    monkeypatch.setenv("RUNNER_API_KEY", KEYS["first"])
    records = Records(lab.folder / "records.sqlite")
    users = Users(records, None, 60)
    kept, ended = (users.log_in(KEYS["first"], "here")["token"] for _ in range(2))
    for _ in range(10):
        with pytest.raises(Refused, match="not known"):
            users.log_in("a guess", "here")
    with pytest.raises(Refused, match="Too many logins have failed") as refusal:
        users.log_in(KEYS["first"], "here")
    assert refusal.value.status == 429 and 0 < int(refusal.value.headers["Retry-After"]) <= 60
    assert users.holder(kept) == users.log_in(KEYS["first"], "elsewhere")["user_id"]
    later = time.time() + 61
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        assert users.log_in(KEYS["first"], "here")

    users.log_out(ended)
    monkeypatch.setenv("RUNNER_API_KEY", KEYS["first"])
    restarted = Users(records, None, 60)
    with pytest.raises(Refused, match="logged out"):
        restarted.holder(ended)
    assert restarted.holder(kept)


def test_the_server_answers_429_to_an_address_that_keeps_guessing(service):
    def log_in(key):  # as a proxy on the server's machine would, so that the other tests can still log in
        url, behind = f"{service.url}/api/v1/login/{key}", {"X-Forwarded-For": "192.0.2.7"}
        return requests.get(url, headers=behind, verify=service.ca)

    assert [log_in("a-guess").status_code for _ in range(11)] == [401] * 10 + [429]
    assert "Retry-After" in log_in(KEYS["first"]).headers and service.client().token


def test_the_page_reads_nothing_outside_a_run_and_nothing_of_another_user(service, api):
    (job,) = api.post(api.model(spec={"train": {"length": "1steps"}}), "train")
    name = api.ended(job)["id"]
    assert api.ok("GET", "page/facts", params={"run": name})["changed"]["state"] == "finished"
    other = service.client("second")
    assert other.ok("GET", "page/runs")["changed"] == {}
    assert other.ok("POST", "page/histories", {"runs": [{"run": name}]}, status=200) == [None]
    for route in ("facts", "checkpoints", "usage", "diff", "log", "file", "medium"):
        query = {"name": "job", "key": "a", "at": 0}
        other.refused("GET", f"page/{route}", params=query | {"run": name}, status=404)
        for run in ("", "..", f".service/{api.user}", f"{name}/..", f"{name}/a/b", "a\0", "a" * 300):
            api.refused("GET", f"page/{route}", params=query | {"run": run}, status=404)
    for what in ("media/../run.json", "../order.json", "1/../../../order"):
        for route in ("file", "log"):
            api.refused("GET", f"page/{route}", params={"run": name, "name": what}, status=404)
        for kind in ("checkpoint", "log"):
            api.refused("POST", "page/ticket", {"run": name, "what": f"{kind}/{what}"}, status=404)


def test_one_user_can_neither_see_nor_use_anothers_records(service, api):
    other, data = service.client("second"), api.dataset(cells(service.lab.folder))
    model = api.model(spec={"seed": 3})
    (job,) = api.post(f"dataset/{data}", "convert")
    name = job.rpartition("/")[2]
    for method, path in [
        *(
            ("GET", each)
            for each in (model, f"{model}/specs/train", f"{model}/job", job, f"{job}/download", f"run/{name}")
        ),
        *(("DELETE", each) for each in (model, job, f"dataset/{data}")),
        *(("POST", each) for each in (f"{job}/cancel", f"{job}/resume", f"dataset/{data}/upload", f"run/{name}/stop")),
    ]:
        other.refused(method, path, status=404)
        assert other.session.request(method, f"{api.base}/{path}").status_code == 403
    assert (
        all(each["public"] for each in other.ok("GET", "model"))
        and other.ok("GET", "dataset") == other.ok("GET", "run") == []
    )
    assert "no data set" in other.refused("POST", "model", {"network_arch": "ssd", "train_datasets": [data]})
    same = other.model(id=model.partition("/")[2], name="theirs")
    assert "no job" in other.refused("POST", f"{same}/job", {"job": name, "actions": ["train"]})
    other.ok("DELETE", same)
    assert api.ok("GET", f"{model}/specs/train") == {"seed": 3}


@pytest.mark.parametrize("arch", ["ssd", "points", "detect"])
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *(({key: "x"}, "cannot choose code") for key in ("main", "extends", "storage", "computed", "+main")),
        ({"params": {"lr": {"_target_": "builtins.print"}}}, "cannot choose code"),
        ({"params.x._target_": "builtins.print"}, "cannot choose code"),
        ({"train": {"length": "${oc.env:HOME}"}}, "interpolation"),
        ({"training_config": {"visualizer": {"clearml_config": {"tags": ["${oc.env:HOME}"]}}}}, "interpolation"),
        ({"params": {"lr": float("nan")}}, "finite"),
    ],
)
def test_a_spec_cannot_choose_code(api, arch, spec, message):
    assert message in api.refused("POST", f"{api.model(arch)}/specs/train", spec)


@pytest.mark.parametrize(
    ("arch", "spec", "message"),
    [
        ("detect", {"params": {"data": "elsewhere"}}, "'data' was unexpected"),
        ("detect", {"init": {"from": "elsewhere.pt"}}, "'init' was unexpected"),
        ("detect", {"params": {"lr": "elsewhere"}}, "params.lr: 'elsewhere' is not of type"),
        ("detect", {"params": {"anchors": [["elsewhere"]]}}, "params.anchors.0.0"),
        ("points", {"params": {"optimizer": "SGD"}}, "'optimizer' was unexpected"),
        ("points", {"name": "../other"}, "'name' was unexpected"),
        ("points", {"train": {"length": "soon"}}, "expected a positive number with a unit"),
        ("ssd", {"training_config": {"num_epochs": 0}}, "training_config.num_epochs: 0 is less"),
        ("ssd", {"training_config": 3}, "training_config: 3 is not of type"),
    ],
)
def test_a_spec_cannot_name_a_path_and_a_bad_value_is_named(api, arch, spec, message):
    assert message in api.refused("POST", f"{api.model(arch)}/specs/train", spec)


def test_a_path_in_a_tao_spec_is_reported_and_reaches_no_config(lab):
    from harness import ROOT

    from runner.service.tao import ssd

    form = ssd.forms(runner.load(ROOT / "experiments/detect/config.yaml"), False)["train"]
    spec = {
        "dataset_config": {"data_sources": [{"label_directory_path": "elsewhere"}]},
        "nms_config.top_k": "elsewhere",
    }
    assert form.read(spec) == (form.read({})[0], ["dataset_config.data_sources", "nms_config.top_k"])


def test_what_can_never_run_is_refused_when_it_is_posted(service, api):
    data, empty = api.dataset(cells(service.lab.folder)), api.dataset()
    public = next(f"model/{each['id']}" for each in api.ok("GET", "model") if each["public"])
    for model, actions, message in [
        (api.model(spec={"workers": {"count": 3}}), ["train"], "3 workers or gpus, and this server has room for 2"),
        (api.model(), ["train", "fly"], "no action 'fly'"),
        (api.model(), ["evaluate"], "train jobs as its parent"),
        (api.model("ssd"), ["train"], "needs the model's train_datasets"),
        (api.model("ssd", train_datasets=[data], eval_dataset=empty), ["train"], "nothing has been uploaded"),
        (public, ["train"], "is public"),
    ]:
        assert message in api.refused("POST", f"{model}/job", {"job": None, "actions": actions})
        assert api.ok("GET", f"{model}/job") == []
    assert "is public" in api.refused("DELETE", public)


def test_bad_records_are_refused_by_name(api):
    raw, model = api.dataset(form="raw"), api.model("ssd")
    assert "This server has: detect, ssd, points" in api.refused("POST", "model", {"network_arch": "../../x"})
    assert api.refused("POST", "model", {"network_arch": "ssd", "id": "../x"}).startswith("id:")
    assert "already" in api.refused("POST", "model", {"network_arch": "ssd", "id": model.partition("/")[2].upper()})
    assert "kitti or coco" in api.refused("PATCH", model, {"train_datasets": [raw]})
    assert "not a pretrained model" in api.refused("PATCH", model, {"ptm": [str(uuid.uuid4())]})
    assert "cannot be changed" in api.refused("PUT", model, {"network_arch": "points"})
    assert api.ok("PATCH", model, {"ptm": None, "name": None, "inference_dataset": raw})["name"] == ""
    for text in ("{", "[" * 100_000, b"\xff"):
        assert api.session.post(f"{api.base}/model", data=text).status_code == 400
    api.refused("GET", "run/.service", status=404)


def test_a_list_is_filtered_sorted_and_paged(api):
    for name in "bca":
        api.model("detect", name=f"listed-{name}", version="listed")
    reply = api.send("GET", "model", params={"network_arch": "detect", "sort": "name-descending", "skip": 1, "size": 2})
    assert [each["name"] for each in reply.json()] == ["listed-b", "listed-a"] and int(
        reply.headers["X-Pagination-Total"]
    ) >= 3
    assert len(api.ok("GET", "model", params={"name": "listed-c"})) == 1


GOOD = {"images/a.jpg": b"a", "labels/a.txt": b"a"}


@pytest.mark.parametrize(
    ("archive", "status", "message"),
    [
        (packed(GOOD | {"../escaped": b"x"}), 400, "outside its folder"),
        (packed(GOOD | {"/tmp/runner-test-escaped": b"x"}), 400, "outside its folder"),
        (packed(GOOD | {"images/b": {"type": tarfile.SYMTYPE, "linkname": "../../x"}}), 400, "is a link"),
        (packed(GOOD | {"images/b": {"type": tarfile.LNKTYPE, "linkname": "images/a.jpg"}}), 400, "is a link"),
        (packed(GOOD | {"images/b": {"type": tarfile.FIFOTYPE}}), 400, "a device"),
        (packed(GOOD | {"images/a.jpg/b": b"x"}), 400, "cannot be unpacked"),
        (packed(GOOD | {"x" * 2_000_000: b"x"}), 400, "header of more than"),
        (packed(GOOD | {"zeros": bytes(5 << 20)}), 413, "4,194,304 bytes in all"),
        (packed(GOOD | {"noise": os.urandom(2 << 20)}), 413, "larger than 1,048,576"),
        (packed({"images/a.jpg": b"a"}), 400, "has no labels"),
        (packed(GOOD)[:-9], 400, "not a whole .tar.gz"),
        (gzip.compress(b"text"), 400, "not a whole .tar.gz"),
        (b"PK", 400, "not a whole .tar.gz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused_and_leaves_the_earlier_one(service, api, archive, status, message):
    name = api.dataset(packed({f"wrapped/{key}": value for key, value in GOOD.items()}))
    assert message in api.refused("POST", f"dataset/{name}/upload", status=status, files={"file": archive})
    folder = service.lab.folder / "runs/.service" / api.user / "datasets"
    assert {str(each.relative_to(folder / name)) for each in (folder / name).rglob("*.*")} == set(GOOD)
    assert not [*folder.glob(".*"), *service.lab.folder.rglob("escaped")]


def test_an_archives_files_are_counted(lab):
    with (
        pytest.raises(Refused, match="may hold 1 files"),
        uploads.unpacked(io.BytesIO(packed(GOOD)), lab.folder / "a", "raw", uploads.Limits(1 << 20, 1)),
    ):
        pass


def test_an_archives_headers_count_towards_its_size(lab):
    archive = packed({f"{at}": {"pax_headers": {"comment": "x" * 500_000}} for at in range(10)})
    with (
        pytest.raises(Refused, match="bytes in all"),
        uploads.unpacked(io.BytesIO(archive), lab.folder / "a", "raw", uploads.Limits(1 << 20)),
    ):
        pass


def test_a_record_that_cannot_be_committed_is_refused_and_later_ones_last(lab):
    records, reader = Records(file := lab.folder / "records.sqlite"), sqlite3.connect(file, isolation_level=None)
    records._db.execute("PRAGMA busy_timeout = 0")
    reader.executescript("BEGIN; SELECT * FROM things")
    with pytest.raises(Refused, match="locked") as refused, records.transaction():
        records.put("user", "model", "first", {"name": "first"})
    reader.close()
    with records.transaction():
        records.put("user", "model", "second", {"name": "second"})
    assert refused.value.status == 503 and Records(file).all("user", "model") == [{"name": "second"}]


def test_only_an_upload_may_be_large(lab):
    client = Service(lab).start("--max-upload=8").client()
    reply = client.session.patch(f"{client.service.url}/api/v1/user/dataset/model/upload", data=b" " * (2 << 20))
    assert reply.status_code == 413
    client.dataset(packed({"noise": os.urandom(2 << 20)}), "raw")


def test_a_body_has_a_limit_with_or_without_a_length(api):
    for data in (b" " * (2 << 20), iter([b" " * (1 << 16)] * 32)):
        reply = api.session.post(f"{api.base}/model", data=data)
        assert reply.status_code == 413 and "larger than" in reply.json()["error_desc"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--host=0.0.0.0", "unencrypted"),
        ("--tls-cert=junk", "go together"),
        ("--tls-cert=junk --tls-key=junk", "PEM certificate"),
        ("--storage=s3://bucket/runs", "must be a folder"),
        ("--prefix={x}", "--prefix"),
        ("--users=junk", "junk:1: a key needs at least 16"),
        ("--storage=newer", "has format 99"),
    ],
)
def test_a_bad_option_is_named(lab, options, message):
    lab.write("junk", "name short")
    sqlite3.connect(lab.write("newer/.service/records.sqlite", "")).execute(
        "PRAGMA user_version = 99"
    ).connection.close()
    result = CliRunner().invoke(commands, ["serve", "--port=0", *options.split()])
    assert result.exit_code == 2 and message in result.output


def test_a_second_server_is_refused_the_same_storage(service):
    assert "Another server is using runs" in service.lab.command("serve", "--port=0", status=2)


@pytest.mark.slow
def test_generated_requests_meet_no_server_error(lab):
    service = Service(lab).start()
    api, data = service.client(), service.client().dataset(cells(lab.folder))
    model = api.model("ssd", id=data)  # one id for both, so that requests get past "no such model"
    job = api.post(f"dataset/{data}", "convert")[0].rpartition("/")[2]
    known = {"user_id": api.user, "id": data, "job": job, "action": "train"}
    for pinned, examples in ((known, 20), ({"user_id": api.user}, 8)):
        lab.write(
            "schemathesis.toml",
            "[parameters]\n" + "".join(f'"path.{key}" = "{value}"\n' for key, value in pinned.items()),
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/api/v1/openapi.json", "--seed=0"]
        command += [f"--url={service.url[:-4]}", f"--tls-verify={service.ca}", f"--max-examples={examples}"]
        command += [
            "--checks=not_a_server_error",
            f"--header=Authorization: Bearer {api.token}",
            "--generation-database=none",
            "--exclude-path-regex=logout",
        ]
        command += ["--phases=coverage,fuzzing", *["--exclude-method=DELETE"] * (pinned is known)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "127.0.0.1"})
        assert done.returncode == 0 and int(re.search(r"(\d+) generated", done.stdout)[1]) > 200, done.stdout[-5000:]
    assert "Traceback" not in service.process.output() and api.ok("GET", model)
