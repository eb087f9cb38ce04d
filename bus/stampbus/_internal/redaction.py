"""Keeps configured credentials out of any text that leaves the process.

A password is masked wherever it occurs, unless it is an ordinary word such as `guest`. Masking that in unrelated text
would corrupt the text and disclose the password, so it is masked only where the syntax around it marks a credential.
"""

import json
import re
from typing import NamedTuple
from urllib.parse import quote, quote_plus

MASK = "***"
_MAX_VARIANT_COUNT = 4096
_MAX_WORD_LENGTH = 12
_MAX_NUMBER_LENGTH = 6
_MIN_SUBSTRING_LENGTH = 8
"""A shorter password is never masked as a part of a longer word."""

_CONSONANT_RUN = re.compile(r"[b-df-hj-np-tv-xz]{5}", re.IGNORECASE)

# Quotes may be escaped, as in nested JSON and reprs, and may have the prefix of a bytes literal.
_QUOTE = r"""(?:b?\\{0,3}["'`])"""
# What separates two arguments: in a command line, a repr, or the Redis protocol with its line breaks raw or escaped.
_LINE_BREAK = r"(?:\r\n|\\r\\n)"
_SEPARATOR = rf"(?:{_QUOTE}?(?:,\s{{0,40}}|[ \t]{{1,40}}){_QUOTE}?|{_LINE_BREAK}\$\d{{1,4}}{_LINE_BREAK})"
_FIRST_ARGUMENT = rf"(?:[\w.@-]{{1,64}}(?:{_SEPARATOR}|[:/]))"
_ASSIGNMENT = rf"{_QUOTE}?\]?\s{{0,40}}(?:=>|[=:>]|%3D|(?=\())\s{{0,40}}(?:\w{{0,20}}[(\[])?{_QUOTE}?"
_PASSWORD_KEY = r"(?:password|passwd|passphrase|pwd|requirepass|masterauth)"

_CREDENTIAL_PREFIXES = (
    # password=guest, "secret": "guest", PGPASSWORD=guest, SecretStr('guest')
    rf"(?i:{_PASSWORD_KEY}|secret|token|(?<![a-z])(?:pass|pw))\w{{0,20}}{_ASSIGNMENT}",
    # --password guest, PASSWORD 'guest', ('password', 'guest'), the password is guest
    rf"(?i:(?:{_PASSWORD_KEY}|--pass)(?: is| was)?){_SEPARATOR}",
    # auth=('user', 'guest'), PlainCredentials('user', 'guest'), credentials: user/guest
    rf"(?i:auth|credentials?|login){_ASSIGNMENT}{_FIRST_ARGUMENT}?",
    # AUTH guest, HELLO 3 AUTH user guest, ('AUTH', 'user', 'guest')
    rf"(?:\bAUTH|(?<=\\n)AUTH|\b(?i:credentials)){_SEPARATOR}{_FIRST_ARGUMENT}?",
    # The reply of a server that lacks the command, or has it renamed.
    rf"(?i:AUTH){_QUOTE}, with args beginning with: {_QUOTE}{_FIRST_ARGUMENT}?",
    # redis-cli -a guest, ACL SETUSER user on >guest
    rf"(?:redis|valkey)-cli\b[^\n]{{0,200}}?-a{_SEPARATOR}",
    r"(?i:SETUSER)\b[^\n]{0,200}?>",
    # cannot log in with guest
    rf"(?i:log(?:ged|ging)? ?[io]n|authenticat\w{{1,3}})(?: failed)? (?:with|using) {_QUOTE}?",
)


class _Secret(NamedTuple):
    is_ordinary_word: bool
    usernames: frozenset[str]


_secrets_by_variant: dict[str, _Secret] = {}


def register_secret(secret: str, username: str = "") -> None:
    """Have `redact` mask `secret`, the password of `username`, in its plain, percent-encoded and escaped forms."""
    encoded = secret.encode(errors="surrogatepass")
    variants = {secret, quote(encoded, safe=""), quote(encoded, safe=" +"), quote_plus(encoded)}
    variants |= {repr(secret)[1:-1], repr(encoded)[2:-1], json.dumps(secret)[1:-1]}
    for variant in variants - {""}:
        previous = _secrets_by_variant.get(variant)
        usernames = frozenset({username, *(previous.usernames if previous else ())} - {""})
        if previous:
            _secrets_by_variant.pop(variant, None)  # Eviction goes by insertion order.
        _secrets_by_variant[variant] = _Secret(_is_ordinary_word(secret), usernames)
    for oldest in list(_secrets_by_variant)[:-_MAX_VARIANT_COUNT]:
        _secrets_by_variant.pop(oldest, None)


def redact(text: str) -> str:
    secrets = _secrets_by_variant.copy()
    for variant in sorted(filter(text.__contains__, secrets), key=len, reverse=True):
        text = _mask_secret(text, variant, secrets[variant])
    return text


def redact_field(name: str, value: str) -> str:
    """Redact the `value` of a structured field, whose `name` may mark it as a credential."""
    return redact(f"{name}={value}").removeprefix(redact(f"{name}="))


def _is_ordinary_word(secret: str) -> bool:
    """Whether `secret` has the form of a word or a small number. Mixed case, digits or symbols make it a token."""
    if secret.isdecimal():
        return len(secret) <= _MAX_NUMBER_LENGTH
    has_word_case = secret.isupper() or secret[1:] == secret[1:].lower()
    return secret.isalpha() and has_word_case and len(secret) <= _MAX_WORD_LENGTH and not _CONSONANT_RUN.search(secret)


def _mask_secret(text: str, variant: str, secret: _Secret) -> str:
    escaped = re.escape(variant)
    if not secret.is_ordinary_word:
        if len(variant) >= _MIN_SUBSTRING_LENGTH:
            return text.replace(variant, MASK)
        text = re.sub(rf"(?<!\w){escaped}(?!\w)", MASK, text)

    # The userinfo of a DSN, which may be percent-encoded. In a Redis DSN, a lone word before the @ is the password.
    text = re.sub(rf"(:|%3[Aa]|rediss?://){escaped}(?=@|%40)", rf"\1{MASK}", text)
    prefixes = [*_CREDENTIAL_PREFIXES, *map(_build_username_prefix, sorted(secret.usernames))]
    return re.sub(rf"({'|'.join(prefixes)}){escaped}(?!\w)", rf"\1{MASK}", text)


def _build_username_prefix(username: str) -> str:
    """Match the start of `user:guest`, `user/guest`, `('user', 'guest')` and the NUL-separated form of SASL PLAIN."""
    escaped = re.escape(username)
    return rf"(?<!\w){escaped}(?::|{_QUOTE}, ?{_QUOTE})|(?<![\w/]){escaped}/|{escaped}(?:\x00|\\x00)"
