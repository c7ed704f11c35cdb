import numpy as np

from batchrun.manifests.index import scan_unique
from batchrun.manifests.manifest import Manifest


def index_of(path, defaults=None, warn=print):
    return scan_unique(Manifest(path if isinstance(path, list) else [path], defaults or {}, warn))


def requests_of(path, defaults=None, warn=print):
    """As a run reads them: a scan, then each record again from its place."""
    index = index_of(path, defaults, warn)
    return [request for _, request in index.requests(np.arange(len(index.entries)))]
