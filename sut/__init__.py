"""Run a language model under MLPerf Inference's LoadGen, and score it."""

import lazy_loader

from qsl import InputError

# __init__.pyi lists the public names. Each is imported on first use, so that a command starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["InputError"]
