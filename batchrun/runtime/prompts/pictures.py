"""Opens a document's images, and works out how many tokens each one takes."""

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
from typing import Any
from urllib.request import urlopen

from batchrun.checkpoints.checkpoint import IMAGE_FILES, Checkpoint
from batchrun.core.errors import ErrorCode, RowError, changed_during_run, one_line
from batchrun.core.requests import Image
from batchrun.runtime.config import ModelConfig

MAX_PIXELS = 100_000_000
_PDF_SCALE = 2  # 144 dots an inch.
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM")


@dataclass(eq=False)
class Picture:
    """There is one for each distinct image while any prompt holds it, so its features are computed once."""

    image: Image
    serial: int
    token_ids: list[int]
    grid: tuple[int, int] | None = None  # Rows and columns of tokens, if its positions follow them.
    features: Any = None  # One for each of its tokens that is the model's image token.


class PictureReader(ABC):
    token_id: int
    placeholder = ""  # What a chat template writes for an image part. Empty if the prompt format has all of it.
    has_grid = False

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[tuple[str, int | None], Picture] = weakref.WeakValueDictionary()
        self._serials = itertools.count()

    def picture(self, image: Image) -> Picture:
        picture = self._alive.get((image.sha256, image.page))
        if picture is None:
            size = _checked_size(image)
            try:
                picture = Picture(image, next(self._serials), *self._layout(*size))
            except ValueError as error:
                raise _unreadable(image, one_line(error)) from error
            self._alive[image.sha256, image.page] = picture
        return picture

    @abstractmethod
    def _layout(self, width: int, height: int) -> tuple[list[int], tuple[int, int] | None]:
        """The tokens and the grid of a picture of this size."""

    @abstractmethod
    def pixels(self, picture: Picture) -> dict[str, Any]:
        """The tower's inputs. Made only when it needs them, since they are many times the size of the file."""


class _GridReader(PictureReader):
    """Qwen's."""

    has_grid = True

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        # The variant that does not need torchvision.
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

        super().__init__()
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
        self.token_id, self._resize = config.stock.image_token_id, smart_resize

    def _layout(self, width: int, height: int) -> tuple[list[int], tuple[int, int] | None]:
        side, size = self._processor.patch_size * self._processor.merge_size, self._processor.size
        rows, columns = (
            x // side for x in self._resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        )
        return [self.token_id] * (rows * columns), (rows, columns)

    def pixels(self, picture: Picture) -> dict[str, Any]:
        return self._processor(images=[_open(picture.image)], return_tensors="pt")


class _ProcessorReader(PictureReader):
    """Any other model's, through its own processor."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        from transformers import AutoProcessor

        super().__init__()
        try:
            self._processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self.placeholder, self.token_id = str(self._processor.image_token), config.stock.image_token_id
        except Exception as error:  # transformers validates with many kinds of exception.
            raise ValueError(f"the model's image processor cannot be loaded ({one_line(error)})") from error
        self._tokens_for = lru_cache(maxsize=256)(self._blank_tokens)

    def _layout(self, width: int, height: int) -> tuple[list[int], tuple[int, int] | None]:
        return self._tokens_for(width, height), None

    def _blank_tokens(self, width: int, height: int) -> list[int]:
        import PIL.Image

        return self._processed(PIL.Image.new("RGB", (width, height)))["input_ids"][0].tolist()

    def pixels(self, picture: Picture) -> dict[str, Any]:
        found = dict(self._processed(_open(picture.image)))
        if found["input_ids"][0].tolist() != picture.token_ids:
            raise ValueError("the image processor gives pictures of one size different tokens")
        return {name: each for name, each in found.items() if name != "attention_mask" and not name.endswith("_ids")}

    def _processed(self, opened: Any) -> Any:
        return self._processor(
            text=[self.placeholder], images=[[opened]], add_special_tokens=False, return_tensors="pt"
        )


def reader_for(checkpoint: Checkpoint, config: ModelConfig) -> PictureReader | None:
    """Raises ValueError if only text can be used, for a reason that the user may mend."""
    if not (config.reads_images and any(map(checkpoint.path_of, IMAGE_FILES))):
        return None
    return (_GridReader if hasattr(config.stock, "vision_start_token_id") else _ProcessorReader)(checkpoint, config)


def sample_image() -> Image:
    """Noise, for a start-up check. It is a strip, which makes few tiles."""
    import PIL.Image

    width, height, file = 224, 56, io.BytesIO()
    PIL.Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return Image(0, hashlib.sha256(file.getvalue()).hexdigest(), None, url)


@lru_cache(maxsize=64)
def _checked_size(image: Image) -> tuple[int, int]:
    return _open(image).size


@lru_cache(maxsize=1)  # For the pages of a PDF.
def _content(path: str, sha256: str) -> bytes:
    try:
        content = urlopen(path).read() if path.startswith("data:") else Path(path).read_bytes()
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
    name = "a data URL" if image.path.startswith("data:") else Path(image.path).name
    name += "" if image.page is None else f", page {image.page + 1},"
    return RowError(ErrorCode.UNREADABLE_IMAGE, "document", f"{name} cannot be used ({problem}); replace or shrink it")
