"""Opening a store, its parent and its children: at the top of each kind of location, and in a fork."""

import multiprocessing
import threading

import pytest

from runner.storage import mounts, open_store

S3 = "?region=us-east-1&endpoint_override=127.0.0.1:1&scheme=http"  # never asked


@pytest.mark.parametrize(
    ("location", "parent"),
    [
        ("/a/b", "/a"),
        ("/a", "/"),
        ("/", "/"),
        ("file:///a/b/", "file:///a"),
        ("file:///a", "file:///"),
        ("file:///", "file:///"),
        (f"s3://key-less/a/b{S3}", f"s3://key-less/a{S3}"),
        (f"s3://key-less/a{S3}", f"s3://key-less{S3}"),
        (f"s3://key-less{S3}", f"s3://key-less{S3}"),
        (f"s3://key-less/{S3}", f"s3://key-less{S3}"),
    ],
)
def test_a_parent_stays_in_its_storage(location, parent, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "not-a-real-key")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert open_store(location).parent.location == parent


def test_the_root_of_a_file_uri_has_children(tmp_path):
    root, top = open_store("file:///"), tmp_path.parts[1]
    assert top in root.names() and root.child(top).location == f"file:///{top}"


def test_a_fork_can_use_a_folder_although_a_thread_was_looking_at_one(tmp_path, monkeypatch):
    """As when loader processes start while one of the worker's threads polls the run directory."""
    looking, forked, network_kind = threading.Event(), threading.Event(), mounts.network_kind

    def slowly(path):
        if threading.current_thread() is thread:
            looking.set()
            forked.wait()
        return network_kind(path)

    monkeypatch.setattr(mounts, "network_kind", slowly)
    thread = threading.Thread(target=lambda: open_store(str(tmp_path)).poll_seconds)
    fork = multiprocessing.get_context("fork").Process(target=lambda: open_store(str(tmp_path)).poll_seconds)
    thread.start()
    looking.wait()
    fork.start()
    forked.set()
    thread.join()
    fork.join(60)
    fork.kill()
    assert fork.exitcode == 0
