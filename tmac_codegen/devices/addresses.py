"""From what a user gives `--device` to the device."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..runtime.errors import TmacError
from .device import Device
from .links import connector, untimeable
from .local import LocalDevice
from .remote import RemoteDevice


def open_device(address: str, arch: str | None = None) -> Device:
    """An emulator is refused unless it is only to check code. `arch` is then that code's, and tells it what to be."""
    if address == "local":
        return LocalDevice()
    device = RemoteDevice(address, connector(address, arch))
    if device.is_emulator and not arch:
        device.close()
        raise untimeable(address)
    return device


@contextlib.contextmanager
def open_devices(address: str) -> Iterator[list[Device]]:
    """One device and, from a farm, all the others that are free. One that is taken meanwhile, or fails, is left out."""
    with contextlib.ExitStack() as stack:
        devices = [stack.enter_context(open_device(address))]

        def another(number: int) -> None:
            with contextlib.suppress(TmacError):
                devices.append(stack.enter_context(open_device(address)))

        with ThreadPoolExecutor(max(1, devices[0].spare)) as threads:
            list(threads.map(another, range(devices[0].spare)))
        if len(names := sorted({device.processor.name for device in devices})) > 1:
            raise TmacError(f"{address} has unlike CPUs ({', '.join(names)}): give each kind a key of its own")
        yield devices
