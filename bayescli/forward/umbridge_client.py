"""An HTTP client for version 1.0 of the UM-Bridge protocol."""

import json
import re
import socket
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, override
from urllib.parse import urlsplit

from bayescli.core.deadline import check_deadline
from bayescli.core.errors import ModelError, SpecError
from bayescli.core.redaction import find_secrets, get_private_url_parts, get_public_url, redact_text
from bayescli.forward.concurrency import POLL_SECONDS
from bayescli.forward.external import ModelCallError
from bayescli.parallel.workers import get_concurrent_task_count

# `Info` needs no run of the model, even behind a load balancer.
_INFO_TIMEOUT_SECONDS = 10.0
# A serial server continues with a request that has timed out. It has this multiple of `timeout` to finish it.
_RECOVERY_TIMEOUT_FACTOR = 10
# An error message quotes this much of the server's response.
_QUOTED_CHARACTERS = 300


class UmBridgeClient:
    """Sends requests from any number of threads.

    Servers are serial by default, so a request may wait behind earlier ones. Therefore `timeout` applies only to
    the oldest pending request, and counts from the end of the latest other one.
    """

    def __init__(self, url: str, timeout: float, config: dict[str, Any]) -> None:
        """Prepare requests to `url`. `config` is used only to redact its values from error messages."""
        self._connection_class, self._host, self._port, self._path = _parse_url(url)
        self._public_url = get_public_url(url)
        self._secrets = find_secrets(get_private_url_parts(url), config)
        # Each other run of a batch has its own client, which may have one request in the server's queue.
        self._timeout = timeout * get_concurrent_task_count()
        self._lock = threading.Lock()
        self._pending: list[_Exchange] = []
        self._last_end_time = 0.0
        # The body of the first evaluation that succeeded, which is repeated to test whether the server is free.
        self._probe_body: dict[str, Any] | None = None
        self._is_unresponsive = False

    def request(self, endpoint: str, body: dict[str, Any] | None, cancellation: threading.Event | None = None) -> Any:
        """Return the decoded response. A failed request raises `ModelCallError`, and a lost server `ModelError`."""
        timeout = self._timeout if body else min(self._timeout, _INFO_TIMEOUT_SECONDS)
        exchange = self._create_exchange(endpoint, body)
        with self._lock:
            self._pending.append(exchange)
        try:
            if not self._run_exchange(exchange, timeout, cancellation):
                self._wait_until_free(cancellation)
                raise ModelCallError(f"the server timed out after {timeout:g} s")
        finally:
            with self._lock:
                self._last_end_time = time.monotonic()
                self._pending.remove(exchange)
        response = self._decode_response(endpoint, exchange)
        if endpoint == "Evaluate" and self._probe_body is None:
            self._probe_body = body
        return response

    def _create_exchange(self, endpoint: str, body: dict[str, Any] | None) -> _Exchange:
        connection = self._connection_class(self._host, self._port, timeout=None)
        return _Exchange(connection, f"{self._path}/{endpoint}", body)

    def _run_exchange(self, exchange: _Exchange, timeout: float, cancellation: threading.Event | None) -> bool:
        """Return whether `exchange` ended within `timeout` seconds, not counting its wait behind other requests."""
        start_time = time.monotonic()
        exchange.start()
        try:
            while not exchange.has_ended.wait(POLL_SECONDS):
                check_deadline()
                if cancellation and cancellation.is_set():
                    raise CancelledError
                self._check_server_responds()
                with self._lock:
                    is_queued = exchange in self._pending[1:]
                    if not is_queued and time.monotonic() > max(start_time, self._last_end_time) + timeout:
                        return False
            return True
        finally:
            exchange.abort()

    def _wait_until_free(self, cancellation: threading.Event | None) -> None:
        """Wait until the server has finished a request that timed out, so that the next ones do not fail behind it."""
        if self._probe_body is not None:
            probe = self._create_exchange("Evaluate", self._probe_body)
            has_ended = self._run_exchange(probe, _RECOVERY_TIMEOUT_FACTOR * self._timeout, cancellation)
            self._is_unresponsive = not has_ended
            self._check_server_responds()

    def _check_server_responds(self) -> None:
        if self._is_unresponsive:
            raise ModelError(
                f"a request to {self._public_url} timed out after {self._timeout:g} s, and the server then did not "
                f"respond for {_RECOVERY_TIMEOUT_FACTOR * self._timeout:g} s. Restart it, and bound the "
                "unknowns or increase `timeout`."
            )

    def _decode_response(self, endpoint: str, exchange: _Exchange) -> Any:
        if exchange.error:
            cause = redact_text(str(getattr(exchange.error, "strerror", None) or exchange.error), self._secrets)
            if exchange.socket is None:
                raise ModelError(f"no UM-Bridge server responds at {self._public_url} ({cause}). Start it.")
            raise ModelCallError(f"the server closed the connection ({cause})")
        text = exchange.text
        with suppress(ValueError, KeyError, TypeError):
            if exchange.status == HTTPStatus.OK:
                # The Python server writes numbers as Python does, which is not always JSON.
                json_text = re.sub(r"(?<=[\[ ,])nan\b", "NaN", text)
                return json.loads(re.sub(r"(?<=[\[ ,-])inf\b", "Infinity", json_text))
            text = str(json.loads(text)["error"]["message"])
        quotation = " ".join(redact_text(text, self._secrets).split())[:_QUOTED_CHARACTERS]
        raise ModelCallError(f"the server responded to {endpoint} with status {exchange.status}: {quotation}")


class _Exchange(threading.Thread):
    """One HTTP request and its response. It blocks in its own thread, so that its timeout can be extended."""

    def __init__(self, connection: HTTPConnection, path: str, body: dict[str, Any] | None) -> None:
        super().__init__(daemon=True)
        self._connection = connection
        self._path = path
        self._body = json.dumps(body) if body else None
        self._is_aborted = False
        self.has_ended = threading.Event()
        # The socket is None until the connection is established.
        self.socket: socket.socket | None = None
        self.error: Exception | None = None
        self.status = 0
        self.text = ""

    @override
    def run(self) -> None:
        try:
            self._connection.connect()
            self.socket = self._connection.sock
            if not self._is_aborted:
                method = "POST" if self._body else "GET"
                self._connection.request(method, self._path, self._body, {"Content-Type": "application/json"})
                response = self._connection.getresponse()
                self.status = response.status
                self.text = response.read().decode(errors="replace")
        except (OSError, HTTPException, UnicodeError) as error:
            self.error = error
        finally:
            self._connection.close()
            self.has_ended.set()

    def abort(self) -> None:
        """End the exchange if it is still waiting."""
        self._is_aborted = True
        if self.socket and not self.has_ended.is_set():
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)


def _parse_url(url: str) -> tuple[type[HTTPConnection], str, int, str]:
    """Return the connection class, the host, the port and the path."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.username or parts.password:
            raise SpecError("UM-Bridge has no login, so the url cannot contain a user name or password. Remove them.")
        if parts.scheme in ("http", "https") and parts.hostname and re.fullmatch("[!-~]+", url):
            connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            return connection_class, parts.hostname, parts.port or connection_class.default_port, parts.path.rstrip("/")
    raise SpecError("this is not a valid server address. Write it as in http://localhost:4242.")
