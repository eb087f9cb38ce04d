"""Test support: real servers, fault injection, sample apps and the worker harness."""
