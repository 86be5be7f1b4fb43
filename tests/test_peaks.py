"""scripts/peers/limit.py: the machine's peaks, which the scripts' shares and limits rest on."""

import pytest

from scripts.peers import limit
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.models import read_config
from sut.engine.models.decoder import Model
from sut.engine.weights.checkpoint import RandomWeights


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


def test_a_token_reads_the_bytes_that_int4_is_packed_in():
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "vocab_size": 256}
    model = read_config({"model_type": "llama", "num_hidden_layers": 1, **sizes})
    kernels = CpuKernels("int4", 1)
    for has_trellis in {False, kernels.has_trellis}:
        kernels.has_trellis = has_trellis
        Model(model, RandomWeights(), kernels)
        packed = kernels.packed_bytes["int4_trellis" if has_trellis else "int4"]
        exact_head = 2 * model.vocab * model.hidden  # of which a token reads four rows
        assert limit.decode_bytes(model, kernels) == pytest.approx(packed - exact_head, rel=0.025)
