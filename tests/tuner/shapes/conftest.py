import json

import pytest

from gemmtune.tuner.shapes.sources import read


@pytest.fixture
def source(tmp_path):
    """Saves text, bytes or a config under a name that tells nothing of the format."""

    def source(content):
        text = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "input").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "input"

    return source


@pytest.fixture
def rows(source):
    def rows(content, **options):
        return [(each.m, each.key.n, each.key.k, each.count) for each in read(source(content), **options)]

    return rows
