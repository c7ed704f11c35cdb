"""Builds inputs that several test files share: lines of an OpenAI Batch file, small PDFs, and reader options."""

from batchrun.manifests.record import Hints

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = [{"role": "user", "content": "the"}]


def batch_line(custom_id, url=CHAT, **options):
    """Return a Batch file line whose request body has `options`. A chat's messages default to MESSAGES."""
    body = {"model": "gpt-x"}
    if url == CHAT:
        body["messages"] = MESSAGES
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body | options}


def gold_file_hints():
    """Return reader options ("hints") for a file of gold answers, to which flags like --encoding do not apply."""
    return Hints(
        sought=["id"], as_json=(), names_classes=True, encoding=None, columns=[], table=None, warn=print, layouts={}
    )


def save_pdf(path, *page_texts):
    """Save a PDF with one line of text on each page."""
    # PDF objects are numbered from 1: the catalogue, the list of pages, and then each page followed by its content.
    # "N 0 R" is a reference to object N.
    page_object_numbers = [3 + 2 * index for index in range(len(page_texts))]
    page_refs = " ".join(f"{number} 0 R" for number in page_object_numbers)
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(page_texts)}/Kids[{page_refs}]>>"]
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for number, text in zip(page_object_numbers, page_texts, strict=True):
        drawing = f"BT /F 9 Tf 5 20 Td ({text}) Tj ET"  # Draw the text at (5, 20) in font F at 9 points.
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 120 40]{font}/Contents {number + 1} 0 R>>")
        objects.append(f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream")
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in enumerate(objects, 1))
    path.write_text(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF\n")
