"""`consume --processes` and `--reload`: a parent that never imports the app, and runs workers as its children."""
