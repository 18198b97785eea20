"""A sweep's journal, when several events share a write."""

from runner.records.journal import PART_EVENTS, Journal
from runner.storage import open_store


def test_events_in_one_write_are_all_stored_at_its_end_and_none_is_lost_between_two_parts(tmp_path):
    store = open_store(tmp_path)
    journal = Journal(store)
    events = [{"event": "nudge", "number": number} for number in range(2 * PART_EVENTS + 1)]
    for first, last in [(0, 2), (2, PART_EVENTS), (PART_EVENTS, len(events))]:
        with journal.in_one_write():
            for event in events[first:last]:
                journal.append(event)
            assert Journal(store).events == events[: last // PART_EVENTS * PART_EVENTS]
        assert Journal(store).events == events[:last]
