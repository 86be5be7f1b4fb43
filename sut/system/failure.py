"""Failures that need no traceback."""

import errno


class RunFailure(RuntimeError):
    """Its message is whole: it names the place and the cause."""


def is_out_of_room(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
