from types import SimpleNamespace

from sut.harness.loads import open_loop


def test_a_stall_during_a_look_does_not_put_off_the_next(monkeypatch):
    clock = SimpleNamespace(now=0.0, thread_time=lambda: 0.0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(open_loop, "time", clock)
    sent = []

    def gives_up():
        clock.sleep(0 if clock.now else 5)
        return clock.now > 10.5

    open_loop.send_on_schedule(SimpleNamespace(drain=lambda: None), range(200), sent.append, gives_up)
    assert sent == list(range(11))
