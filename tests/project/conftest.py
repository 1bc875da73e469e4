import pytest


@pytest.fixture
def tree(tmp_path):
    """Writes files, given by name as text or bytes, into a fresh folder, and returns the folder."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write
