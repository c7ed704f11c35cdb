"""Images in a field of their own, as datasets for vision models have them."""

import base64
import re
from typing import Any

from batchrun.core import values
from batchrun.manifests.extras.record import IN_A_TASK, Draft
from batchrun.manifests.record import Fields, folded

IMAGE_NAME = re.compile(r"(image|img|picture|photo)s?([ _-]?(paths?|files?|urls?|[0-9]))?")
FILE_NAME = "file_name"  # An image folder on the Hugging Face hub names each row's image so.
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_TAG = "<image>"
_PLACE = {"type": "image"}  # A part of a message that only says where an image goes.
_LONGEST_NAME = 1000  # In characters. A longer text is more likely an image in base64.


def names_image(name: str) -> bool:
    """Return whether a column of this folded name may hold images."""
    return name == FILE_NAME or bool(IMAGE_NAME.fullmatch(name))


def images_in(value: Any) -> list[str]:
    """Return the paths and URLs of the images in a field. Some other value, like a container's tag, has none."""
    value = values.parsed_list(value)
    if type(value) is list:
        return [image for item in value for image in images_in(item)]
    if type(value) is dict:
        return images_in(value.get("bytes") or value.get("path") or value.get("url") or value.get("src"))
    if type(value) is bytes:
        return ["data:;base64," + base64.b64encode(value).decode()]
    if type(value) is not str:
        return []
    if value.startswith(("data:", "http://", "https://")) or _IMAGE_FILE.search(value):
        return [value]
    return ["data:;base64," + value] if len(value) > _LONGEST_NAME and " " not in value else []


def use_images(draft: Draft, names: list[str], can_have_document: bool = True) -> None:
    """Show the model the images in these fields: before the document, or where the chat has places for them."""
    fields = draft.fields
    if "question" not in fields or "document" in fields or "document_path" in fields:
        names = [name for name in names if folded(name) != FILE_NAME]  # Beside a text, it only says where that is from.
    images = [image for name in names for image in images_in(draft.metadata[name])]
    if not images or images == [fields.get("document_path")]:
        return
    problem = f"the model would not see '{names[0]}'"
    if type(fields.get("document")) is list or _has_images(fields.get("messages")):
        return  # The request places its images itself.
    if any(image.startswith(("http://", "https://")) for image in images):
        raise draft.refusal(f"{problem}, since images are not fetched", "download them and give their paths")
    is_raw = fields.get("raw", draft.defaults.get("raw"))
    is_question = "question" in fields or "questions" in fields
    chat: Any = [{"role": "user", "content": fields["prompt"]}] if "prompt" in fields else fields.get("messages")
    if is_question and can_have_document and "document_path" not in fields:
        fields["document"] = [*({"image": image} for image in images), {"text": fields.get("document", "")}]
    elif _is_chat(chat) and not is_raw and (placed := _with_images(chat, images)):
        fields.pop("prompt", None)
        fields["messages"] = placed
    else:
        remedy = f"give images as parts of 'document' or of a message, or give 'images' in {IN_A_TASK}"
        raise draft.refusal(f"{problem}, since it is not clear where they go", remedy)
    if any(image.startswith("data:") for image in images):  # They are too large to store with every answer.
        for name in names:
            del draft.metadata[name]


def _is_chat(messages: Any) -> bool:
    return type(messages) is list and all(type(message) is dict for message in messages)


def _parts(message: Fields) -> list[Any]:
    """Return a message's content as parts, with one for each place of an image."""
    content = message.get("content")
    if type(content) is list:
        return [values.without_nulls(part) if type(part) is dict else part for part in content]
    if type(content) is not str:
        return []
    pieces = re.split(f"({_TAG})", content)
    return [_PLACE if piece == _TAG else {"text": piece} for piece in pieces]


def _has_images(messages: Any) -> bool:
    if not _is_chat(messages):
        return False
    parts = [part for message in messages for part in _parts(message) if type(part) is dict]
    has_part = any("image" in part or "image_url" in part for part in parts)
    return has_part or any(values.IMAGES in message for message in messages)


def _is_place(part: Any) -> bool:
    return type(part) is dict and part.get("type") == "image"


def _with_images(messages: list[Fields], images: list[str]) -> list[Fields] | None:
    """Return None unless there is a place for each image, or only one message of the user's."""
    contents = [_parts(message) for message in messages]
    num_places = sum(_is_place(part) for parts in contents for part in parts)
    user_turns = [at for at, message in enumerate(messages) if message.get("role") == "user"]
    if num_places == 0 and len(user_turns) == 1:
        contents[user_turns[0]][:0] = [_PLACE] * len(images)
    elif num_places != len(images):
        return None
    waiting = iter(images)
    return [
        message | {"content": [{"image": next(waiting)} if _is_place(part) else part for part in parts]}
        for message, parts in zip(messages, contents, strict=True)
    ]
