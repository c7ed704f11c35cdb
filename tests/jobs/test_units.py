import random

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.workers.units import UnitQueue


def test_scattered_rows_of_one_document_meet_in_one_unit_and_none_is_lost():
    documents = [f"document {number % 40}" for number in range(1000)]
    random.Random(0).shuffle(documents)
    work = [(n, (str(n), None), Query(Settings(), document=text, question="q")) for n, text in enumerate(documents)]
    queue = UnitQueue(iter(work), len(work), num_workers=3)
    units = list(iter(queue.take, []))
    assert sorted(number for unit in units for number, _, _ in unit) == list(range(1000))
    assert len(units) > 3 and sum(len({query.document for _, _, query in unit}) for unit in units) == 40
