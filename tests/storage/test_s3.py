"""Requests, runs and sweeps on a real S3 server, behind a proxy that gives other servers' errors or is cut.

SeaweedFS takes no writes in its first 15 s. So these are one file, with one server.
"""

import contextlib
import json
import os
import pickle
import re
import select
import signal
import socket
import ssl
import threading
import time
from collections import defaultdict

import botocore.session
import botocore.validate
import machines
import pyarrow.parquet as pq
import pytest
import sweeps
import torch
import trustme
import tuned
import urllib3
from click.testing import CliRunner
from faulty_proxy import Cut, FaultyProxy, Reply
from harness import LAB, ROOT, assert_same_run, wait_for

import runner
from runner.cli import commands
from runner.common import log
from runner.common.errors import ConfigError, StorageError, may_pass
from runner.driver.signals import Stopper
from runner.records import cadence, lease
from runner.storage import on_progress, open_store, parallel, s3, s3_client
from runner.storage.remote import _open_backend

DENIED = Reply(403, "AccessDenied", "Access Denied")
EXPIRED = Reply(400, "ExpiredToken", "The provided token has expired.")
THROTTLES = [
    Reply(503, "SlowDown", "Please reduce your request rate."),
    Reply(429),
    Reply(404),
    Reply(429, "TooManyRequests", "Too Many Requests"),
    Reply(400, "Throttling", "Rate exceeded"),
    Reply(400, "KMS.ThrottlingException", "You have exceeded the rate at which you may call KMS."),
    Reply(409, "OperationAborted", "A conflicting conditional operation is currently in progress."),
    Reply(400, "RequestTimeout", "Your socket connection to the server was not read from or written to."),
    Reply(500, "InternalError", "We encountered an internal error. Please try again."),
]


@pytest.fixture
def endpoint(s3_server, monkeypatch):
    """SeaweedFS, with its keys in the environment."""
    for name, value in machines.KEYS.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def proxy(endpoint):
    _open_backend.cache_clear()  # an earlier proxy may have had this port, and its outages are remembered
    with FaultyProxy(endpoint) as proxy:
        yield proxy
    end_abandoned_requests()


def end_abandoned_requests():
    """The other parts of a failed upload would try the closed proxy for two minutes, and warn in later tests."""

    def give_up(link, error, *_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runner.storage.link.Link._sit_out", give_up)
        for thread in threading.enumerate():
            if thread.name == "runner-storage":
                thread.join(30)


@pytest.fixture
def direct(endpoint, tmp_path):
    return open_store(machines.s3(endpoint, tmp_path.name))


@pytest.fixture
def store(proxy, tmp_path):
    """The same prefix as `direct`, through the proxy."""
    with log.scope():
        yield open_store(machines.s3(proxy.endpoint, tmp_path.name))


@pytest.fixture
def large(monkeypatch):
    """Three parts, of the least size that S3 takes."""
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    return os.urandom(11 << 20)


@contextlib.contextmanager
def progress(tick):
    token = on_progress.set(tick)
    try:
        yield
    finally:
        on_progress.reset(token)


def is_part(request):
    return "partNumber=2" in request.path


class Relay:
    def __init__(self, target):
        self.target, self.cut = tuple(target.split(":")), False
        self.server = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self.server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._pass_on, args=self.server.accept()[:1], daemon=True).start()

    def _pass_on(self, client):
        with client, socket.create_connection(self.target) as server, contextlib.suppress(OSError):
            while not self.cut:
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)) or self.cut:
                        return
                    (server if source is client else client).sendall(data)


@pytest.fixture
def relay(endpoint):
    yield (relay := Relay(endpoint))
    relay.server.shutdown(socket.SHUT_RDWR)


def cli(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def paused_run(lab, relay, name, retry):
    lab.plan("pause", step=6)
    command = [
        "train",
        LAB / "raw.yaml",
        f"storage={machines.s3(relay.endpoint, name, retry=retry)}",
        "guards.hang=20s",
    ]
    driver = lab.start(*command)
    wait_for((lab.folder / "paused").exists)
    relay.cut = True
    (lab.folder / "paused").unlink()
    return driver, command


@pytest.mark.parametrize(
    "text",
    [
        "AWS Error UNKNOWN (HTTP status 429) during HeadObject operation: No response body.",
        "AWS Error THROTTLING during PutObject operation: Rate exceeded",
        "AWS Error UNKNOWN (HTTP status 400) during GetObject operation: ExceptionName: KMS.ThrottlingException",
        "AWS Error UNKNOWN (HTTP status 409) during PutObject operation: ExceptionName: OperationAborted",
        "google::cloud::Status(RESOURCE_EXHAUSTED: The rate of change requests is too high)",
    ],
)
def test_throttling_may_pass_when_an_experiment_reads_its_data_with_pyarrow(text):
    assert may_pass(OSError(text))


def test_an_expired_token_is_read_again_from_its_file(proxy, tmp_path, monkeypatch):
    def write(key, secret):
        file.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")

    def expire(request):
        if "old-id" not in request.headers["Authorization"]:
            return None
        refusals.append(1)
        if len(refusals) == 2:
            write(machines.KEYS["AWS_ACCESS_KEY_ID"], machines.KEYS["AWS_SECRET_ACCESS_KEY"])
        return EXPIRED

    file, refusals = tmp_path / "credentials", []
    write("old-id", "old-secret")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    proxy.fault = expire
    assert open_store(machines.s3(proxy.endpoint, "")).get("ready") == b"1" and len(refusals) == 2


def test_a_tls_error_in_the_middle_of_a_body_may_pass(direct):
    with pytest.raises(ConnectionError, match="SSLError"), direct.backend._client.errors():
        raise urllib3.exceptions.SSLError("bad record mac")


def test_a_source_of_credentials_that_fails_once_is_asked_again(proxy, tmp_path, monkeypatch):
    keys = {"AccessKeyId": "AWS_ACCESS_KEY_ID", "SecretAccessKey": "AWS_SECRET_ACCESS_KEY"}
    answer = {"Version": 1} | {field: machines.KEYS[name] for field, name in keys.items()}
    (tmp_path / "source").write_text(f"cd {tmp_path}; mkdir asked && exit 1; echo '{json.dumps(answer)}'")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/source\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in keys.values():
        monkeypatch.delenv(name)
    assert open_store(machines.s3(proxy.endpoint, "")).get("ready") == b"1" and (tmp_path / "asked").exists()


@pytest.mark.parametrize("profile", ["", "only-on-the-desk"])
def test_keys_in_the_environment_serve_where_the_profile_is_missing(proxy, monkeypatch, profile):
    monkeypatch.setenv("AWS_PROFILE", profile)
    s3_client._descriptions.cache_clear()
    assert open_store(machines.s3(proxy.endpoint, "")).get("ready") == b"1"


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_leases_request_that_gets_no_answer_is_made_again_before_it_expires(proxy, tmp_path, monkeypatch, method):
    """At a tenth of the real limit. The silent connection stays open until the renewal is over."""

    def hold(request):
        if request.command == method and not held:
            held.append(request)
            released.append(renewed.wait(s3_client._LONG_SILENCE_SECONDS / 2))

    assert cadence.GENTLE.lease + 2 * s3_client._SILENCE_SECONDS < lease.EXPIRY_SECONDS
    monkeypatch.setattr(s3_client, "_SILENCE_SECONDS", s3_client._SILENCE_SECONDS / 10)
    held, released, renewed = [], [], threading.Event()
    with lease.Lease(open_store(machines.s3(proxy.endpoint, tmp_path.name))).held() as ours:
        proxy.fault = hold
        ours.renew()
        renewed.set()
        assert wait_for(lambda: released) == [True]


def test_an_object_that_is_always_slow_to_begin_is_waited_for_at_the_third_try(proxy, tmp_path, monkeypatch):
    """At a tenth of the real limit."""

    def delay(request):
        tries.append(request.command)
        time.sleep(2 * s3_client._SILENCE_SECONDS)

    monkeypatch.setattr(s3_client, "_SILENCE_SECONDS", s3_client._SILENCE_SECONDS / 10)
    store, tries = open_store(machines.s3(proxy.endpoint, tmp_path.name)), []
    store.put("cold", b"1")
    proxy.fault = delay
    assert store.get("cold") == b"1" and tries == ["GET"] * 3


def test_a_signal_is_acted_on_though_it_interrupts_a_request_that_holds_a_lock(direct):
    with lease.Lease(direct).held() as ours, Stopper(ours).listening() as stopper:
        stopper.tell(lambda: True, lambda: None)
        with direct.backend._client._client._endpoint.http_session._manager.pools.lock:
            signal.raise_signal(signal.SIGTERM)
        assert stopper.requested
        wait_for(lambda: lease.stop_requested(direct, ours.id))


@pytest.mark.parametrize("reply", [EXPIRED, DENIED])
def test_a_refusal_of_keys_from_the_environment_is_final(store, proxy, reply):
    left = proxy.fail(reply, times=2)
    with pytest.raises(StorageError, match=f"Cannot read file in .*{reply.code}") as caught:
        store.get("file")
    assert not caught.value.may_pass and len(left) == 1


def test_a_part_is_read_only_when_there_is_room_for_it():
    def requests():
        for number in range(20):
            assert number - len(sent) < 3
            yield lambda number=number: (time.sleep(0.002), sent.append(number), number)[-1]

    sent = []
    assert parallel.gather(requests(), 3) == list(range(20))


def test_a_store_takes_no_connection_into_another_process(direct, monkeypatch):
    backend = direct.backend
    assert pickle.loads(pickle.dumps(direct.parent)).get("ready") == b"1"
    monkeypatch.setattr(os, "getpid", lambda: 0)
    assert direct.backend is not backend


def test_a_missing_bucket_is_named_and_not_taken_for_an_empty_one(direct):
    store = open_store(direct.location.replace("s3://bucket", "s3://misspelt"))
    for look in (store.names, store.has_files, lambda: store.get("run.json"), lambda: store.modified("run.json")):
        with pytest.raises(StorageError, match="the bucket 'misspelt' does not exist") as caught:
            look()
        assert not caught.value.may_pass


@pytest.mark.parametrize(
    ("query", "variable"),
    [
        ("endpoint_override=http://localhost:{port}", None),
        ("endpoint_override=localhost:{port}&scheme=http&allow_bucket_creation=true&allow_delayed_open=true", None),
        ("", "http://localhost:{port}"),
        ("scheme=http", "localhost:{port}"),
    ],
)
def test_a_server_is_named_by_the_uri_or_the_environment_and_tells_its_region(proxy, monkeypatch, query, variable):
    def fault(request):
        if "/eu-west-1/" in request.headers["Authorization"]:
            return None
        return Reply(400, "AuthorizationHeaderMalformed", "The region is wrong.", "<Region>eu-west-1</Region>")

    port = proxy.endpoint.partition(":")[2]
    if variable:
        monkeypatch.setenv("AWS_ENDPOINT_URL", variable.format(port=port))
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    proxy.fault = fault
    assert open_store(f"s3://bucket?{query.format(port=port)}").get("ready") == b"1"


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_certificate_is_checked_against_the_authority_that_the_uri_names(endpoint, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(file := tmp_path / "0a1b2c3d.0")
    with FaultyProxy(endpoint, tls) as proxy:
        for option in ({"tls_ca_file_path": file}, {"tls_ca_dir_path": tmp_path}, {"tls_verify_certificates": "false"}):
            assert open_store(machines.s3(proxy.endpoint, "", scheme="https", **option)).get("ready") == b"1"
        with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            open_store(machines.s3(proxy.endpoint, "", scheme="https", retry="0s")).get("ready")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"regoin": "x"}, "Did you mean 'region'"),
        ({"scheme": "ftp"}, "http or https"),
        ({"tls_ca_file_path": "/nowhere"}, "/nowhere, does not exist"),
        ({"region": "us%20east"}, "us east"),
    ],
)
def test_a_wrong_option_is_named(endpoint, option, message):
    with pytest.raises(ConfigError, match=message):
        open_store(machines.s3(endpoint, "runs", **option))


def test_the_manuals_lifecycle_rule_fits_the_schema_of_s3():
    rules = json.loads(re.search(r"```json\n(.*?)```", (ROOT / "docs/storage.md").read_text(), re.S)[1])
    operation = botocore.session.Session().get_service_model("s3").operation_model("PutBucketLifecycleConfiguration")
    botocore.validate.validate_parameters({"Bucket": "bucket", "LifecycleConfiguration": rules}, operation.input_shape)
    (rule,) = rules["Rules"]
    assert rule["Expiration"] == {"ExpiredObjectDeleteMarker": True}  # with `Days`, it would delete live runs


def test_a_wrong_key_or_bucket_is_refused_before_training(lab, endpoint):
    train = ["train", LAB / "raw.yaml", f"storage={machines.s3(endpoint, 'denied')}"]
    process = lab.start(*train, env={"AWS_SECRET_ACCESS_KEY": "the-wrong-key"})
    assert process.wait() and "s3://bucket/denied" in process.output()
    assert "the-wrong-key" not in process.output() and "Traceback" not in process.output() and not lab.notes("batch")


def test_a_missing_file_is_no_outage_whatever_its_name(lab):
    assert open_store(f"file://{lab.folder}/skipConnection?retry=0s").get("Timeout.json") is None


@pytest.mark.parametrize("new", [b"123", b"1234567890"])
def test_an_object_that_is_replaced_as_it_is_asked_for_is_read_whole(store, direct, proxy, new):
    direct.put("log", b"abcdef")
    proxy.before = lambda request: request.method == "GET" and direct.put("log", new)
    assert store.get("log") == new


@pytest.mark.parametrize("reads", [200, pytest.param(5000, marks=pytest.mark.soak)])
def test_reads_that_race_a_writer_give_no_torn_or_missing_record(direct, reads):
    done = threading.Event()

    def write():
        for count in range(1, 10**9):
            direct.put_record("lease.json", {"count": count, "filling": "x" * (count % 7 * 50)})
            if done.is_set():
                return

    direct.put_record("lease.json", {"count": 0, "filling": ""})
    (writer := threading.Thread(target=write)).start()
    try:
        wait_for(lambda: (direct.get_record("lease.json") or {}).get("count"))
        records = [direct.get_record("lease.json") for _ in range(reads)]
    finally:
        done.set()
        writer.join()
    assert records.count(None) == 0
    assert all(len(each["filling"]) == each["count"] % 7 * 50 for each in records)
    assert len({each["count"] for each in records}) > 1


def test_a_damaged_record_can_be_told_from_a_missing_one(direct):
    for name, data in {"empty": b"", "cut": b'{"format": 1, "a', "binary": b"\xff\xfe\xfd", "list": b"[]"}.items():
        direct.put(name, data)
        assert direct.get_record(name) is None and direct.get_record(name, unreadable={}) == {}
    assert direct.get_record("missing", unreadable={}) is None


def test_each_thing_that_is_done_to_a_small_object_is_one_request(store, proxy):
    asked = []
    proxy.before = lambda request: asked.append(request.method)
    store.put("history/2", b"row")
    assert store.get("history/2") == b"row" and store.get("history/3") is None
    assert store.names("history", after="1") == ["2"] and store.names("history", after="2") == []
    assert store.modified("history/2") == pytest.approx(time.time(), abs=600)
    assert store.delete_object("history/2")
    assert asked == ["PUT", "GET", "GET", "LIST", "LIST", "LIST", "DELETE"]


def test_a_listing_goes_through_every_page_and_a_delete_spares_similar_names(direct):
    for name in ("a/1", "a/2", "a/sub/3", "a-1", "a.old/4", "ü +%41&.json"):
        direct.put(name, b"")
    assert len(list(direct.backend._list(direct.key("a/") + "/", MaxKeys=1))) == 3
    assert direct.delete("a") and direct.delete("missing")
    assert direct.names() == ["a-1", "a.old", "ü +%41&.json"]
    assert direct.has_files("a-1") and not direct.has_files("a")


@pytest.mark.parametrize("reply", THROTTLES, ids=lambda reply: f"{reply.status}-{reply.code}")
def test_throttling_is_tried_again(store, proxy, reply):
    for work, result in (
        (lambda: store.put("file", b"kept"), None),
        (lambda: store.get("file"), b"kept"),
        (store.names, ["file"]),
        (lambda: store.delete_object("file"), True),
    ):
        left = proxy.fail(reply)
        assert work() == result and not left


def test_one_name_that_is_throttled_for_ever_is_given_up_on_while_others_answer(proxy, direct, tmp_path, capsys):
    store = open_store(machines.s3(proxy.endpoint, tmp_path.name, retry="1s"))

    def throttle(request):
        if request.command == "PUT":
            store.names()
            return THROTTLES[0]
        return None

    proxy.fault = throttle
    with log.scope(), pytest.raises(StorageError, match="SlowDown") as caught:
        store.put("hot", b"")
    assert caught.value.may_pass and capsys.readouterr().err.count("Trying again for 1 s") == 1


def test_a_large_upload_outlasts_a_throttled_part_and_a_lost_last_answer(store, direct, proxy, large):
    throttles, cuts = [THROTTLES[0]], [Cut(0)]

    def fault(request):
        is_last = request.command == "POST" and "uploadId" in request.path
        if is_last and not cuts:
            return Reply(404, "NoSuchUpload", "The specified upload does not exist.")
        if is_last:
            return cuts.pop()
        return throttles.pop() if throttles and is_part(request) else None

    proxy.fault = fault
    store.put("weights", large)
    assert direct.get("weights") == large and not throttles and not cuts


@pytest.mark.parametrize("cause", ["refused", "interrupted"])
def test_a_failed_upload_leaves_the_old_object_and_no_parts(store, direct, proxy, large, cause):
    def tick():
        if cause == "interrupted":
            raise KeyboardInterrupt

    direct.put("weights", b"old")
    proxy.fail(DENIED, when=lambda request: cause == "refused" and is_part(request))
    with progress(tick), pytest.raises(StorageError if cause == "refused" else KeyboardInterrupt):
        store.put("weights", large)
    assert direct.get("weights") == b"old"
    assert not direct.backend._client("list_multipart_uploads", Prefix=direct.key("")).get("Uploads")


@pytest.mark.parametrize("held", ["PUT", "POST"])
def test_the_wait_for_an_uploads_last_answers_counts_as_progress(store, proxy, large, held):
    def hold(request):
        if request.command == held and "uploadId" in request.path:
            seen = len(ticks)
            waits.append(wait_for(lambda: len(ticks) > seen + 1))

    ticks, waits = [], []
    proxy.fault = hold
    with progress(lambda: ticks.append(1)):
        store.put("weights", large)
    assert len(waits) == {"PUT": 3, "POST": 1}[held]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_download_that_breaks_off_goes_on_only_with_the_same_version(store, direct, proxy, is_replaced):
    def fault(request):
        ranges.append(request.headers["Range"])
        if len(ranges) == 2 and is_replaced:
            direct.put("weights", new)
        return Cut(700_000) if len(ranges) == 1 else None

    old, new, ranges = os.urandom(1 << 20), os.urandom(1 << 20), []
    direct.put("weights", old)
    proxy.fault = fault
    assert store.get("weights") == (new if is_replaced else old)
    assert [bool(each) for each in ranges] == ([False, True, False] if is_replaced else [False, True])


def test_a_refused_delete_is_warned_of_once_and_only_for_what_is_there(store, proxy, capsys):
    for name in ("checkpoints/1/net.pt", "checkpoints/2/net.pt"):
        store.put(name, b"")
    proxy.fault = lambda request: DENIED if request.command == "DELETE" else None
    assert store.delete("checkpoints/3") and capsys.readouterr().err == ""
    assert not store.delete("checkpoints/1") and not store.delete_object("checkpoints/2/net.pt")
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"Cannot delete in {store.label}/checkpoints (AccessDenied" in warning
    with pytest.raises(StorageError, match="deleting is refused there"):
        store.move_aside("old")
    assert not store.parent.has_files(f"{store.name}.old-1")


def test_an_upload_has_only_the_checksum_that_every_server_knows(store, proxy):
    headers = []
    proxy.fault = lambda request: headers.extend(name.lower() for name in request.headers)
    store.put("file", b"data")
    assert "content-md5" in headers and not [name for name in headers if "checksum" in name or "trailer" in name]


@pytest.mark.slow
@pytest.mark.soak_with(trainer="raw")
def test_every_command_works_on_a_uri(lab, endpoint, trainer):
    storage, run, file = (machines.s3(endpoint, f"{trainer}{path}") for path in ("", "/run", "/out/w.safetensors"))
    train = ["train", LAB / f"{trainer}.yaml", f"storage={storage}"]
    lab.plan("pause", step=7)
    driver = lab.start(*train)
    wait_for((lab.folder / "paused").exists)
    driver.kill()
    wait_for(lambda: not lab.processes())
    assert "Resuming from step 6" in cli(*train)
    stored, twin = runner.RunDir.open(run), lab.twin().train(trainer)
    assert_same_run(stored, twin)
    assert stored.store.names("checkpoints") == [each.name for each in stored.checkpoints]
    best = json.loads(cli("show", run, "--json"))["best"]
    assert "finished" in cli("ls", storage) and "val/loss" in cli("metrics", run) and "not running" in cli("stop", run)
    for reference in (run, f"{run}@best", best["checkpoint"]):
        assert json.loads(cli("eval", reference, "--json"))["val/loss"] == pytest.approx(best["value"])
    cli("export", f"{run}@last", "-o", file)
    for name, source in enumerate((file, f"{run}@last")):
        assert "skipped 0" in cli(*train[:2], f"name=warm{name}", f"init.from={source}", "train.length=1steps")
    assert "run.old-1" in cli(*train, "--fresh", "train.length=1steps")
    assert_same_run(runner.RunDir.open(machines.s3(endpoint, f"{trainer}/run.old-1")), twin)
    assert runner.RunDir.open(run).step == 1


def test_a_population_passes_checkpoints_through_s3(lab, endpoint):
    for each in (lab, twin := lab.twin()):
        sweeps.write(each, trials=2, scheduler="pbt", keep_best=1, overrides={"train.length": "2ep"})
    sweep = sweeps.run(lab, f"storage={machines.s3(endpoint, 'pbt')}")
    assert sweeps.decisions(sweep) == sweeps.decisions(sweeps.run(twin))
    assert runner.load(sweep.summary()["best_config"]).params["x"] == sweep.best["params"]["params.x"]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_frozen_weights_go_up_once_and_again_if_they_are_deleted(lab, proxy, store, ranks):
    def note(request):
        if "/frozen-" in request.key and request.key.endswith(("/net.pt", "__0_0.distcp")):
            seen[request.method].add(request.key.partition("/checkpoints/")[2].partition("/")[0])
        if request.method == "PUT" and request.key.endswith("step-00000004-attempt-0002/opt.pt"):
            store.delete(f"run/checkpoints/{first}/net.pt")

    seen, first = defaultdict(set), "frozen-00000001-attempt-0001"
    proxy.before = note
    overrides = f"storage={store.location} train.shard={ranks > 1}"
    tuned.train(lab, tuned.raw, f"{overrides} train.length=2steps", ranks=ranks)
    assert seen == {"PUT": {first}, "LIST": {first}}  # a save asks for its date, and fetches nothing
    run = tuned.train(lab, tuned.raw, overrides, ranks=ranks)
    assert seen["PUT"] == {first, "frozen-00000005-attempt-0002"}
    tuned.assert_whole(lab, run)


def test_a_brief_outage_costs_only_its_time(lab, endpoint, relay):
    driver, _ = paused_run(lab, relay, "brief", "2min")
    wait_for(lambda: "does not answer" in driver.output())
    relay.cut = False
    assert driver.wait(60) == 0, driver.output()
    run = runner.RunDir.open(machines.s3(endpoint, "brief/run"))
    assert run.summary()["attempts"] == 1 and "answers again" in driver.output()
    assert_same_run(run, lab.undisturbed("raw"))


@pytest.mark.slow
def test_a_long_outage_is_loud_and_loses_nothing_that_was_committed(lab, endpoint, relay):
    driver, command = paused_run(lab, relay, "long", "1s")
    assert driver.wait(120) == 1
    assert "has not answered for" in driver.output() and "Traceback" not in driver.output()
    assert "The checkpoint of step 5 is intact" in driver.output()
    relay.cut = False
    assert "Resuming from step 5" in lab.command(*command)
    assert_same_run(runner.RunDir.open(machines.s3(endpoint, "long/run")), lab.undisturbed("raw"))


def test_a_run_whose_old_checkpoints_cannot_be_deleted_says_so_and_finishes(lab, proxy, capsys):
    def refuse(request):
        is_refused = request.command == "DELETE" and "/checkpoints/" in request.path
        return Reply(403, "AccessDenied", "Access Denied") if is_refused else None

    proxy.fault = refuse
    run = lab.train("raw", f"storage={machines.s3(proxy.endpoint, 'kept')} train.length=4steps checkpoint.keep_last=1")
    assert run.state == "finished" and [each.step for each in run.checkpoints] == [1, 2, 3, 4]
    assert capsys.readouterr().err.count("Cannot delete in s3://bucket/kept/run/checkpoints (AccessDenied") == 1


@pytest.mark.soak
@pytest.mark.parametrize(("kind", "file"), [("background", "net.pt"), ("sharded", "__1_0.distcp")])
def test_an_upload_that_takes_longer_than_the_hang_guard_is_no_hang(lab, proxy, kind, file):
    def hold(request):
        if request.method == "PUT" and "step-00000003" in request.key and request.key.endswith(file):
            time.sleep(12)
            held.append(request)

    held = []
    proxy.before = hold
    storage = machines.s3(proxy.endpoint, kind)
    overrides = f"storage={storage} guards.hang=5s train.length=5steps train.shard={kind == 'sharded'}"
    run = lab.train("raw", overrides, ranks=2)
    assert len(held) == 1 and run.summary()["attempts"] == 1


def test_a_prefix_that_is_deleted_under_a_run_is_named_and_the_same_command_works(lab, endpoint):
    store = open_store(machines.s3(endpoint, "deleted"))

    def delete():
        wait_for((lab.folder / "paused").exists)
        store.delete("run")
        (lab.folder / "paused").unlink()

    lab.plan("pause", step=3)
    (deleter := threading.Thread(target=delete)).start()
    overrides = f"storage={store.location} train.length=4steps"
    with pytest.raises(runner.RunFailed, match="was deleted or moved"):
        lab.train("raw", overrides)
    deleter.join()
    assert_same_run(lab.train("raw", overrides), lab.twin().train("raw", "train.length=4steps"))


def doubling(run, cfg):
    run.keep(net=torch.nn.Linear(1, 1))
    run.predict("twice", (torch.arange(30),), lambda batch: {"y": 2 * batch[0]})
    for _ in run.batches((torch.arange(12),)):
        print("a step")


def test_the_daily_commands_work_on_a_bucket_and_rm_spares_the_neighbours(lab, direct):
    def command(*words):
        result = CliRunner().invoke(commands, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    run = lab.train(doubling, "train.length=1steps", storage=direct.location)
    run.store.put(".hidden", b"")
    output = direct.child("run2")
    command("predict", run.dir, "-o", output.location)
    with output.reader("twice/part-000000.parquet") as file:
        rows = pq.ParquetFile(file).read()["y"].to_pylist()
    assert rows == list(range(0, 60, 2))[: len(rows)]  # a slow machine may have made several parts
    assert output.get_record("_SUCCESS")["rows"] == {"twice": 30}
    assert "a step" in command("logs", run.dir)
    assert "settings are the same" in command("compare", run.dir, run.dir)
    command("rm", run.dir, "--checkpoints", "--yes")
    assert run.state == "finished"
    assert not run.store.has_files("checkpoints")
    run.store.put("inner/run.json", run.store.get("run.json"))
    assert "holds another run" in CliRunner().invoke(commands, ["rm", run.dir, "--yes"]).output
    run.store.delete("inner")
    command("rm", run.dir, "--yes")
    assert direct.files() == [f"run2/{name}" for name in output.files()] != []
