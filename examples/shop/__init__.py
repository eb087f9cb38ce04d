"""A small shop. Run its worker with `stampbus consume async --app shop:app`."""

from shop.handlers import handlers
from shop.mail import MailSettings, connect_mailer
from stampbus import App

app = App()
app.register_provider(MailSettings)
app.register_provider(connect_mailer)
app.include_handlers(handlers)
