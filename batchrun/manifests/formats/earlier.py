"""Guesses a file's encoding as releases up to 0.3 did, so that the jobs which they started can be resumed."""

import json
import re

from batchrun.manifests.formats.text import UNDECODED, TextFile
from batchrun.manifests.record import Hints

_NON_ASCII_RUN = re.compile("[^\x00-\x7f]{4,}")


def earlier_encoding(file: TextFile, is_table: bool, hints: Hints) -> str | None:
    """Return the encoding in which those releases read the file, or None if they refused it."""
    detected_encoding = json.detect_encoding(file.first_bytes)  # This detects UTF-16, UTF-32 and byte-order marks.
    # Only a CSV or TSV table that looks like plain UTF-8 can turn out to be Windows-1252.
    if detected_encoding != "utf-8" or not is_table:
        return detected_encoding

    # Read the file as UTF-8 and count its characters. Each invalid byte is one undecoded, non-ASCII character.
    num_not_ascii = 0
    num_undecoded = 0
    num_in_non_ascii_runs = 0
    for chunk in file.chunks():
        if not chunk.isascii():
            num_not_ascii += len(chunk) - len(chunk.encode("ascii", "ignore"))
            num_undecoded += len(UNDECODED.findall(chunk))
            num_in_non_ascii_runs += sum(map(len, _NON_ASCII_RUN.findall(chunk)))

    is_mostly_utf8 = 2 * num_undecoded <= num_not_ascii
    if is_mostly_utf8:
        return "utf-8"
    # The languages that use Windows-1252 have ASCII letters in their words. If most non-ASCII characters come in runs
    # of four or more, the text is in another script, such as Cyrillic.
    is_other_alphabet = 2 * num_in_non_ascii_runs > num_not_ascii
    if is_other_alphabet:
        return None
    hints.warn(f"{file.path.name}: it is read as Windows-1252, as when this output was begun; --encoding names another")
    return "cp1252"
