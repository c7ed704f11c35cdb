"""Tests the Arrow field metadata that marks a user's column as "cells", meaning that it came from CSV or a workbook.

The mark lets a later job parse an exported column just as the first job did. It is stored in files, so it must not
change.
"""

import pyarrow as pa

from batchrun.core import own_values


def test_a_stored_column_of_cells_is_recognised():
    stored = pa.field("amount", pa.string(), metadata={"batchrun.cells": "true"})
    assert own_values.is_spreadsheet_column(stored)
    assert own_values.mark_as_spreadsheet_column(pa.field("amount", pa.string())).metadata == stored.metadata
