"""Redaction of the private settings in a spec."""

import json

from bayescli.core.redaction import redact_spec

TOKEN = "s3cr3tT0ken"


def test_redaction_covers_every_model_and_is_idempotent():
    command = {"type": "command", "command": ["./model.sh", "{input}", "{output}", f"--key={TOKEN}"]}
    server = {"type": "umbridge", "url": f"https://{TOKEN}@host:1/{TOKEN}", "config": {"a": {"b": [TOKEN]}}}
    spec = {
        "inputs": {"forward": {"file": "f.csv"}},
        "observations": [{"forward": command, "approximation_error": {"forward": server}}],
    }
    redacted = redact_spec(spec)
    assert TOKEN not in json.dumps(redacted)
    assert redacted["inputs"] == spec["inputs"]
    assert redact_spec(redacted) == redacted
