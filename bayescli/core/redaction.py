"""Redaction of the model settings that may contain credentials from everything that is written or printed.

These are the arguments of a `command`, and the `config` and all but the host of the `url` of a `umbridge` model.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

_PRIVATE_KEYS = ("command", "url", "config")
# In hexadecimal digits. These 64 bits suffice to distinguish the values within one project.
_DIGEST_LENGTH = 16
_DIGEST = re.compile(rf"sha256-[0-9a-f]{{{_DIGEST_LENGTH}}}")
_URL = re.compile(r"(?P<scheme>\w+://)?(?P<user>[^/?#]*@)?(?P<host>[^/?#]*)(?P<rest>.*)", re.DOTALL)
# A digest would not hide so short a number, since every candidate can be tried.
_SHORT_VALUE = re.compile(r"true|false|null|(?=.{1,8}\Z)[-+]?[0-9.]+([eE][-+]?[0-9]+)?")
# Shorter text occurs in a message by chance.
_MIN_SECRET_LENGTH = 4
# Inside a longer value, such as a script or a header, a credential is a run of these characters.
_TOKEN = re.compile(r"[\w.+~%-]{6,}")
_ORDINARY_WORD = re.compile(r"--[\w-]+|[A-Z]?[a-z]{1,9}\.?")


def redact_spec(value: Any, key: str = "") -> Any:
    """Return a copy of a spec, or of its value at the dotted `key`, with a digest for each private setting.

    A redacted spec is returned unchanged.
    """
    parts = key.split(".")
    if "forward" in parts[:-1] and parts[0] != "inputs":
        setting, *inner_parts = parts[parts.index("forward") + 1 :]
        is_program = [setting, *inner_parts] == ["command", "0"]
        if setting in _PRIVATE_KEYS and not is_program:
            return _redact_item(value) if inner_parts else _redact_setting(setting, value)
    if isinstance(value, dict):
        return {name: redact_spec(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list) and parts[-1] == "observations":
        return [redact_spec(item, f"{key}.{index}") for index, item in enumerate(value)]
    return value


def redact_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the values of one run of a sweep, by dotted key, with a digest for each private one."""
    return {key: redact_spec(value, key) for key, value in settings.items()}


def redact_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a stored `summary` without private settings, in its spec or in the messages that quote a model."""
    spec = summary.get("spec")
    redacted_spec = redact_spec(spec)
    if redacted_spec == spec:
        return summary
    models = list(_find_models(spec))
    secrets = find_secrets(
        [model.get("command", [])[1:] for model in models],
        [model.get("config") for model in models],
        [get_private_url_parts(model.get("url", "")) for model in models],
    )
    checks = [check | {"message": redact_text(check["message"], secrets)} for check in summary["checks"]]
    return summary | {"spec": redacted_spec, "checks": checks}


def get_program_name(program: str) -> str:
    """Return the file name of `program`, without any options that were typed into the same list item."""
    return os.path.basename(program.partition(" -")[0])


def get_public_url(url: str) -> str:
    """Return the scheme, host and port of `url`."""
    parts = _split_url(url)
    return parts["scheme"] + parts["host"]


def get_private_url_parts(url: str) -> list[str]:
    """Return the user information of `url`, its path with the query, and each component of those."""
    parts = _split_url(url)
    return [parts["user"], parts["rest"], *re.split(r"[/?#&:@]", f"{parts['user']}{parts['rest']}")]


def find_secrets(*values: Any) -> list[str]:
    """Return the strings that `redact_text` must hide for these private values, the longest first."""
    secrets: set[str] = set()
    for text in _iterate_strings(values):
        if re.fullmatch(r"\{(input|output|spec_dir)\}\S*|--[\w-]+", text):
            continue
        # A program may print only the value of --key=value or -kvalue.
        secrets.update([text, unquote(text), text.partition("=")[2]])
        if re.match(r"-\w", text):
            secrets.add(text[2:])
        secrets.update(token for token in _TOKEN.findall(text) if not _ORDINARY_WORD.fullmatch(token))
    long_secrets = [text for text in secrets if len(text) >= _MIN_SECRET_LENGTH and not _SHORT_VALUE.fullmatch(text)]
    return sorted(long_secrets, key=lambda text: (-len(text), text))


def redact_text(text: str, secrets: Iterable[str]) -> str:
    """Return the output of a program or server without the `secrets` that it echoes."""
    pattern = "|".join(map(re.escape, secrets))
    return re.sub(pattern, "***", text) if pattern else text


def _compute_digest(value: Any) -> str:
    if isinstance(value, str) and _DIGEST.fullmatch(value):
        return value
    return f"sha256-{hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_DIGEST_LENGTH]}"


def _redact_setting(setting: str, value: Any) -> Any:
    if setting == "command" and isinstance(value, list) and value:
        is_redacted = len(value) == 2 and _DIGEST.fullmatch(str(value[1]))
        return value if is_redacted else [get_program_name(str(value[0])), _compute_digest(value)]
    if setting == "url" and isinstance(value, str):
        parts = _split_url(value)
        private_text = parts["user"] + parts["rest"].strip("/")
        return f"{get_public_url(value)}/{_compute_digest(private_text)}" if private_text else value
    if setting == "config" and isinstance(value, dict):
        return {"digest": _compute_digest(value["digest"] if list(value) == ["digest"] else value)} if value else value
    return value if value is None else _compute_digest(value)


def _redact_item(value: Any) -> Any:
    """Redact one argument or one value of `config`, as a sweep varies it."""
    text = value if isinstance(value, str) else json.dumps(value)
    return value if _SHORT_VALUE.fullmatch(text) else _compute_digest(value)


def _split_url(url: str) -> dict[str, str]:
    match = _URL.fullmatch(url)
    assert match
    return match.groupdict("")


def _find_models(spec: Any) -> Iterator[dict[str, Any]]:
    for observation in [spec, *spec.get("observations", [])]:
        for block in (observation, observation.get("approximation_error", {})):
            if "forward" in block:
                yield block["forward"]


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
    elif isinstance(value, str | int):
        yield value if isinstance(value, str) else json.dumps(value)
