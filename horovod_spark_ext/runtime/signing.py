"""Authenticates bytes before they are unpickled, with a secret that only one launch knows.

The driver draws the secret. It reaches a worker inside Spark's task or the backend's call, and then through
a pipe, so whoever can write to the store or to a worker's port still cannot make a message that passes.
"""

from __future__ import annotations

import hmac

SECRET_BYTES = 32
SIGNATURE_BYTES = 32

# Processes that no backend started share no secret. With this one, a signature only reveals damage.
NO_SECRET = bytes(SECRET_BYTES)

_secret = NO_SECRET


class SignatureError(RuntimeError):
    """Bytes were not signed by this launch, or were changed afterwards."""


def set_secret(secret: bytes) -> None:
    """Make ``secret`` the default of ``sign`` and ``verify`` in this worker process."""
    global _secret
    _secret = secret


def sign(data: bytes, secret: bytes | None = None) -> bytes:
    """Put an HMAC-SHA256 signature of ``SIGNATURE_BYTES`` in front of ``data``.

    Args:
        data: What is to be sent.
        secret: The key. By default that of the launch which runs this worker.

    Returns:
        The signature, followed by ``data``.
    """
    return hmac.digest(secret or _secret, data, "sha256") + data


def verify(signed: bytes | memoryview, secret: bytes | None = None) -> bytes:
    """Check and remove the signature that ``sign`` added.

    Args:
        signed: Exactly what ``sign`` returned, with no padding.
        secret: The key. By default that of the launch which runs this worker.

    Returns:
        The data that was signed.

    Raises:
        SignatureError: If the signature is not that of the data.
    """
    signature, data = memoryview(signed)[:SIGNATURE_BYTES], memoryview(signed)[SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(secret or _secret, data, "sha256")):
        raise SignatureError(
            "A message from another worker does not carry this launch's signature, so it was not loaded. "
            "It was damaged on its way, or someone else sent it: check who can reach the workers' ports."
        )
    return bytes(data)
