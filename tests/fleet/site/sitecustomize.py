"""For every Python process of the test cluster: nothing but loopback, and the driver double where it is asked for."""

import os
import sys


def _loopback_only(event, arguments):
    target = arguments[1] if event == "socket.connect" else arguments if event == "socket.getaddrinfo" else None
    if isinstance(target, tuple) and target[0] not in (None, "", "127.0.0.1", "::1", "localhost", os.uname().nodename):
        with open(os.environ["FLEET_REFUSALS"], "a") as file:
            print(target[0], sys.argv[0], file=file)
        raise PermissionError(f"a test may not reach {target[0]}")


sys.addaudithook(_loopback_only)
if (
    any(word.startswith("warpsmith.device.") for word in sys.orig_argv[-4:])
    and "torch.distributed.run" not in sys.orig_argv
):
    import fake_cuda

    with open(os.environ["FLEET_FAULT"]) as file:
        os.environ["FAKE_CUDA_FAULT"] = file.read()
    fake_cuda.install(setattr)
