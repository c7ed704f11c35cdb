"""Makes `cpu:1`, `cpu:2` and so on behave like separate GPUs, so that multi-GPU code can be tested on the CPU.

The "host" is plain `cpu`. Operations still compute their real results.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

HOST = torch.device("cpu")
# These operations may copy data between devices.
_COPIES = {"to", "copy_", "tensor"}
_INDEXING = {"__getitem__", "__setitem__"}
# These operations need a tensor's values on the host.
_READS = {"item", "tolist", "numpy", "nonzero", "unique", "cpu", "__bool__", "__int__", "__float__", "__index__"}


class StandInDevices(TorchFunctionMode):
    """Raises AssertionError for an operation that mixes devices, and records host-device synchronisations.

    `waits` lists the name of each operation that would make the host wait for a real GPU. All tensors really lie on
    the CPU. A tensor's "home" is the device that it pretends to be on.
    """

    def __init__(self):
        super().__init__()
        self._homes = WeakIdKeyDictionary()
        self.waits = []
        self.num_uploads = 0  # This counts copies from the host, whether or not they wait.

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        name = function.__name__
        if name == "__get__":  # An attribute of a tensor is being read.
            attribute = function.__self__.__name__
            if attribute == "device":
                return self._home_of(arguments[0])
            if attribute == "is_cpu":
                return self._home_of(arguments[0]) == HOST

        leaves = tree_leaves((arguments, keywords))  # These are all the arguments, with any nesting flattened.
        input_homes = self._input_homes(leaves)
        result_home = _result_home(leaves, input_homes)
        if name == "copy_":
            result_home = self._home_of(arguments[0])

        if name in _COPIES:
            self.num_uploads += _crosses_to_or_from_host(input_homes, result_home)
            is_waiting = _crosses_to_or_from_host(input_homes, result_home) and not keywords.get("non_blocking")
        elif name in _INDEXING and result_home != HOST:
            # A device tensor may be indexed with host tensors, but those must be uploaded, which makes the host wait.
            assert input_homes - {HOST} == {self._homes.get(arguments[0])}, f"{name} mixes {input_homes}"
            is_waiting = HOST in input_homes or _has_list_or_mask(arguments[1]) or _puts_number(name, arguments)
        else:
            assert len(input_homes) <= 1, f"{name} mixes {input_homes}"
            is_waiting = name in _READS and result_home != HOST
        if is_waiting:
            self.waits.append(name)

        result = function(*arguments, **keywords)
        if name == "to" and input_homes != {result_home}:
            result = result.clone()  # `to` may have returned the same tensor, and one tensor cannot have two homes.
        if result_home != HOST and name != "cpu":
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    self._homes[leaf] = result_home
        return result

    def _home_of(self, tensor):
        return self._homes.get(tensor, HOST)

    def _input_homes(self, leaves):
        """Return the homes of the tensors among the arguments. Skip host scalars, which work with any device."""
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return {self._home_of(tensor) for tensor in tensors if tensor.dim() > 0 or tensor in self._homes}


def _result_home(leaves, input_homes):
    """Return the device of an operation's result.

    An explicit device argument decides. Otherwise it is the inputs' device, preferring any other device to the host.
    """
    for leaf in leaves:
        if isinstance(leaf, torch.device):
            return leaf
        if isinstance(leaf, str) and leaf == "cpu":
            return HOST
    return max(input_homes, key=str, default=HOST)  # As text, "cpu:1" comes after "cpu".


def _crosses_to_or_from_host(input_homes, result_home):
    sources = input_homes or {HOST}  # With no tensor inputs, as in `torch.tensor([1])`, the data is on the host.
    devices = sources | {result_home}
    return len(devices) > 1 and HOST in devices


def _has_list_or_mask(index):
    """Return whether indexing would wait: a list must be uploaded, and a mask decides the result's shape."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list) or getattr(part, "dtype", None) == torch.bool for part in parts)


def _puts_number(name, arguments):
    """Return whether a number is assigned at a tensor of indices. PyTorch uploads the number, and waits."""
    if name != "__setitem__" or isinstance(arguments[2], Tensor):
        return False
    return any(isinstance(part, Tensor) for part in tree_leaves(arguments[1]))
