"""A fake mail server. The recipient's address selects the error that it simulates."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic_settings import BaseSettings, SettingsConfigDict

logger = logging.getLogger("shop.mail")


class MailServerBusy(Exception):
    pass


class MailboxFull(Exception):
    pass


class MailSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SHOP_")

    mailbox_emptied: Path = Path("mailbox-emptied")


@dataclass(frozen=True)
class Mailer:
    settings: MailSettings

    def send(self, address: str, subject: str, *, attempt: int) -> None:
        """busy@... fails on the first two attempts. full@... fails until the file `mailbox_emptied` exists."""
        mailbox = address.partition("@")[0]
        if mailbox == "busy" and attempt <= 2:
            raise MailServerBusy("451 Too many connections, try again later")
        if mailbox == "full" and not self.settings.mailbox_emptied.exists():
            raise MailboxFull(f"552 The mailbox of {address} is full")
        logger.info("Mailed %s: %s", address, subject)


def connect_mailer(settings: MailSettings) -> Iterator[Mailer]:
    logger.info("Connected to the mail server")
    yield Mailer(settings)
    logger.info("Disconnected from the mail server")
