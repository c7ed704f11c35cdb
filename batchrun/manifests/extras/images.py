"""Moves images from separate columns, where vision datasets keep them, into a request's document or chat messages."""

import base64
import re
from typing import Any

from batchrun.core import values
from batchrun.manifests.extras.record import IN_A_TASK, RecordInProgress
from batchrun.manifests.record import Fields, folded

# A column's name like image, photos, img_path or image 2.
IMAGE_NAME = re.compile(r"(image|img|picture|photo)s?([ _-]?(paths?|files?|urls?|[0-9]))?")
FILE_NAME = "file_name"  # Hugging Face ImageFolder datasets give each row's image in this column.
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_IMAGE_TAG = "<image>"  # This marks where an image goes in a message's text.
_PLACEHOLDER = {"type": "image"}  # This marks where an image goes in a message's list of parts.
_WEB_SCHEMES = ("http://", "https://")
_DATA_URL_PREFIX = "data:;base64,"
_MAX_NAME_CHARACTERS = 1000  # A longer string without spaces is taken for a base64 image rather than a file name.


def is_image_column(name: str) -> bool:
    """Return whether a column with this name, which must be trimmed and in lower case, may hold images."""
    return name == FILE_NAME or bool(IMAGE_NAME.fullmatch(name))


def images_in(value: Any) -> list[str]:
    """Return the paths and URLs of the images in a field. Other values, like a Docker image tag, give []."""
    value = values.parsed_list(value)  # A CSV cell may hold a list or an object as text.
    if type(value) is list:
        return [image for item in value for image in images_in(item)]
    if type(value) is dict:  # Hugging Face stores an image as an object.
        return images_in(value.get("bytes") or value.get("path") or value.get("url") or value.get("src"))
    if type(value) is bytes:
        return [_DATA_URL_PREFIX + base64.b64encode(value).decode()]
    if type(value) is not str:
        return []
    if value.startswith("data:") or value.startswith(_WEB_SCHEMES) or _IMAGE_FILE.search(value):
        return [value]
    if len(value) > _MAX_NAME_CHARACTERS and " " not in value:
        return [_DATA_URL_PREFIX + value]
    return []


def use_images(record: RecordInProgress, names: list[str], can_have_document: bool = True) -> None:
    """Add the images in the fields `names` to the record's request, or refuse the run if that cannot be done."""
    fields = record.fields
    is_question = "question" in fields or "questions" in fields
    has_own_text = not is_question or "document" in fields or "document_path" in fields
    if has_own_text:  # If the request has its own text, `file_name` only says which file that text came from.
        names = [name for name in names if folded(name) != FILE_NAME]
    images = [image for name in names for image in images_in(record.metadata[name])]
    if not images or images == [fields.get("document_path")]:
        return
    if type(fields.get("document")) is list or _has_images(fields.get("messages")):
        return  # The request already says where its images go.

    problem = f"the model would not see '{names[0]}'"
    if any(image.startswith(_WEB_SCHEMES) for image in images):
        raise record.refusal(f"{problem}, since images are not fetched", "download them and give their paths")
    if is_question and can_have_document and "document_path" not in fields:
        _put_before_document(fields, images)
    elif not _put_into_chat(record, images):
        remedy = f"give images as parts of 'document' or of a message, or give 'images' in {IN_A_TASK}"
        raise record.refusal(f"{problem}, since it is not clear where they go", remedy)

    # Inline images are too large to store in the metadata of every answer.
    if any(image.startswith("data:") for image in images):
        for name in names:
            del record.metadata[name]


def _put_before_document(fields: Fields, images: list[str]) -> None:
    parts = [{"image": image} for image in images]
    parts.append({"text": fields.get("document", "")})
    fields["document"] = parts


def _put_into_chat(record: RecordInProgress, images: list[str]) -> bool:
    """Put the images into the request's messages, making a prompt into a chat first. Return whether that worked."""
    fields = record.fields
    is_raw = fields.get("raw", record.defaults.get("raw"))  # A raw prompt bypasses the chat template.
    messages: Any = fields.get("messages")
    if "prompt" in fields:
        messages = [{"role": "user", "content": fields["prompt"]}]
    if is_raw or not _is_chat(messages):
        return False
    messages_with_images = _with_images(messages, images)
    if not messages_with_images:
        return False
    fields.pop("prompt", None)
    fields["messages"] = messages_with_images
    return True


def _is_chat(messages: Any) -> bool:
    return type(messages) is list and all(type(message) is dict for message in messages)


def _parts_of(message: Fields) -> list[Any]:
    """Return a message's content as a list of parts, with a placeholder for each image tag in its text."""
    content = message.get("content")
    if type(content) is list:
        return [values.without_nulls(part) if type(part) is dict else part for part in content]
    if type(content) is not str:
        return []
    pieces = re.split(f"({_IMAGE_TAG})", content)  # The capturing group keeps the tags in the result.
    return [_PLACEHOLDER if piece == _IMAGE_TAG else {"text": piece} for piece in pieces]


def _has_images(messages: Any) -> bool:
    """Return whether a chat holds images of its own, and not only placeholders."""
    if not _is_chat(messages):
        return False
    for message in messages:
        if values.IMAGES in message:  # A message that has already been validated keeps its images under this key.
            return True
        for part in _parts_of(message):
            if type(part) is dict and ("image" in part or "image_url" in part):
                return True
    return False


def _is_placeholder(part: Any) -> bool:
    return type(part) is dict and part.get("type") == "image"


def _with_images(messages: list[Fields], images: list[str]) -> list[Fields] | None:
    """Return the messages with each placeholder replaced by an image, or None if the two counts differ.

    If the chat has no placeholders and exactly one user message, the images go at the start of that message.
    """
    contents = [_parts_of(message) for message in messages]
    num_placeholders = sum(_is_placeholder(part) for parts in contents for part in parts)
    user_turns = [index for index, message in enumerate(messages) if message.get("role") == "user"]
    if num_placeholders == 0 and len(user_turns) == 1:
        (turn,) = user_turns
        contents[turn] = [_PLACEHOLDER] * len(images) + contents[turn]
    elif num_placeholders != len(images):
        return None

    remaining_images = iter(images)
    filled_messages = []
    for message, parts in zip(messages, contents, strict=True):
        content = [{"image": next(remaining_images)} if _is_placeholder(part) else part for part in parts]
        filled_messages.append(message | {"content": content})
    return filled_messages
