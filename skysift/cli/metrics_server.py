"""The Prometheus endpoint of `serve` and `train --watch`."""

from prometheus_client import start_http_server

from skysift_core.errors import InsecureTransportError, InvalidAddressError
from skysift_core.rpc.security import is_loopback
from skysift_core.rpc.server import parse_address


def start_metrics_server(address: str, *, allow_remote: bool) -> None:
    """Serve the default registry at HOST:PORT, which must be loopback unless `allow_remote`."""
    host, port = parse_address(address)
    if not (allow_remote or is_loopback(address)):
        raise InsecureTransportError(
            f"--metrics {address} is reachable from other machines; "
            "use 127.0.0.1, or pass --insecure"
        )
    try:
        start_http_server(port, host)
    except OSError as error:
        raise InvalidAddressError(
            f"cannot serve metrics on {address} ({error.strerror}); choose another --metrics"
        ) from None
