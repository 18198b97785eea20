"""The record of the installed packages."""

import importlib.metadata

from runner.lifecycle import provenance


def test_the_packages_are_those_that_python_finds_whatever_the_layout_of_their_metadata(tmp_path, monkeypatch):
    files = {
        "usual-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: usual\nVersion: 1.0\n\nVersion: not this\n",
        "reordered-2.dist-info/METADATA": "Metadata-Version: 2.1\nVersion: 2.0\nSummary: x\nName: reordered\n",
        "egg.egg-info/PKG-INFO": "Metadata-Version: 1.0\nName: egg\nVersion: 3.0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    records = [each.metadata for each in importlib.metadata.distributions()]
    found = provenance.packages()
    assert found == {record["Name"]: record["Version"] for record in records if "Name" in record}
    assert [found[name] for name in ("usual", "reordered", "egg")] == ["1.0", "2.0", "3.0"]
