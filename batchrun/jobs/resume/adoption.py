"""Finds out what produced rows whose identity is on record nowhere, by making their fingerprints again."""

from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts, Identity
from batchrun.io.stored import StoredIndex
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.resume.meaning import Meaning
from batchrun.jobs.workers.devices import choose_devices
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import Load
from batchrun.manifests.hashes import RELEASES_WITH_SPELT_DEFAULTS


def recover_identities(job: Job, folder: OutputFolder, stored: StoredIndex) -> None:
    """Only parts of earlier releases lack their own. It takes the same model, on the same kind of node."""
    if not (unknown := set(stored.fingerprints) - folder.identities().keys()):
        return
    console.say("the record of what produced the stored rows is gone; loading the model to compare their fingerprints")
    meaning = Meaning(job, folder, stored)
    with WorkerPool(choose_devices(job, console.warn)[:1], job.stall_timeout) as pool:
        native_precision = pool.start()
        facts: Facts = meaning.facts
        facts["precision"] = facts["precision"] or native_precision
        (own,) = pool.load(lambda x: Load(meaning.load_config, x.memory_sharers), lambda found: Identity(facts, found))
    earlier = (Identity(facts, own.numerics | {"batchrun": each}) for each in RELEASES_WITH_SPELT_DEFAULTS)
    for identity in (own, *earlier):
        if identity.fingerprint in unknown:
            folder.save_identity(identity)
