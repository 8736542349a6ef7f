"""Makes Ctrl-C and timers reach a main thread that is waiting.

Linux may give a signal to any thread. Python runs handlers only in the main one, and does not wake it for them, so a
wait for a lineage or a worker would last to its end.
"""

import os
import signal
import threading

_NUDGE = signal.SIGURG  # ignored by default, and unused by us. It only interrupts the wait.


def relay_to_main_thread() -> None:
    """Call it once, from the main thread."""
    arrivals, announce = os.pipe()
    os.set_blocking(announce, False)
    signal.signal(_NUDGE, lambda *_: None)
    signal.set_wakeup_fd(announce, warn_on_full_buffer=False)
    main = threading.get_ident()

    def relay() -> None:
        while arrived := os.read(arrivals, 1):
            if arrived[0] != _NUDGE:
                signal.pthread_kill(main, _NUDGE)

    threading.Thread(target=relay, daemon=True).start()
