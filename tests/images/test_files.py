import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from batchflow_lite import B, Dataset, FileFormatError, FilesIndex, ImagesBatch, load, save

ROWS, COLUMNS = np.mgrid[:40, :60]
PICTURE = np.dstack([ROWS * 6, COLUMNS * 4, ROWS + COLUMNS]).astype(np.uint8)


def files(folder):
    return Dataset(FilesIndex(path=folder), ImagesBatch).p


def read(path, **options):
    return files(path).load(fmt="image", **options).next_batch(1).get(component=options.get("dst", "images"))[0]


def saved(path, image, **options):
    path.parent.mkdir(exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


@pytest.mark.parametrize("suffix", ["png", "bmp", "tif", "ppm", "jpg", "webp"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_formats_load_as_pillow_shows_them(tmp_path, suffix, mode):
    path = saved(tmp_path / f"é 1.{suffix}", Image.fromarray(PICTURE).convert(mode))
    np.testing.assert_allclose(read(path), np.array(Image.open(path).convert("RGB")), atol=2)
    np.testing.assert_allclose(read(path, mode="grey")[..., 0], np.array(Image.open(path).convert("L")), atol=2)


def test_a_palette_is_colours_for_an_image_and_labels_for_a_mask(tmp_path):
    image = Image.fromarray((COLUMNS // 30).astype(np.uint8))
    image.putpalette([9, 8, 7, 200, 0, 0])
    path = saved(tmp_path / "a.png", image)
    assert read(path)[0, [0, -1]].tolist() == [[9, 8, 7], [200, 0, 0]]
    np.testing.assert_equal(read(path, dst="masks"), COLUMNS // 30)
    assert set(read(path, dst="masks", shape=7).flat) == {0, 1}


def test_clear_pixels_are_white_unless_alpha_is_kept(tmp_path):
    pixels = np.dstack([PICTURE, np.where(COLUMNS < 30, 0, 255).astype(np.uint8)])
    path = saved(tmp_path / "a.png", pixels)
    np.testing.assert_equal(read(path), np.where(pixels[..., 3:], PICTURE, 255))
    np.testing.assert_equal(read(path, mode="rgba"), pixels)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, suffix):
    pixels = PICTURE[..., 0].astype(np.uint16) * 257
    path = saved(tmp_path / f"a.{suffix}", pixels)
    np.testing.assert_equal(read(path)[..., 1], PICTURE[..., 0])
    np.testing.assert_equal(read(path, mode="raw"), pixels)


def test_cmyk(tmp_path):
    np.testing.assert_allclose(
        read(saved(tmp_path / "a.jpg", Image.fromarray(PICTURE).convert("CMYK"))), PICTURE, atol=9
    )


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_turns_a_photo_upright(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    path = saved(tmp_path / f"a.{suffix}", np.rot90(PICTURE, turns), exif=exif, quality=98)
    np.testing.assert_allclose(read(path), PICTURE, atol=9)
    np.testing.assert_allclose(read(path, shape=(10, 15)), np.array(Image.fromarray(PICTURE).reduce(4)), atol=16)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(
    ("share", "message"), [(0, "is empty"), (0.001, "is (not an image|empty)"), (0.8, "is truncated")]
)
def test_a_damaged_file_is_an_error_with_its_path(tmp_path, suffix, share, message):
    path = saved(tmp_path / f"a.{suffix}", np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(FileFormatError, match=f"{path} {message}"):
        read(path)


@pytest.mark.parametrize("side", [9100, 20_000])
def test_an_oversized_file_is_refused_unread(tmp_path, side):
    (tmp_path / "a.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(FileFormatError, match="a.pgm has more than 80,000,000 pixels"):
        read(tmp_path / "a.pgm")


@pytest.mark.parametrize("target", ["threads", "processes"])
def test_masks_are_found_by_id_and_get_the_crop_of_their_image(tmp_path, target):
    for number in range(5):
        saved(tmp_path / "images" / f"{number}.bmp", PICTURE[number:])
        saved(tmp_path / "masks" / f"{number}.png", PICTURE[number:, :, 2])
    pipeline = files(tmp_path / "images").load(fmt="image").load(tmp_path / "masks", "image", "masks")
    images, masks = pipeline.crop("random", 8).collect((B.images, B.masks), 2, prefetch=2, target=target)
    np.testing.assert_equal(images[..., 2], masks)
    (tmp_path / "masks" / "3.png").unlink()
    with pytest.raises(FileNotFoundError, match="no image file for the id '3.bmp'"):
        pipeline.run(2)


def test_dump_writes_every_batch_and_never_over_a_source(tmp_path):
    for name in ("cat/1.png", "cat/2.png", "dog/1.png"):
        saved(tmp_path / name, PICTURE)
    pipeline = Dataset.from_folders(tmp_path).p.load(fmt="image").flip()
    with pytest.raises(FileExistsError, match="a file of the dataset"):
        pipeline.dump(tmp_path, fmt="image").run(2)
    pipeline.multiply(1 / 255).dump(tmp_path / "out", fmt="image").dump(tmp_path / "t.csv", components="labels").run(2)
    written = Dataset.from_folders(tmp_path / "out").p.load(fmt="image").collect(B.images)
    np.testing.assert_equal(written, np.stack([PICTURE[:, ::-1]] * 3))
    assert (tmp_path / "t.csv").read_text().split()[1:] == ["0", "0", "1"]


def test_an_id_cannot_lead_out_of_the_folder(tmp_path):
    with pytest.raises(ValueError, match="outside the folder"):
        Dataset(["../a"], ImagesBatch, PICTURE[None]).p.dump(tmp_path / "out", fmt="image").run(1)


def test_a_saved_pipeline_needs_no_trust_and_takes_paths_or_arrays(tmp_path):
    path = saved(tmp_path / "in" / "a.png", PICTURE)
    pipeline = files(path).load(fmt="image", shape=(8, 8)).multiply(1 / 255)
    save(pipeline, tmp_path / "p.bfl")
    for images in (str(path), [path], PICTURE[None]):
        np.testing.assert_equal(load(tmp_path / "p.bfl")(images=images).images, pipeline.collect(B.images))


def test_dump_spares_loaded_masks_and_other_components(tmp_path):
    saved(tmp_path / "images" / "a.png", PICTURE)
    saved(tmp_path / "masks" / "a.png", PICTURE[..., 0])
    pipeline = files(tmp_path / "images").load(fmt="image").load(tmp_path / "masks" / "*.png", "image", "masks")
    for mistake in (
        pipeline.dump(tmp_path / "masks", "image"),
        pipeline.dump(tmp_path / "out", "image").dump(tmp_path / "out", "image", "masks"),
    ):
        with pytest.raises(FileExistsError, match="dump would replace"):
            mistake.run(1)


def test_a_mask_across_its_photo_is_an_error_even_when_both_are_resized(tmp_path):
    saved(tmp_path / "images" / "a.png", PICTURE)
    saved(tmp_path / "masks" / "a.png", PICTURE[..., 0].T)
    with pytest.raises(ValueError, match="EXIF"):
        files(tmp_path / "images").load(shape=8).load(tmp_path / "masks", dst="masks", shape=8).run(1)


def test_values_on_no_known_scale_need_the_raw_mode(tmp_path):
    path = saved(tmp_path / "a.tif", ROWS.astype(np.int32))
    with pytest.raises(FileFormatError, match="mode='raw'"):
        read(path)
    np.testing.assert_equal(read(path, mode="raw"), ROWS)


def grey_png(bits, packed_row, width):
    parts = b"IHDR" + struct.pack(">IIBBBBB", width, 1, bits, 0, 0, 0, 0), b"IDAT" + zlib.compress(b"\0" + packed_row)
    chunks = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in (*parts, b"IEND")
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("a.png", grey_png(2, b"\x1b", 4), [0, 1, 2, 3]),
        ("a.png", grey_png(4, b"\x1e", 2), [1, 14]),
        ("a.pgm", b"P5 3 1 20\n\x00\x07\x14", [0, 7, 20]),
        ("a.pgm", b"P2 2 1 1000\n3 999\n", [3, 999]),
        ("a.pgm", b"P5 1 1 65535\n\x01\x02", [258]),
        ("a.ppm", b"P6 1 1 5\n\x01\x02\x05", [1, 2, 5]),
        ("a.ppm", b"P6 1 1 1000\n\x00\x01\x00\x02\x01\x00", [1, 2, 256]),
        ("a.png", cv2.imencode(".png", np.array([[[3, 2, 300]]], np.uint16))[1].tobytes(), [300, 2, 3]),
    ],
    ids=range(8),
)
def test_a_mask_has_the_labels_that_its_file_stores(tmp_path, name, content, labels):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name, dst="masks").ravel().tolist() == labels


@pytest.mark.parametrize("ext", ["png", "gif", "bmp", "tif", "pgm", "jpg", "webp"])
@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize("top", [200, 60_000])
def test_a_dumped_mask_comes_back_or_is_refused(tmp_path, ext, channels, top):
    masks = np.random.default_rng(0).choice([0, 3, 9, top], (1, 5, 6, *channels))
    dump = Dataset.from_arrays(batch_class=ImagesBatch, masks=masks).p.dump(tmp_path, "image", "masks", ext=ext)
    try:
        dump.run(1)
    except ValueError:
        assert ext != "png" or (top > 255 and channels)
    else:
        np.testing.assert_array_equal(read(tmp_path, dst="masks"), masks[0])


def test_a_gif_whose_grey_levels_were_renumbered_is_refused_as_a_mask(tmp_path):
    labels = np.array([[0, 4], [9, 200]], np.uint8)
    path = saved(tmp_path / "a.gif", labels, optimize=True)
    with pytest.raises(FileFormatError, match="mode='grey'"):
        read(path, dst="masks")
    np.testing.assert_array_equal(read(path, dst="masks", mode="grey")[..., 0], labels)


def test_one_of_several_pages_must_be_chosen(tmp_path):
    path = saved(tmp_path / "a.tif", PICTURE, save_all=True, append_images=[Image.fromarray(255 - PICTURE)])
    with pytest.raises(FileFormatError, match="2 frames.*frame="):
        read(path)
    np.testing.assert_array_equal(read(path, frame=1), 255 - PICTURE)
