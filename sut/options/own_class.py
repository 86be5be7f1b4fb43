"""A SUT class given as `device`. The run happens in another process, which finds the class by its name."""

import sys

from qsl import InputError


def device_name(device: object) -> str:
    if isinstance(device, str):
        return device
    if not isinstance(device, type):
        raise InputError(
            "device is a name such as 'cpu', or a subclass of sut.SUT itself, "
            f"not an object of type {type(device).__name__}."
        )
    module, name = device.__module__, device.__name__
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not device:
        raise InputError(
            f"device={name}: the run's own process could not import this class. Define it at the top level "
            "of a module, not in the running script, a notebook or a function, and import it from there."
        )
    return f"{module}:{name}"
