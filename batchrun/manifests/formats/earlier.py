"""The encoding that releases up to 0.3 guessed, with which an output that one of them began goes on."""

import json
import re

from batchrun.manifests.formats.text import UNDECODED, TextFile
from batchrun.manifests.record import Hints

_WORD_WITHOUT_ASCII = re.compile("[^\x00-\x7f]{4,}")


def earlier_encoding(file: TextFile, is_table: bool, hints: Hints) -> str | None:
    """Return the encoding in which those releases read the file, or None if they refused it."""
    unicode_form = json.detect_encoding(file.first_bytes)
    if unicode_form != "utf-8" or not is_table:
        return unicode_form
    num_undecoded = num_not_ascii = num_in_words = 0
    for chunk in file.chunks():
        if not chunk.isascii():
            num_undecoded += len(UNDECODED.findall(chunk))
            num_not_ascii += len(chunk) - len(chunk.encode("ascii", "ignore"))
            num_in_words += sum(map(len, _WORD_WITHOUT_ASCII.findall(chunk)))
    if 2 * num_undecoded <= num_not_ascii:
        return "utf-8"
    if 2 * num_in_words > num_not_ascii:  # No language of Windows-1252 has whole words like that.
        return None
    hints.warn(f"{file.path.name}: it is read as Windows-1252, as when this output was begun; --encoding names another")
    return "cp1252"
