import gc
import sys

from warpsmith.errors import NEEDS_LINUX


def main() -> None:
    if sys.platform == "win32":  # the commands cannot even be imported: they use POSIX signals
        print(f"error: {NEEDS_LINUX}", file=sys.stderr)
        sys.exit(2)
    gc.set_threshold(50_000)  # at the default of 700, collections take a third of the time that the imports do
    try:
        from warpsmith.cli import app, signals

        signals.relay_to_main_thread()
        app.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
