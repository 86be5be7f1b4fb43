"""For `--device tests.serving.backends:Class`. A prompt's first token may choose a fault."""

import asyncio
import ctypes
import time

from sut import SUT

EOS = 2
ORDERS = ("<say>", "</say>")  # tokens 0 and 1, for Scripted
RAISES, CRASHES, HANGS, FAILS, STRAYS, GIVES_UP, STALLS = range(200, 207)


class Parrot(SUT):
    """Gives back its prompt and an EOS, a token in each step, and then goes round again."""

    batch_size = 64
    step_seconds = 0.001

    def serve(self, inbox):
        running = []
        while running or inbox.wait():
            running += inbox.take(self.batch_size - len(running))
            time.sleep(self.step_seconds)
            for request in running:
                self.step(request)
            running = [request for request in running if not request.done]

    def step(self, request):
        script = [*request.prompt.tolist(), *([EOS] if request.may_stop else [])]
        token = script[len(request.output) % len(script)]
        request.add(token if request.may_stop or token not in request.rules.eos else 20)


class SamplingParrot(Parrot):
    decodings = ("greedy", "sampling")


class Faulty(Parrot):
    def step(self, request):
        order, at_fault = request.prompt[0], len(request.output) == 3
        if at_fault and order == RAISES:
            raise OSError("the card fell off the bus")
        if at_fault and order == CRASHES:
            ctypes.string_at(0)
        if at_fault and order == HANGS:
            ctypes.PyDLL(None).sleep(600)
        if at_fault and order == FAILS:
            request.fail("no room for this one")
        if at_fault and order == GIVES_UP:
            request.finish()
        if at_fault and order == STRAYS:
            request.add(-1)
        if not (at_fault and order == STALLS):
            super().step(request)


class OneAtATime(Faulty):
    """While it holds a request that stalls, no other is answered."""

    batch_size = 1


class Awaiting(Faulty):
    """The same, as an `async def generate`."""

    batch_size = 1
    serve = SUT.serve

    async def generate(self, batch):
        (request,) = batch
        while not request.done:
            await asyncio.sleep(self.step_seconds)
            self.step(request)


class CrashesOnWords(Parrot):
    """For clients that send text: it dies in the middle of its 12th answer."""

    begun = 0

    def step(self, request):
        self.begun += len(request.output) == 4
        if self.begun == 12:
            time.sleep(0.2)
            ctypes.string_at(0)
        super().step(request)


class Scripted(SUT):
    """Says the tokens whose ids its prompt lists between the two ORDERS, and then an EOS."""

    def generate(self, batch):
        for request in batch:
            prompt = request.prompt.tolist()
            listed = prompt[prompt.index(0) + 1 : prompt.index(1)] if 1 in prompt else []
            text = "".join(chr(token - EOS + ord(" ")) for token in listed)  # bytes follow the EOS, from "!"
            script = [int(token) for token in text.split(",") if token.isdigit()]
            self.say(request, [*(script or [20] * request.rules.max_new_tokens), EOS])

    def say(self, request, tokens):
        request.extend(tokens)


class Masked(Scripted):
    """Passes over those of its tokens that the mask bans."""

    decodings = ("greedy", "a token mask")

    def say(self, request, tokens):
        for token in tokens:
            words = request.allowed_tokens()
            if words is None or words[token // 32] >> token % 32 & 1:
                request.add(token)
