"""The operator process: starts the informer, the controllers and the HTTP server."""
