import sys

from warpsmith.errors import NEEDS_LINUX


def main() -> None:
    if sys.platform == "win32":  # the commands cannot even be imported: they use POSIX signals
        print(f"error: {NEEDS_LINUX}", file=sys.stderr)
        sys.exit(2)
    try:
        from warpsmith.cli import app, signals

        signals.relay_to_main_thread()
        app.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
