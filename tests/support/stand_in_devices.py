"""Makes `cpu:1`, `cpu:2` and so on behave as separate devices, with real arithmetic."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

HOST = torch.device("cpu")
_READS = {"item", "tolist", "numpy", "nonzero", "unique", "cpu", "__bool__", "__int__", "__float__", "__index__"}


class StandInDevices(TorchFunctionMode):
    """Fails an operation that mixes devices, and lists in `waits` each one that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self._homes = WeakIdKeyDictionary()
        self.waits = []

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = named or {}, function.__name__
        given = tree_leaves((arguments, named))
        tensors = [each for each in given if isinstance(each, Tensor)]
        homes = {self._homes.get(each, HOST) for each in tensors if each.dim() or each in self._homes}
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            home = self._homes.get(arguments[0], HOST)
            return home if function.__self__.__name__ == "device" else home == HOST
        named_devices = [torch.device(each) for each in given if isinstance(each, torch.device) or _is_host(each)]
        home = named_devices[0] if named_devices else max(homes, key=str, default=HOST)

        if name in ("to", "copy_", "tensor"):
            home = self._homes.get(arguments[0], HOST) if name == "copy_" else home
            ends = {home, *(homes or [HOST])}
            if len(ends) > 1 and HOST in ends and not named.get("non_blocking"):
                self.waits.append(name)
        elif name in ("__getitem__", "__setitem__") and home != HOST:
            assert homes - {HOST} == {self._homes.get(arguments[0])}, f"{name} mixes {homes}"
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            if HOST in homes or any(isinstance(x, list) or getattr(x, "dtype", None) == torch.bool for x in index):
                self.waits.append(name)
        else:
            assert len(homes) <= 1, f"{name} mixes {homes}"
            if name in _READS and home != HOST:
                self.waits.append(name)

        result = function(*arguments, **named)
        if name == "to" and homes != {home}:
            result = result.clone()
        for each in tree_leaves(result) if home != HOST and name != "cpu" else ():
            if isinstance(each, Tensor):
                self._homes[each] = home
        return result


def _is_host(value):
    return isinstance(value, str) and value == "cpu"
