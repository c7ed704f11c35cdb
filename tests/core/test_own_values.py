"""The marks on columns of the user's own values, which are stored in files.

A column of "cells" came from CSV or a workbook. It is marked, so that a later job reads them as the first did.
"""

import pyarrow as pa

from batchrun.core import own_values


def test_a_stored_column_of_cells_is_recognised():
    stored = pa.field("amount", pa.string(), metadata={"batchrun.cells": "true"})
    assert own_values.holds_cells(stored)
    assert own_values.as_cells(pa.field("amount", pa.string())).metadata == stored.metadata
