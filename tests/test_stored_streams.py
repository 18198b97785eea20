"""Runs that a release stopped inside a lap of another library's stream. test_stored_on_ray.py has Ray Data.

`frozen/streams-1.tar.gz` also holds those libraries' own states, so a failure may come from a new version of one.
"""

import pytest
import stored_work

STREAMS = [
    "hugging-face",
    "unshuffled-hugging-face",
    "webdataset",
    "webdataset-that-counts-epochs",
    "torchdata-stream",
    "torchdata-indexed",
]


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stored_run_continues_inside_a_lap_of_its_stream(lab, stream, capfd):
    stored_work.assert_continues(stored_work.unpack(lab, "streams-1")["runs"][stream], capfd)
