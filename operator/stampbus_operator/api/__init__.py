"""The stampbus.io API: resource models, CRDs, names and conditions."""
