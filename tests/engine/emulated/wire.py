"""Messages between two Pythons that have only numpy in common, and not the same version of it."""

import pickle
from collections import namedtuple
from dataclasses import is_dataclass
from functools import cache

import numpy as np

PLAIN = {int, float, bool, str, bytes, list, tuple, dict, type(None)}


def send(stream, message, number_of):
    """Whatever is not data stays where it is, and goes by the number that `number_of` gives it."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if type(value) in PLAIN:
                return None
            if hasattr(type(value), "__array__"):
                array = np.asarray(value)
                return "array", array.dtype.str, array.shape, array.tobytes()
            if isinstance(value, tuple):
                return "record", value._asdict()
            return ("record", vars(value)) if is_dataclass(type(value)) else ("object", number_of(value))

    Pickler(stream, protocol=4).dump(message)
    stream.flush()


def receive(stream, object_of):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, described):
            match described:
                case "array", dtype, shape, data:
                    return np.frombuffer(data, dtype).reshape(shape).copy()[()]
                case "record", fields:
                    return record_type(*fields)(**fields)
                case "object", number:
                    return object_of(number)

    return Unpickler(stream).load()


@cache
def record_type(*names):
    return namedtuple("Record", names)
