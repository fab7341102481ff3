import re

from llmflow.gateway.request_ids import IDS_AT_ONCE, request_ids


def test_each_id_has_the_time_of_its_making_and_a_random_part_of_its_own(clock):
    ids, random_parts = request_ids(clock), set()
    for _ in range(3 * IDS_AT_ONCE):
        clock.advance(1)
        made = re.fullmatch(rb"llmf-([0-9a-f]{8})([0-9a-f]{16})", next(ids))
        assert int(made[1], 16) == clock.time()
        random_parts.add(made[2])
    assert len(random_parts) == 3 * IDS_AT_ONCE
