"""Measures how alike vectors are, for the students of `quality/students/` and the heads that are saved from them."""

import numpy as np


def squared_distances(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the squared distance of each vector from each centre, as [vectors, centres].

    It is computed in fp64, so that the other rows of a batch change it far too little to change a label.
    """
    vectors = vectors.astype(np.float64)
    centres = centres.astype(np.float64)
    distances = vectors @ (-2 * centres.T)
    distances += np.square(vectors).sum(axis=1)[:, None]
    distances += np.square(centres).sum(axis=1)
    return distances


def gaussian_kernel(vectors: np.ndarray, centres: np.ndarray, gamma: float) -> np.ndarray:
    """Return exp(-gamma * squared distance) for each vector and each centre, as [vectors, centres]."""
    exponents = squared_distances(vectors, centres)
    exponents *= -gamma
    return np.exp(exponents, out=exponents)
