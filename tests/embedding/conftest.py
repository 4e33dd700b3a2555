import pytest

from tests.support.data import save_key_with_secret
from tests.support.marking import DATASET_SCHEMES, INTERFACES


@pytest.fixture
def get_key(get_scheme_key, tmp_path):
    """Return a function from a scheme's name to its key, saved with an empty record."""
    return lambda name: save_key_with_secret(
        get_scheme_key(name), tmp_path / "keys" / f"{name}.key"
    )


@pytest.fixture(params=DATASET_SCHEMES)
def dataset_key(request, get_key):
    return get_key(request.param)


@pytest.fixture(params=INTERFACES)
def mark_rows(request):
    return INTERFACES[request.param]
