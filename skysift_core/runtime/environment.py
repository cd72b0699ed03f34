"""The only module that reads or sets environment variables. Each is read when it is used."""

import os
from collections.abc import Mapping
from pathlib import Path

from skysift_core.errors import InvalidOptionError


def set_default_variables(defaults: Mapping[str, str]) -> None:
    """Set each variable in `defaults` unless the user has set it."""
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def get_encoder_directory() -> Path | None:
    """Return SKYSIFT_ENCODERS, the directory of pretrained weights on an offline host."""
    directory = os.environ.get("SKYSIFT_ENCODERS")
    return Path(directory) if directory else None


def is_float32_forced() -> bool:
    """Return whether SKYSIFT_PRECISION turns half precision off."""
    precision = os.environ.get("SKYSIFT_PRECISION")
    if precision and precision != "float32":
        raise InvalidOptionError(
            f"SKYSIFT_PRECISION is {precision!r}; set it to float32, or unset it"
        )
    return bool(precision)


def get_security_path(option: str) -> str | None:
    """Return the default for a security option: SKYSIFT_TLS_CERT for "tls_cert", and so on."""
    return os.environ.get(f"SKYSIFT_{option.upper()}") or None


def get_s3_endpoint() -> str | None:
    """Return AWS_ENDPOINT_URL, the address of an S3-compatible server."""
    return os.environ.get("AWS_ENDPOINT_URL")


def is_s3_anonymous() -> bool:
    """Return whether AWS_NO_SIGN_REQUEST asks for unsigned S3 requests, as GDAL interprets it."""
    return os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE", "ON")
