from tests.contract.conftest import framework  # noqa: F401
