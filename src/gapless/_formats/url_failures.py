"""Errors for URLs. Those of a storage library are never passed on, since they quote credentials."""

import errno
import os
from types import ModuleType

from gapless._core.errors import MissingExtra
from gapless._core.extras import install_command

WEB_PAGE = rb"(?i)\s*<(!doctype html|html[\s>])"


class IgnoredRange(ValueError):
    """A server has begun to send all of a file for a part of it."""


def require_protocol(fsspec: ModuleType, protocol: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        fix = f"Run: {install_command('url')}" if protocol.startswith("http") else error
        raise MissingExtra(f"{protocol}:// needs a package that is not installed. {fix}") from None
    except ValueError:
        raise ValueError(
            f"fsspec knows no {protocol}://. Pass the URL of a file; for frames that arrive over "
            "a network, use gapless.frames."
        ) from None


def failure(url: str, error: BaseException) -> OSError:
    """Say why, from an error's type and numbers alone. EIO stands for a failure that may pass."""
    import ssl  # these are slow to import
    from http import HTTPStatus

    # Over HTTP, fsspec reports any failure to look at a file as its absence.
    cause = (
        error.__cause__ if url.startswith("http") and isinstance(error, FileNotFoundError) else None
    )
    error = cause or error
    if isinstance(error, IgnoredRange):
        return OSError(errno.ENOTSUP, "The server ignores ranges. Download the file", url)
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = "Check the host's name, or name its authority's certificate in SSL_CERT_FILE"
        return OSError(errno.EPROTO, f"The server's certificate is not trusted. {fix}", url)
    status, number = getattr(error, "status", None), getattr(error, "errno", 0)
    reason = type(error).__name__
    if status in list(HTTPStatus):
        reason = f"{status} {HTTPStatus(status).phrase}"
    elif isinstance(error, TimeoutError):
        reason = "the server has stopped answering"
    elif isinstance(error, ssl.SSLError):  # its number is not the system's
        reason = "an error of TLS, as from a server that has no https"
    elif number in errno.errorcode:
        reason = os.strerror(number)
    if status == 404 or isinstance(error, FileNotFoundError):
        return OSError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if status in (401, 403) or isinstance(error, PermissionError):
        fix = "Check the credentials, in the URL or in storage_options"
        return OSError(errno.EACCES, f"The server refuses ({reason}). {fix}", url)
    refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    if refused or isinstance(error, TypeError | ValueError | ImportError):
        fix = "Check the URL and storage_options"
        return OSError(errno.EINVAL, f"The request is not valid ({reason}). {fix}", url)
    fix = "Check the connection and the server, and run again"
    return OSError(errno.EIO, f"The transfer failed ({reason}). {fix}", url)
