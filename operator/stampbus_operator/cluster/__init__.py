"""Access to the Kubernetes API: resource kinds, the client, the informer and its cache."""
