import signal
import threading

from launcher.base.bell import Bell


def test_a_wait_ends_even_if_its_time_is_up_as_it_begins():
    assert not any(Bell().wait(1e-6) for _ in range(20_000))


def test_rings_before_the_wait_are_heard_once():
    bell = Bell()
    bell.ring()
    bell.ring()
    assert [bell.wait(0), bell.wait(0)] == [True, False]


def test_a_signal_handler_wakes_the_thread_that_it_interrupts():
    bell = Bell()
    before = signal.signal(signal.SIGUSR1, lambda *_: bell.ring())
    try:
        threading.Thread(target=signal.pthread_kill, args=(threading.get_ident(), signal.SIGUSR1)).start()
        assert bell.wait(60)
    finally:
        signal.signal(signal.SIGUSR1, before)
