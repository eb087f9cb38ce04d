"""The app that views and handlers share. It imports no models."""

from stampbus import App

app = App()
