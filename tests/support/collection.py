"""A plugin that keeps pytest from importing the checkout as a package, which fails in `svface-0.2.0`."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path, parent):
    return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None
