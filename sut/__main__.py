"""The entry point of `sut` and `python -m sut`."""

import sys

from sut.system.streams import guard_streams


def main() -> None:
    try:
        from sut import cli  # here, so that Ctrl-C during the import is quiet too

        guard_streams(stdout_holds_results=True)
        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
