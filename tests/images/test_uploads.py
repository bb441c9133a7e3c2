"""A saved pipeline called with the content of image files."""

import numpy as np
import pytest
from PIL import Image

import batchflow_lite as bf
from batchflow_lite import B, Dataset, FileFormatError, Pipeline


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_bytes_give_what_their_file_gives(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    pixels[0] = 0  # so that a BMP file ends in zeros
    (tmp_path / "cat").mkdir()
    Image.fromarray(pixels).save(file := tmp_path / "cat" / f"1.{suffix}")
    template = Pipeline().load(fmt="image", shape=(6, 6), mode="grey").multiply(1 / 255)
    pipeline = Dataset.from_folders(tmp_path) >> template
    bf.save(template, tmp_path / "saved.bfl")
    saved, expected, content = bf.load(tmp_path / "saved.bfl"), pipeline.collect(B.images), file.read_bytes()
    assert np.array_equal(saved(images=content).images, expected)
    assert np.array_equal(saved(images=[content, bytearray(content)]).images, expected.repeat(2, 0))
    for bad, problem in [(b"", "is empty"), (str(file).encode(), "is not an image"), (content[:100], "is truncated")]:
        with pytest.raises(FileFormatError, match=f"The file given as bytes {problem}"):
            saved(images=bad)


def test_a_template_with_no_action_but_load_decodes_too(tmp_path):
    Image.new("RGB", (3, 2), "red").save(tmp_path / "1.png")
    bf.save(Pipeline().load(fmt="image"), tmp_path / "saved.bfl")
    images = bf.load(tmp_path / "saved.bfl")(images=(tmp_path / "1.png").read_bytes()).images
    assert images.tolist() == [[[[255, 0, 0]] * 3] * 2]
