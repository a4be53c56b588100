from pathlib import Path

import pytest

# Short runs with lambda_s end below their target risk weight.
_FILTER = pytest.mark.filterwarnings("ignore:training ended at an effective risk weight")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(_FILTER)
