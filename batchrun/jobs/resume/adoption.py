"""Recovers the identities of stored rows after the output's state folder has been deleted.

An identity describes the model and the software that produced a row. The row stores only its hash, the fingerprint.
So if loading the job's model gives the same fingerprint, that model produced the row.

Only the result files of earlier releases need this. Newer files embed their rows' identities.
"""

from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Identity
from batchrun.io.stored import StoredIndex
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.resume.model_identity import ModelIdentity
from batchrun.jobs.workers.devices import choose_devices
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import Load
from batchrun.manifests.hashes import RELEASES_WITH_SPELT_DEFAULTS


def recover_identities(job: Job, folder: OutputFolder, stored: StoredIndex) -> None:
    """Rebuild and save the missing identities. This succeeds only with the same model on the same kind of machine."""
    unknown_fingerprints = set(stored.fingerprints) - folder.identities().keys()
    if not unknown_fingerprints:
        return
    console.say("the record of what produced the stored rows is gone; loading the model to compare their fingerprints")
    current = _identity_on_this_node(job, ModelIdentity(job, folder, stored))

    # An identity includes batchrun's version, so also try the versions whose files did not embed identities.
    candidates = [current]
    for release in RELEASES_WITH_SPELT_DEFAULTS:
        candidates.append(Identity(current.model, current.numerics | {"batchrun": release}))
    for identity in candidates:
        if identity.fingerprint in unknown_fingerprints:
            folder.save_identity(identity)


def _identity_on_this_node(job: Job, model_identity: ModelIdentity) -> Identity:
    """Load the model in one worker, and return the identity that its rows would have."""
    first_assignment = choose_devices(job, console.warn)[0]
    with WorkerPool([first_assignment], job.stall_timeout) as pool:
        native_precision = pool.start()
        model_identity.settle_precision(native_precision)
        (identity,) = pool.load(
            lambda assignment: Load(model_identity.load_config, assignment.memory_sharers),
            lambda numerics: Identity(model_identity.facts, numerics),
        )
    return identity
