"""The texts that a submission of either suite carries."""

import re

REHEARSAL = "This is a rehearsal, and no MLPerf submission."
MARKER = "NOT-A-SUBMISSION.md"


def plain(text: object) -> str:
    """As one line of Markdown, in which nothing is markup."""
    return re.sub(r"[\\`*<\[|]|^#|&(?=#?\w+;)", r"\\\g<0>", " ".join(str(text).split()))


def rehearsal_marker(deviations: list[str]) -> str:
    return f"# Not a submission\n\n{REHEARSAL}\n\n" + "".join(f"- {each}\n" for each in deviations)
