"""Guesses a file's encoding as releases up to 0.3 did, so that an output which one of them began can be resumed."""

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

    # These count characters of the file, read as UTF-8.
    num_not_ascii = 0
    num_undecoded = 0
    num_in_words_without_ascii = 0
    for chunk in file.chunks():
        if not chunk.isascii():
            num_not_ascii += len(chunk) - len(chunk.encode("ascii", "ignore"))
            num_undecoded += len(UNDECODED.findall(chunk))
            num_in_words_without_ascii += sum(map(len, _WORD_WITHOUT_ASCII.findall(chunk)))

    is_mostly_utf8 = 2 * num_undecoded <= num_not_ascii
    if is_mostly_utf8:
        return "utf-8"
    # No language of Windows-1252 has whole words without an ASCII letter.
    is_other_alphabet = 2 * num_in_words_without_ascii > num_not_ascii
    if is_other_alphabet:
        return None
    hints.warn(f"{file.path.name}: it is read as Windows-1252, as when this output was begun; --encoding names another")
    return "cp1252"
