"""scripts/peers/limit.py: the machine's peaks, which the scripts' shares and limits rest on."""

import pytest

from scripts.peers import limit


class SharedHost:
    """Its memory gives 85 GB/s, but 52 during a slow spell. Each look at it takes half a second."""

    now, spell = 0, (0, 0)

    def monotonic(self):
        return self.now

    def peak_operations(self):
        return self.peak_bandwidth() * 10

    def peak_bandwidth(self):
        self.now += 0.5
        return 52e9 if self.spell[0] <= self.now <= self.spell[1] else 85e9


@pytest.mark.parametrize("spells", [[(0, 4), (26, 30)], [(0, 25), (0, 0)], [(0, 0), (10, 99)]])
def test_a_slow_spell_does_not_lower_the_peaks(spells, monkeypatch):
    monkeypatch.setattr(limit, "time", host := SharedHost())
    peaks = limit.Peaks(host)
    for spell in spells:
        host.spell = spell
        peaks.probe()
        host.now += 20  # the run
    assert (peaks.operations, peaks.bandwidth) == (850e9, 85e9)


def test_a_peak_that_the_run_has_passed_gives_no_figure():
    assert (limit.unbeaten(28, 31), limit.unbeaten(48, 31)) == (None, 48)
    assert limit.share_of(85e9, 60e9, "GB/s") == "60.0 GB/s (71% of 85.0)"
    assert limit.share_of(52e9, 60e9, "GB/s") == f"60.0 GB/s (its share is {limit.BEATEN})"
