"""Servers in virtual time. Each turns times of arrival into the answers that a sweep would record."""

import heapq
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Slots:
    """So many places, first come first served. A step takes as long however many of them are in use."""

    places: int
    step: float
    spread: float = 0.3  # of the logarithm of an answer's length
    stalls: float = 0  # the share of requests whose prefill takes ten times as long
    tokens: int = 50

    def lengths(self, count, seed):
        random = np.random.default_rng([seed, 0])
        return np.rint(self.tokens * random.lognormal(-(self.spread**2) / 2, self.spread, count)).clip(2)

    @property
    def capacity(self):
        return self.places / (self.step * (self.tokens + 2 + 27 * self.stalls))

    def answer(self, times, seed):
        tokens = self.lengths(len(times), seed)
        size, luck = np.random.default_rng([seed, 1]).random((len(times), 2)).T
        prefill = 3 * self.step * (0.5 + size) * (1 + 9 * (luck < self.stalls))
        free, starts, work = [0.0] * self.places, [], prefill + self.step * (tokens - 1)
        for at, seconds in zip(times.tolist(), work.tolist(), strict=True):
            starts.append(start := max(at, free[0]))
            heapq.heapreplace(free, start + seconds)
        return table(times, starts + prefill, starts + work, tokens)


@dataclass(frozen=True)
class Batches(Slots):
    """Continuous batching, in which a step takes longer for every sequence in it."""

    each: float = 0

    @property
    def capacity(self):
        return self.places / (self.tokens * (self.step + self.places * self.each))

    def answer(self, times, seed):
        tokens = self.lengths(len(times), seed)
        due, lengths = [*times.tolist(), np.inf], tokens.tolist()
        firsts, ends, running = np.zeros(len(times)), np.zeros(len(times)), []
        now = steps = taken = 0
        while running or taken < len(times):
            step = self.step + self.each * len(running)
            leaves = now + (running[0][0] - steps) * step if running else np.inf
            joins = max(due[taken], now) if len(running) < self.places else np.inf
            steps, now = steps + (min(leaves, joins) - now) / step, min(leaves, joins)
            if joins < leaves:
                heapq.heappush(running, (steps + lengths[taken], taken))
                firsts[taken], taken = now + step, taken + 1
            else:
                ends[heapq.heappop(running)[1]] = now
        return table(times, firsts, ends, tokens)


def table(times, firsts, ends, tokens):
    ttft, tpot = 1000 * (firsts - times), 1000 * (ends - firsts) / (tokens - 1)
    return np.column_stack([times, ends, ttft, tpot, tokens, tokens, 0 * tokens])


def true_rate(server, limits_ms, requests=60_000):
    """The highest at which 99% of very many requests keep each limit."""
    low, high = server.capacity / 2, server.capacity
    for _ in range(8):
        rate, random = (low + high) / 2, np.random.default_rng(1)  # 0 gives the lengths
        answers = server.answer(random.exponential(1 / rate, requests).cumsum(), 0)
        late = [np.mean(answers[:, 2 + (name == "tpot")] > limit) for name, limit in limits_ms.items()]
        low, high = (rate, high) if max(late) <= 0.01 else (low, rate)
    return low
