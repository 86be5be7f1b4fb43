"""When a model counts as pruned, which MLPerf allows only in its open division."""

from collections.abc import Iterable

PRUNED_ZEROS = 0.2  # the share of zeros from which a matrix is pruned. Trained weights have almost none
INT4_ZEROS = 0.1  # added to that for 4-bit weights, in which rounding alone leaves zeros
# Rounding around an outlier can leave a single matrix of a dense model mostly zeros.
PRUNED_PART = 0.1


def is_pruned(parts: Iterable[tuple[float, float]], int4: bool = False) -> bool:
    """`parts` of the model's weights are each a size and the share of it that is zeros."""
    parts, least = list(parts), PRUNED_ZEROS + INT4_ZEROS * int4
    pruned = sum(size for size, zeros in parts if round(zeros - least, 9) >= 0)
    return pruned > PRUNED_PART * sum(size for size, _ in parts)
