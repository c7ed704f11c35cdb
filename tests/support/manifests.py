"""Reads manifests (a job's input files) for tests, in the way that a run does.

A scan first builds an index, whose entries say where in the file each request's record lies. Then each record is read
again from there. `ParseOptions` holds the options for parsing a manifest, such as the default settings and the task.
"""

import numpy as np

from batchrun.jobs.command_line import job_from
from batchrun.jobs.inputs import open_manifest
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import ParseOptions
from batchrun.manifests.scanning import scan_unique


def index_of(path, defaults=None, warn=print, **reading):
    """Return the index of a file or a list of files. The keywords are fields of `ParseOptions`."""
    paths = path if isinstance(path, list) else [path]
    manifest = Manifest(paths, ParseOptions(defaults or {}, **reading), warn)
    return scan_unique(manifest)


def requests_of(path, defaults=None, warn=print, **reading):
    """Return the requests of a file or a list of files. The keywords are fields of `ParseOptions`."""
    return _all_requests(index_of(path, defaults, warn, **reading))


def read(path, **flags):
    """Return the requests and the warnings from reading the manifest at `path` with these command-line flags."""
    job = job_from({"manifest": path} | flags)
    manifest = open_manifest(job, warn=lambda warning: None)
    requests = _all_requests(scan_unique(manifest))
    return requests, manifest.warnings


def _all_requests(index):
    every_entry = np.arange(len(index.entries))
    return [request for _, request in index.requests(every_entry)]
