"""From the `using` option and a device to an adapter."""

import importlib

from gapless._core import checks
from gapless._core.extras import require
from gapless._core.spelling import option
from gapless._devices.device import Device
from gapless._devices.gpu import Gpu
from gapless._frameworks.adapter import Adapter

# For each kind of device, the class of each framework that it takes. The first is the default.
_ADAPTERS = {
    "cuda": {
        "cupy": "cupy.CupyAdapter",
        "torch": "torch.TorchAdapter",
        "numba": "numba.NumbaAdapter",
        "jax": "jax.JaxAdapter",
    },
    "cpu": {"numpy": "numpy.NumpyAdapter", "torch": "torch.TorchCpuAdapter"},
    "sim": {"numpy": "sim.SimAdapter", "torch": "torch.TorchSimAdapter"},
}
FRAMEWORKS = ("cupy", "torch", "numba", "jax", "numpy")

_classes: dict[tuple[str, str | None], type] = {}


def adapter_for(device: Device, using: str | None) -> Adapter:
    if using is not None:
        checks.choice("using", using, FRAMEWORKS)
    if (device.kind, using) not in _classes:
        name = using or next(iter(_ADAPTERS[device.kind]))
        _classes[device.kind, using] = _import_class(device, name)
    adapter: Adapter = _classes[device.kind, using](device)
    return adapter


def cupy_extra(device: Device) -> str:
    return "cupy12" if isinstance(device, Gpu) and device.driver.version() < 13000 else "cupy13"


def _import_class(device: Device, name: str) -> type:
    taken = _ADAPTERS[device.kind]
    if name not in taken:
        other = 'device="cpu"' if name == "numpy" else 'device="cuda" on a machine with a GPU'
        raise ValueError(
            f"{option('using', name)} does not work on {device.name}, which takes "
            f"{' or '.join(map(repr, taken))}. Pass one of those, or {other}."
        )
    if name in ("torch", "numba", "jax"):
        require("numba.cuda" if name == "numba" else name, name, f"using={name!r}")
    if device.kind == "cuda" and name != "torch":
        require("cupy", cupy_extra(device), f"using={name!r}", ', or pass using="torch".')
    module, _, cls = taken[name].partition(".")
    found: type = getattr(importlib.import_module(f"gapless._frameworks.{module}"), cls)
    return found
