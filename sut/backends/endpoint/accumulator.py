"""One sample's answer, put together from a server's chunks and checked against the server's own counts."""

from __future__ import annotations

from sut.backends.endpoint import evidence
from sut.backends.endpoint.protocols import CompletionRequest, Protocol, ReplyChunk, ServerFailure
from sut.request import Request


class Accumulator:
    """The request gets its first token at once, and its last only when the reply has proved whole.

    An answer is usually one reply. A server that knows no minimum length may give an EOS too early, and the
    answer then takes three: that EOS is dropped, a second reply with EOS banned reaches the minimum, and a
    third goes on from there. An answer that is passed on takes such a second reply, too, for ids that the
    stream omitted and its text does not tell.
    """

    def __init__(self, request: Request, protocol: Protocol, needs_ids: bool) -> None:
        self.request, self._rules, self._needs_ids = request, request.rules, needs_ids
        self._protocol = protocol
        self.unseen = 0  # tokens that the server counted and gave no id for
        self.hidden = 0  # tokens of reasoning that a server of text counted and did not send
        self.by_usage = False  # whether such a server's count stands for the answer's length
        self._ids: list[int] = []
        self._ended = False
        self.is_streamed = True
        self.is_passed_on = False  # a client gets each token as it is added, so none can be corrected
        self.catch_up = 0  # if any, the next reply is to give only so many tokens, and is not streamed
        self.resumes = False  # a stream was given up for the ids that it omitted
        self._least = min(self._rules.min_new_tokens, self._rules.max_new_tokens)
        self._held = max(map(len, self._rules.stop_sequences), default=1)

    def next_completion(self, interval: int = 1) -> CompletionRequest:
        """What to ask the server for next."""
        rules, done = self._rules, len(self._ids) + self.unseen
        most = self.catch_up or rules.max_new_tokens - done
        self._completion = CompletionRequest(
            self.request.prompt.tolist() + self._ids,
            most,
            min(max(self._least - done, 0), most),
            sorted(rules.eos),
            rules.decoding,
            rules.decoding.seed_for(self.request.index),
            rules.stop_sequences,
            1 if rules.stop_sequences else interval,  # only this side sees where a stop sequence ends
            rules.cache_salt,
            self.resumes,
        )
        self._catches_up, self.catch_up = bool(self.catch_up), 0
        self.received, self.told = 0, ReplyChunk([], None)  # all that the reply has said of itself
        self._continuing_bytes = 0  # in the reply's text, those of a character after its first
        return self._completion

    def take(self, chunk: ReplyChunk) -> bool:
        """Adds the chunk. False means hang up: the answer has ended, as at a stop sequence, mid-reply."""
        told, ids, rules = self.told, self._ids, self._rules
        if self._ended and chunk.tokens:
            told.end = "stop"
            return False
        if self.is_passed_on and not (self._protocol.streams_every_id or self._ended or self._restore(chunk)):
            return False
        self.received += len(chunk.tokens)
        self._continuing_bytes += len(chunk.text.encode()) - len(chunk.text)
        self._hear(chunk)
        is_short = len(ids) + len(chunk.tokens) < rules.max_new_tokens
        if is_short and not rules.stop_sequences and rules.eos.isdisjoint(chunk.tokens):
            ids += chunk.tokens
        else:
            for token in chunk.tokens:
                ids.append(token)
                if rules.ends(ids):
                    self._ended = True
                    break
        # The request ends as soon as it is given an ending, so keep back the last tokens, which may become a
        # stop sequence. `settle` must first check the reply, and insert any tokens that came without ids.
        ready = len(ids) - self._held if self._ended else max(len(ids) - self._held + 1, 1)
        if self.is_streamed:  # or else it goes over in one piece, as it came
            self.request.extend(ids[len(self.request.output) : max(ready, 0)])
        if self._ended and not told.end and ids[-1] not in rules.eos and len(ids) < rules.max_new_tokens:
            told.end = "stop"
            return False
        return True

    def _restore(self, chunk: ReplyChunk) -> bool:
        """Puts in the ids that were omitted before the chunk's. False if they must be asked for again.

        They are those of its text, if these are as many as the server counts and end in the id that it gave.
        """
        count = (chunk.generated or 0) - self.received
        # A server that speculates may count ahead of its events.
        if count <= len(chunk.tokens) or self._catches_up or (chunk.text.isascii() and not chunk.end):
            return True
        if chunk.tokens and "\ufffd" not in chunk.text and self._protocol.model.has_tokenizer:
            ids = self._protocol.speller.ids(chunk.text)
            if len(ids) == count and ids[-1:] == chunk.tokens:
                chunk.tokens = ids
                return True
        lacking = self._least - len(self._ids)  # a reply bans the EOS throughout, or not at all
        self.catch_up, self.resumes = min(count, lacking) if lacking > 0 else count, True
        return False

    def _hear(self, chunk: ReplyChunk) -> None:
        told = self.told
        told.end = chunk.end or told.end
        # An event may give only some of the counts, or zeros in their place.
        told.generated = chunk.generated or told.generated
        told.prompt_tokens = chunk.prompt_tokens or told.prompt_tokens
        told.reasoning_tokens = chunk.reasoning_tokens or told.reasoning_tokens
        if chunk.cached_tokens is not None:
            told.cached_tokens = max(told.cached_tokens or 0, chunk.cached_tokens)

    def settle(self) -> None:
        """Checks the reply that has ended, and finishes the request unless it needs another reply."""
        ids, rules, request, told, protocol = self._ids, self._rules, self.request, self.told, self._protocol
        if self.catch_up:  # the stream was given up
            return
        if protocol.may_omit_eos and told.end == "stop" and rules.eos and not self._ended:
            self.take(ReplyChunk([min(rules.eos)], None))  # the model did generate it
        self._check()
        count = len(ids) + self.unseen
        if self._catches_up:
            if not self._ended and count < rules.max_new_tokens:
                return
        elif not self._ended and count < rules.max_new_tokens:
            raise ServerFailure(
                f"cut its answer short, after {count} tokens, with no EOS of --model and no stop sequence"
            )
        elif not protocol.has_minimum and ids and ids[-1] in rules.eos and count <= self._least:
            ids.pop()
            self._ended, self.catch_up = False, self._least - count + 1
            return
        handed = len(request.output)
        if self.unseen:  # so that the count is right
            request.extend([self._filler()] * self.unseen)
        request.extend(ids[handed:])
        request.finish()

    def _filler(self) -> int:
        """An id that cannot end the answer."""
        reserved = self._rules.eos.union(*self._rules.stop_sequences)
        return min(set(range(len(reserved) + 1)) - reserved)

    def _check(self) -> None:
        told, completion, received = self.told, self._completion, self.received
        omissible = 0 if self._protocol.streams_every_id else self._continuing_bytes + evidence.UNSPOKEN
        count = evidence.count_of_ids(told, received, omissible, completion.max_tokens, self._ended)
        evidence.check_prompt_of_ids(told, len(completion.prompt))
        if count > received and self._needs_ids:
            raise ServerFailure(
                f"dropped token ids: it counted {count} tokens and sent {received} ids, and an accuracy "
                "or compliance run needs them all. llama.cpp's stream omits a token that ends inside a "
                "UTF-8 character; Offline is not streamed, and has every id."
            )
        self.unseen += count - received
