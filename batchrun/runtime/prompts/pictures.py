"""Opens a document's images, and works out how many tokens each one takes.

An `Image` is a request's reference to a file. A `Picture` adds the tokens and features that one model gives that image.
"""

import base64
import hashlib
import io
import itertools
import random
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

from batchrun.checkpoints.checkpoint import IMAGE_FILES, Checkpoint
from batchrun.core.errors import ErrorCode, RowError, changed_during_run, one_line
from batchrun.core.requests import Image
from batchrun.runtime.config import ModelConfig

MAX_PIXELS = 100_000_000
_PDF_SCALE = 2  # Pixels per PDF point. A point is 1/72 inch, so pages are rendered at 144 DPI.
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM")


@dataclass(eq=False)
class Picture:
    """An image with its tokens.

    All live prompts that contain the same image share one Picture, so that its features are computed only once.
    """

    image: Image
    serial: int  # A unique number, which keeps the prefix cache from confusing two pictures (see `marks.py`).
    token_ids: list[int]
    grid: tuple[int, int] | None = None  # The rows and columns of tokens, for models with 2D position ids (Qwen).
    features: Any = None  # The vision tower's output, with a row for each image token in `token_ids`.


class _Layout(NamedTuple):
    """The fields of a Picture that follow from the image's size."""

    token_ids: list[int]
    grid: tuple[int, int] | None = None


class PictureReader(ABC):
    """Turns images into pictures for one model."""

    token_id: int  # The model's image token.
    # The text that a chat template writes for an image. If it is empty, `PromptFormat.image` supplies that text.
    placeholder = ""
    has_grid = False  # Whether its pictures have a grid.

    def __init__(self) -> None:
        # The pictures that are still in use, by the file's SHA-256 and the page.
        self._in_use: weakref.WeakValueDictionary[tuple[str, int | None], Picture] = weakref.WeakValueDictionary()
        self._serials = itertools.count()

    def picture(self, image: Image) -> Picture:
        """Return the image's picture. Raises RowError if it cannot be opened, or the model cannot take its size."""
        key = (image.sha256, image.page)
        picture = self._in_use.get(key)
        if picture is None:
            width, height = _checked_size(image)
            try:
                layout = self._layout(width, height)
            except ValueError as error:
                raise _unreadable(image, one_line(error)) from error
            picture = Picture(image, next(self._serials), layout.token_ids, layout.grid)
            self._in_use[key] = picture
        return picture

    @abstractmethod
    def _layout(self, width: int, height: int) -> _Layout:
        """Return the tokens and the grid of a picture of this size."""

    @abstractmethod
    def pixels(self, picture: Picture) -> dict[str, Any]:
        """Return the vision tower's inputs. They are not cached, since they are many times the size of the file."""


class _GridReader(PictureReader):
    """Reads images for Qwen's models, which have one token for each square of a grid over the image."""

    has_grid = True

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        # Unlike the default image processor, the PIL one does not need torchvision.
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

        super().__init__()
        try:
            self._processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        except Exception as error:  # transformers validates with many kinds of exception.
            raise checkpoint.refusal(f"cannot load the image processor: {one_line(error)}") from error
        vision = config.hf_config.vision_config
        processor = self._processor
        processor_sizes = (processor.patch_size, processor.merge_size, processor.temporal_patch_size)
        if processor_sizes != (vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size):
            raise checkpoint.refusal("the image processor's patch sizes are not those of config.json")
        if not self._processor.do_resize:
            raise checkpoint.refusal("the image processor must have do_resize")
        self.token_id = config.hf_config.image_token_id
        self._resize = smart_resize

    def _layout(self, width: int, height: int) -> _Layout:
        token_side = self._processor.patch_size * self._processor.merge_size  # In pixels.
        # Despite their names, these two settings limit the image's area and not its edges.
        min_pixels = self._processor.size["shortest_edge"]
        max_pixels = self._processor.size["longest_edge"]
        new_height, new_width = self._resize(height, width, token_side, min_pixels, max_pixels)
        rows = new_height // token_side
        columns = new_width // token_side
        return _Layout([self.token_id] * (rows * columns), grid=(rows, columns))

    def pixels(self, picture: Picture) -> dict[str, Any]:
        return self._processor(images=[_open(picture.image)], return_tensors="pt")


class _ProcessorReader(PictureReader):
    """Reads images for any other model, through its processor in transformers."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        from transformers import AutoProcessor

        super().__init__()
        try:
            self._processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self.placeholder = str(self._processor.image_token)
            self.token_id = config.hf_config.image_token_id
        except Exception as error:  # transformers validates with many kinds of exception.
            raise ValueError(f"the model's image processor cannot be loaded ({one_line(error)})") from error
        self._tokens_for = lru_cache(maxsize=256)(self._blank_tokens)

    def _layout(self, width: int, height: int) -> _Layout:
        return _Layout(self._tokens_for(width, height))

    def _blank_tokens(self, width: int, height: int) -> list[int]:
        """Return the tokens that the processor gives to a blank image of this size."""
        import PIL.Image

        blank = PIL.Image.new("RGB", (width, height))
        return self._run_processor(blank)["input_ids"][0].tolist()

    def pixels(self, picture: Picture) -> dict[str, Any]:
        inputs = dict(self._run_processor(_open(picture.image)))
        if inputs["input_ids"][0].tolist() != picture.token_ids:
            raise ValueError("the image processor gives pictures of one size different tokens")
        # The attention mask and the ids are for the language model. The vision tower takes all the rest.
        return {name: value for name, value in inputs.items() if name != "attention_mask" and not name.endswith("_ids")}

    def _run_processor(self, opened: Any) -> Any:
        """Return the processor's output for a prompt that is only this PIL image."""
        return self._processor(
            text=[self.placeholder], images=[[opened]], add_special_tokens=False, return_tensors="pt"
        )


def reader_for(checkpoint: Checkpoint, config: ModelConfig) -> PictureReader | None:
    """Return the model's reader, or None if it takes no images or lacks its image processor.

    Raises ValueError if the processor fails to load but the model is still usable for text.
    """
    if not config.reads_images or not any(checkpoint.path_of(name) for name in IMAGE_FILES):
        return None
    if hasattr(config.hf_config, "vision_start_token_id"):  # This identifies Qwen's vision models.
        return _GridReader(checkpoint, config)
    return _ProcessorReader(checkpoint, config)


def sample_image() -> Image:
    """Return an image of noise, for a start-up check. It is a thin strip, so processors cut it into few tiles."""
    import PIL.Image

    width = 224
    height = 56
    noise = random.Random(0).randbytes(len("RGB") * width * height)
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (width, height), noise).save(file, "PNG")
    content = file.getvalue()
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return Image(at=0, sha256=hashlib.sha256(content).hexdigest(), page=None, path=url)


@lru_cache(maxsize=64)
def _checked_size(image: Image) -> tuple[int, int]:
    """Return the width and height. The whole image is decoded, so that a corrupt one fails only its own row."""
    return _open(image).size


@lru_cache(maxsize=1)  # Consecutive pages of a PDF then read and hash the file only once.
def _content(path: str, sha256: str) -> bytes:
    """Return the bytes of a file or a data URL. Raises JobError if they no longer have the request's SHA-256."""
    try:
        content = urlopen(path).read() if path.startswith("data:") else Path(path).read_bytes()
    except OSError:
        content = b""  # A file that has become unreadable is reported as changed.
    if hashlib.sha256(content).hexdigest() != sha256:
        raise changed_during_run(path)
    return content


def _open(image: Image) -> Any:
    """Return the image as a PIL image in RGB. Raises RowError if it cannot be decoded."""
    import PIL

    content = _content(image.path, image.sha256)
    try:
        if image.page is not None:
            return _rendered_page(content, image.page)
        return _decoded(content)
    except PIL.UnidentifiedImageError as error:
        raise _unreadable(image, f"it is none of {', '.join(_FORMATS)}") from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many kinds of exception.
        raise _unreadable(image, one_line(error)) from error


def _rendered_page(pdf_content: bytes, page_index: int) -> Any:
    import pypdfium2

    with pypdfium2.PdfDocument(pdf_content) as pdf:
        page = pdf[page_index]
        width, height = page.get_size()
        _check_pixels(width * _PDF_SCALE, height * _PDF_SCALE)
        return page.render(scale=_PDF_SCALE).to_pil().convert("RGB")


def _decoded(content: bytes) -> Any:
    """Decode an image file's bytes, and rotate the image upright according to its EXIF data."""
    import PIL.Image
    import PIL.ImageOps

    opened = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    _check_pixels(opened.width, opened.height)
    if opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1:
        raise ValueError("it has several pages, and each needs a file of its own")
    return PIL.ImageOps.exif_transpose(opened).convert("RGB")


def _check_pixels(width: float, height: float) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width:.0f} by {height:.0f} pixels, and the limit is {MAX_PIXELS:,}")


def _unreadable(image: Image, problem: str) -> RowError:
    name = "a data URL" if image.path.startswith("data:") else Path(image.path).name
    if image.page is not None:
        name += f", page {image.page + 1},"
    return RowError(ErrorCode.UNREADABLE_IMAGE, "document", f"{name} cannot be used ({problem}); replace or shrink it")
