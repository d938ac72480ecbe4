import pytest

from jaxrl.config.loading import load_config


@pytest.fixture
def read(tmp_path):
    def read(content, suffix="yaml", *overrides):
        path = tmp_path / f"a.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return read
