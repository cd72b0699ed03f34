"""TLS, client certificates and bearer tokens, for clients and servers."""

import hmac
import ipaddress
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from skysift_core.errors import (
    InsecureTransportError,
    InvalidOptionError,
    InvalidPathError,
    MalformedFileError,
    UnauthenticatedError,
)
from skysift_core.runtime import environment

SYSTEM_AUTHORITIES = "system"
"""The value of `tls_ca` that selects the public certificate authorities."""

_TOKEN_PATTERN = re.compile(r"[\x21-\x7e]{16,4096}")


def is_loopback(address: str) -> bool:
    """Return whether HOST:PORT or unix:PATH is reachable only from this machine."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


@dataclass(frozen=True)
class _Credentials:
    """The settings that clients and servers share. Construction validates the files."""

    tls_cert: str | None = None
    """The path of this peer's PEM certificate."""
    tls_key: str | None = None
    """The path of the certificate's private key."""
    token_file: str | None = None
    """The path of a file that contains the bearer token."""
    insecure: bool = False
    """Whether to allow an unprotected connection on an address other than loopback."""
    token: str = field(default="", init=False, repr=False)

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidOptionError("only one of `tls_cert` and `tls_key` is set; set both")
        if self.tls_cert and self.tls_key:
            _validate_key_pair(self.tls_cert, self.tls_key)
        if self.token_file:
            object.__setattr__(self, "token", _read_token(self.token_file))


@dataclass(frozen=True)
class ServerSecurity(_Credentials):
    """How a server encrypts connections and authenticates its callers."""

    tls_client_ca: str | None = None
    """The path of the authority that must have signed each client's certificate."""

    @classmethod
    def from_environment(
        cls,
        *,
        tls_cert: str | None = None,
        tls_key: str | None = None,
        tls_client_ca: str | None = None,
        token_file: str | None = None,
        insecure: bool = False,
    ) -> Self:
        """Build the settings, reading each path that is None from SKYSIFT_TLS_CERT and so on."""
        paths = _apply_environment_defaults(
            tls_cert=tls_cert, tls_key=tls_key, tls_client_ca=tls_client_ca, token_file=token_file
        )
        return cls(insecure=insecure, **paths)

    def require_secure_address(self, address: str) -> None:
        """Require TLS and authentication, unless `address` is loopback or `insecure` is set."""
        if self.tls_client_ca and not self.tls_cert:
            raise InvalidOptionError(
                "`tls_client_ca` requires TLS; set `tls_cert` and `tls_key` too"
            )
        is_protected = self.tls_cert and (self.token or self.tls_client_ca)
        if not (is_protected or self.insecure or is_loopback(address)):
            raise InsecureTransportError(
                f"{address} is reachable from other machines; listen on 127.0.0.1, or set "
                "`tls_cert` and `tls_key` with `token_file` or `tls_client_ca`, or set `insecure` "
                "on a trusted network"
            )

    def bind_port(self, server: grpc.Server, address: str) -> int:
        """Bind `server` to `address`, with TLS if it is configured, and return the port."""
        self.require_secure_address(address)
        if not (self.tls_cert and self.tls_key):
            return server.add_insecure_port(address)
        key_pair = Path(self.tls_key).read_bytes(), Path(self.tls_cert).read_bytes()
        credentials = grpc.ssl_server_credentials(
            [key_pair],
            root_certificates=_read_optional_file(self.tls_client_ca),
            require_client_auth=bool(self.tls_client_ca),
        )
        return server.add_secure_port(address, credentials)

    def verify_token(self, authorization: str) -> None:
        """Check a call's `authorization` header against the token, if the server has one."""
        scheme, _, token = authorization.partition(" ")
        token_matches = hmac.compare_digest(token.strip().encode(), self.token.encode())
        if self.token and not (token_matches and scheme.lower() == "bearer"):
            raise UnauthenticatedError(
                "the bearer token is missing or wrong; set `token_file` to the service's token"
            )


@dataclass(frozen=True)
class ClientSecurity(_Credentials):
    """How a client verifies a server and authenticates itself."""

    tls_ca: str | None = None
    """The path of the server's authority, or `SYSTEM_AUTHORITIES`. Setting it enables TLS."""

    @classmethod
    def from_environment(
        cls,
        *,
        tls_ca: str | None = None,
        tls_cert: str | None = None,
        tls_key: str | None = None,
        token_file: str | None = None,
        insecure: bool = False,
    ) -> Self:
        """Build the settings, reading each path that is None from SKYSIFT_TLS_CA and so on."""
        paths = _apply_environment_defaults(
            tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key, token_file=token_file
        )
        return cls(insecure=insecure, **paths)

    def build_channel_credentials(self, address: str) -> grpc.ChannelCredentials | None:
        """Return the TLS credentials for a channel to `address`, or None for plaintext.

        Raises:
            InsecureTransportError: A token or a certificate is set, TLS is off, and `address` is
                on another machine.
        """
        if self.tls_ca:
            authority_path = None if self.tls_ca == SYSTEM_AUTHORITIES else self.tls_ca
            return grpc.ssl_channel_credentials(
                root_certificates=_read_optional_file(authority_path),
                private_key=_read_optional_file(self.tls_key),
                certificate_chain=_read_optional_file(self.tls_cert),
            )
        if (self.token or self.tls_cert) and not (self.insecure or is_loopback(address)):
            raise InsecureTransportError(
                f"calls to {address} would not be encrypted; set `tls_ca`, "
                "or set `insecure` on a trusted network"
            )
        return None

    def build_headers(self) -> dict[str, str]:
        """Return the metadata that carries the bearer token, which is empty without a token."""
        return {"authorization": f"Bearer {self.token}"} if self.token else {}


def _apply_environment_defaults(**paths: str | None) -> dict[str, Any]:
    return {
        option: environment.get_security_path(option) if path is None else path
        for option, path in paths.items()
    }


def _validate_key_pair(certificate_path: str, key_path: str) -> None:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate_path, key_path, password="")
    except OSError as error:
        error_class = MalformedFileError if isinstance(error, ssl.SSLError) else InvalidPathError
        raise error_class(
            f"{certificate_path} and {key_path} cannot be loaded ({error.strerror}); set "
            "`tls_cert` to a PEM certificate and `tls_key` to its key, with no passphrase"
        ) from None


def _read_token(path: str) -> str:
    token = Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    if not _TOKEN_PATTERN.fullmatch(token):
        raise MalformedFileError(
            f"{path} does not contain a valid token; write 16 or more ASCII characters with "
            "no spaces, such as the output of 'openssl rand -hex 32'"
        )
    return token


def _read_optional_file(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None


NO_SERVER_SECURITY = ServerSecurity()
NO_CLIENT_SECURITY = ClientSecurity()
