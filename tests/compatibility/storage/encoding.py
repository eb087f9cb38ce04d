"""JSON files in which bytes are text, with surrogate escapes for those that are not UTF-8."""

import json


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1, default=decode_bytes) + "\n")


def read_json(path):
    return json.loads(path.read_text())


def decode_bytes(content):
    return content.decode(errors="surrogateescape")


def encode_text(text):
    return text.encode(errors="surrogateescape")
