"""Opens a document's images, and works out how many tokens each one takes."""

import hashlib
import io
import itertools
import weakref
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from batchrun.checkpoints.checkpoint import IMAGE_FILES, Checkpoint
from batchrun.errors import ErrorCode, RowError, changed_during_run, one_line
from batchrun.requests import Image
from batchrun.runtime.config import ModelConfig

MAX_PIXELS = 100_000_000
_PDF_SCALE = 2  # 144 dots an inch.
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM")


@dataclass(eq=False)
class Picture:
    """There is one for each distinct image while any prompt holds it, so its features are computed once."""

    image: Image
    serial: int
    rows: int  # Of tokens.
    columns: int
    features: Any = None


class PictureReader:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        # The variant that does not need torchvision.
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

        try:
            self._processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        except Exception as error:  # transformers validates with many kinds of exception.
            raise checkpoint.refusal(f"cannot load the image processor: {one_line(error)}") from error
        vision = config.stock.vision_config
        patches = self._processor.patch_size, self._processor.merge_size, self._processor.temporal_patch_size
        if patches != (vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size):
            raise checkpoint.refusal("the image processor's patch sizes are not those of config.json")
        if not self._processor.do_resize:
            raise checkpoint.refusal("the image processor must have do_resize")
        self.token_id: int = config.stock.image_token_id
        self._resize = smart_resize
        self._alive: weakref.WeakValueDictionary[tuple[str, int | None], Picture] = weakref.WeakValueDictionary()
        self._serials = itertools.count()

    @staticmethod
    def is_offered(checkpoint: Checkpoint, config: ModelConfig) -> bool:
        return config.reads_images and any((checkpoint.folder / n).exists() for n in IMAGE_FILES)

    def picture(self, image: Image) -> Picture:
        picture = self._alive.get((image.sha256, image.page))
        if picture is None:
            side, size = self._processor.patch_size * self._processor.merge_size, self._processor.size
            width, height = _checked_size(image)
            try:
                height, width = self._resize(height, width, side, size["shortest_edge"], size["longest_edge"])
            except ValueError as error:
                raise _unreadable(image, one_line(error)) from error
            picture = Picture(image, next(self._serials), height // side, width // side)
            self._alive[image.sha256, image.page] = picture
        return picture

    def patches(self, picture: Picture) -> dict[str, Any]:
        """Made only when the tower needs them, since they are many times the size of the file."""
        return self._processor(images=[_open(picture.image)], return_tensors="pt")


@lru_cache(maxsize=1024)
def _checked_size(image: Image) -> tuple[int, int]:
    return _open(image).size


@lru_cache(maxsize=1)  # For the pages of a PDF.
def _content(path: str, sha256: str) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError:
        content = b""
    if hashlib.sha256(content).hexdigest() != sha256:
        raise changed_during_run(path)
    return content


def _open(image: Image) -> Any:
    import PIL.Image
    import PIL.ImageOps

    def check(width: float, height: float) -> None:
        if width * height > MAX_PIXELS:
            raise ValueError(f"it has {width:.0f} by {height:.0f} pixels, and the limit is {MAX_PIXELS:,}")

    content = _content(image.path, image.sha256)
    try:
        if image.page is not None:
            import pypdfium2

            with pypdfium2.PdfDocument(content) as pdf:
                page = pdf[image.page]
                check(*(side * _PDF_SCALE for side in page.get_size()))
                return page.render(scale=_PDF_SCALE).to_pil().convert("RGB")
        opened = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
        check(*opened.size)
        if opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1:
            raise ValueError("it has several pages, and each needs a file of its own")
        return PIL.ImageOps.exif_transpose(opened).convert("RGB")
    except PIL.UnidentifiedImageError as error:
        raise _unreadable(image, f"it is none of {', '.join(_FORMATS)}") from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many kinds of exception.
        raise _unreadable(image, one_line(error)) from error


def _unreadable(image: Image, problem: str) -> RowError:
    name = Path(image.path).name + ("" if image.page is None else f", page {image.page + 1},")
    return RowError(ErrorCode.UNREADABLE_IMAGE, "document", f"{name} cannot be used ({problem}); replace or shrink it")
