"""Let `kill` and a closed terminal end a command as Ctrl-C does: in order, and cleaning up."""

import signal


def interrupt_on_termination() -> None:
    def interrupt(*_: object) -> None:
        # Inside `asyncio.run`, the handler of SIGINT cancels the main task where a bare exception would strand it.
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under `nohup`.
        signal.signal(signal.SIGHUP, interrupt)
