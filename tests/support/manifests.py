import numpy as np

from batchrun.jobs.command_line import job_from
from batchrun.jobs.inputs import open_manifest
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading
from batchrun.manifests.scanning import scan_unique


def index_of(path, defaults=None, warn=print, **reading):
    return scan_unique(Manifest(path if isinstance(path, list) else [path], Reading(defaults or {}, **reading), warn))


def requests_of(path, defaults=None, warn=print, **reading):
    """As a run reads them: a scan, then each record again from its place."""
    index = index_of(path, defaults, warn, **reading)
    return [request for _, request in index.requests(np.arange(len(index.entries)))]


def read(path, **flags):
    """The requests and the warnings that these flags give."""
    manifest = open_manifest(job_from({"manifest": path} | flags), warn=lambda warning: None)
    index = scan_unique(manifest)
    return [request for _, request in index.requests(np.arange(len(index.entries)))], manifest.warnings
