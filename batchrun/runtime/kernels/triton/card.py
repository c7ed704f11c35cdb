"""The properties of a GPU that determine grids and block sizes."""

from typing import NamedTuple

import torch

# The registers that one thread may have. Unless it is told so, the assembler sometimes takes fewer and spills.
MAX_REGISTERS = 255


class Card(NamedTuple):
    capability: int  # The compute capability without its dot: 80 is the A100, 89 is Ada, and 90 is Hopper.
    processors: int  # The number of streaming multiprocessors.

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89
