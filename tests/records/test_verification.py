"""Before a resume, the ranks divide the checksumming of a checkpoint."""

import harness
import kit
import pytest

from runner.records import manifests

SHARD = "train.shard=true params.noisy=false"
_rank = harness._rank


def noting_rank(*arguments):
    """A forked rank that notes the files which it checksums."""
    file_damage = manifests.file_damage

    def noting(folder, files, tick):
        kit.note("checked", [folder.name, list(files)])
        return file_damage(folder, files, tick)

    manifests.file_damage = noting
    _rank(*arguments)


@pytest.mark.parametrize(("before", "after"), [(2, 2), pytest.param(3, 2, marks=pytest.mark.soak)])
def test_each_shard_is_read_by_one_rank_and_all_pass_over_a_damaged_one(lab, monkeypatch, before, after):
    run = lab.train("raw", f"{SHARD} train.length=3steps", ranks=before)
    sound, last = run.checkpoints[-2:]
    (run.dir / last.folder / "shards/__1_0.distcp").write_bytes(b"torn")
    monkeypatch.setattr(harness, "_rank", noting_rank)
    run = lab.train("raw", f"{SHARD} train.length=4steps", ranks=after)
    log = (run.dir / "attempts/0002/rank-0.log").read_text()
    assert "shards/__1_0.distcp does not match" in log and f"Resuming from step {sound.step}" in log
    read = [next(files for name, files in lab.notes("checked", rank) if name == sound.name) for rank in range(after)]
    assert sorted(read[0] + read[1]) == sorted(sound.files)
    assert [name for name in read[1] if name.startswith("shards/")] == ["shards/__1_0.distcp"]
