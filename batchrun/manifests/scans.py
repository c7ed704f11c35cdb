"""Tells whether a page of a PDF shows something that its text layer lacks."""

import pypdfium2
from pypdfium2 import raw

_MOST_STAMP_CHARACTERS = 80  # A page number, or the line that a fax or a scanner adds.
_LEAST_SCANNED_SHARE = 0.7  # Of the page's area.
_MOST_BLANK_SEGMENTS = 100  # A frame or a few rules. Text that was turned into outlines has far more.


def is_scan(page: pypdfium2.PdfPage, text: str) -> bool:
    """A blank page is none, and nor is a scan that has been through OCR."""
    if len(text.strip()) > _MOST_STAMP_CHARACTERS:
        return False
    images = list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    if not text.strip():
        paths = page.get_objects([raw.FPDF_PAGEOBJ_PATH])
        return bool(images) or sum(map(raw.FPDFPath_CountSegments, paths)) > _MOST_BLANK_SEGMENTS
    render_modes = map(raw.FPDFTextObj_GetTextRenderMode, page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
    if raw.FPDF_TEXTRENDERMODE_INVISIBLE in render_modes:  # OCR lays such text over the picture.
        return False
    bounds = [image.get_bounds() for image in images]
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return covered >= _LEAST_SCANNED_SHARE * page.get_width() * page.get_height()
