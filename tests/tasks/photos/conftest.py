import pytest

from tests.support import yolo_models


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares") / "photos"
    yolo_models.photos(folder)
    return folder
