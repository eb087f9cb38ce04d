from tests.integration.cli.conftest import project

__all__ = ["project"]
