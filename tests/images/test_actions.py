"""Each action against Pillow or NumPy."""

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageEnhance, ImageFilter, ImageOps

from batchflow_lite import B, Dataset, ImagesBatch, NumpySampler, P, Pipeline, R

ROWS, COLUMNS = np.mgrid[:24, :36]
IMAGES = np.stack([np.dstack([ROWS * 6 + n, COLUMNS * 4, ROWS + COLUMNS * 2]) for n in range(4)]).astype(np.uint8)
BILINEAR = Image.Resampling.BILINEAR
p = Pipeline()


def run(template, images=IMAGES, **more):
    return (Dataset.from_arrays(batch_class=ImagesBatch, images=images, **more) >> template).next_batch(999, seed=0)


def pasted(image, patch, place):
    image.paste(patch, place)
    return image


EXACT = [
    (p.crop((3, 5), (8, 10)), lambda x: x.crop((3, 5, 13, 13))),
    (p.crop("center", (7, 9)), lambda x: x.crop((13, 8, 22, 15))),
    (p.crop("bottom_right", 8), lambda x: x.crop((28, 16, 36, 24))),
    (p.crop((30, -2), 8), lambda x: x.crop((30, -2, 38, 6))),
    (p.crop("center", (28, 40)), lambda x: ImageOps.expand(x, 2)),
    (p.crop((30, -2), 8, crop_boundaries=True), lambda x: x.crop((30, 0, 36, 6))),
    (p.pad((1, 2, 3, 4), fill=(9, 8, 7)), lambda x: ImageOps.expand(x, (1, 2, 3, 4), (9, 8, 7))),
    (p.pad((1, 2)), lambda x: ImageOps.expand(x, (1, 2))),
    (p.flip(), ImageOps.mirror),
    (p.flip("ud"), ImageOps.flip),
    (p.shift((3, -2), mode="wrap"), lambda x: ImageChops.offset(x, 3, -2)),
    (p.shift((3, -2)), lambda x: x.crop((-3, 2, 33, 26))),
    (p.shift(10**6), lambda x: Image.new("RGB", x.size)),
    (p.rotate(90, expand=True), lambda x: x.rotate(90, expand=True)),
    (p.rotate(180), lambda x: x.rotate(180)),
    (p.rotate(90, center=(10, 12)), lambda x: x.rotate(90, center=(10, 12))),
    (p.resize((12, 8), "nearest"), lambda x: x.resize((12, 8), 0)),
    (p.scale(2, resample=0), lambda x: x.resize((72, 48), 0)),
    (p.affine_transform([[1, 0, 3], [0, 1, -2]]), lambda x: x.crop((-3, 2, 33, 26))),
    (p.affine_transform(angle=180, offset=(3, -2)), lambda x: x.rotate(180).crop((-3, 2, 33, 26))),
    (p.elastic_transform(0, 3), lambda x: x),
    (p.invert(), ImageOps.invert),
    (p.invert(1), lambda x: abs(np.array(x, int) - [0, 255, 0])),
    (p.posterize(3), lambda x: ImageOps.posterize(x, 3)),
    (p.pil_convert("HSV"), lambda x: x.convert("HSV")),
    (p.filter("GaussianBlur", radius=2), lambda x: x.filter(ImageFilter.GaussianBlur(2))),
    (p.cutout((3, 5), (2, 4), (9, 8, 7)), lambda x: pasted(x, Image.new("RGB", (4, 2), (9, 8, 7)), (3, 5))),
    (p.clip((10, 20, 30), 99), lambda x: np.clip(x, [10, 20, 30], 99)),
    (p.multiply(0.5), lambda x: np.array(x) * 0.5),
    (p.multiply((1, 2, 4), preserve_type=True), lambda x: np.minimum(np.array(x) * [1, 2, 4], 255)),
    (p.add(200, clip=True), lambda x: np.minimum(np.array(x) + 200.0, 255)),
    (p.to_pil().flip().to_array(channels="first"), lambda x: np.transpose(np.array(x)[:, ::-1], (2, 0, 1))),
]
CLOSE = [
    (p.pil_convert("L"), lambda x: np.array(x.convert("L"))[..., None]),
    (p.resize(shape=(48, 50)), lambda x: x.resize((50, 48), BILINEAR)),
    (p.resize((15, None)), lambda x: x.resize((15, 10), BILINEAR)),
    (p.rotate(8), lambda x: x.rotate(8, BILINEAR)),
    (p.scale(1.5, preserve_shape=True), lambda x: x.resize((54, 36), BILINEAR).crop((9, 6, 45, 30))),
    (p.scale(2, True, "top_left"), lambda x: x.resize((72, 48), BILINEAR).crop((0, 0, 36, 24))),
    (p.enhance("h", 0.5), lambda x: ImageEnhance.Color(x).enhance(0.5)),
    (p.enhance("cb", (1.5, 2)), lambda x: ImageEnhance.Brightness(ImageEnhance.Contrast(x).enhance(1.5)).enhance(2)),
    (p.enhance("s", 2), lambda x: ImageEnhance.Sharpness(x).enhance(2)),
]


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("template", "reference"), EXACT + CLOSE)
def test_against_pillow(template, reference, ragged):
    images = [*IMAGES, IMAGES[0, :23, :34]] if ragged and "to_array" not in repr(template) else IMAGES
    for result, image in zip(run(template, images).images, IMAGES, strict=False):
        expected = np.array(reference(Image.fromarray(image)))
        assert result.shape == expected.shape
        if (template, reference) in EXACT:
            np.testing.assert_equal(result, expected)
        else:
            np.testing.assert_allclose(result[3:-3, 3:-3], expected[3:-3, 3:-3], atol=4)


MOVES = [
    p.crop("random", 9),
    p.crop(P(R(["center", "top_left", "random"])), P(R("randint", 5, 9))),
    p.flip(P(R(["lr", "ud"])), p=0.5),
    p.shift(P(R("randint", -5, 5, size=2)), "reflect"),
    p.pad(P(R("randint", 0, 5))),
    p.rotate(P(R("uniform", 0, 360)), "nearest", p=0.7),
    p.rotate(P(R("uniform", 0, 360)), "nearest", expand=True),
    p.scale(P(R("uniform", 0.5, 2)), True, "random", "nearest"),
    p.scale(P(R("uniform", 0.5, 2)), resample="nearest"),
    p.affine_transform(shear=P(R("normal", 0, 10)), factor=(1, 1.2), resample="nearest"),
    p.elastic_transform(30, 3, resample="nearest"),
]


@pytest.mark.parametrize("template", MOVES)
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_masks_move_with_their_images_and_items_differ(template, dtype):
    pattern = np.random.default_rng(0).integers(1, 200, (12, 16)).astype(dtype)
    batch = run(template, np.stack([np.dstack([pattern] * 6)] * 12), masks=np.stack([pattern] * 12))
    for image, mask in zip(batch.images, batch.masks, strict=True):
        assert image.dtype == mask.dtype == dtype
        np.testing.assert_equal(image[..., 5], mask)
    assert len({each.tobytes() for each in batch.masks}) > 2


def test_masks_are_never_blended_or_painted():
    masks = np.stack([(ROWS // 3 + COLUMNS // 3) % 2 * 7] * 4)
    template = p.resize(shape=(50, 31)).rotate(20).elastic_transform(9, 2).scale(1.3, True).salt(0.5).invert()
    assert set(run(template, masks=masks).masks.flat) == {0, 7}
    assert run(p.crop("center", 4, src="images"), masks=masks).masks.shape == masks.shape


def test_a_random_crop_reaches_every_place():
    corners = run(p.crop("random", (22, 34)), IMAGES[[0] * 300]).images[:, 0, 0, :2]
    assert len(np.unique(corners, axis=0)) == 9


def test_p_changes_that_share_and_never_the_type_or_the_source():
    batch = run(p.add(1, p=0.3, dst="more").add(1, p=0, dst="same"), np.zeros((500, 2, 2), np.uint8))
    assert 0.24 < batch.more.mean() < 0.36
    assert (batch.same.dtype, batch.same.any(), batch.images.any()) == (np.float32, False, False)


def test_noise():
    grey = np.full((50, 20, 20), 100, np.uint8)
    assert run(p.additive_noise(5), grey).images.std() == pytest.approx(5, rel=0.03)
    assert run(p.multiplicative_noise(NumpySampler("u", high=2)), grey).images.mean() == pytest.approx(100, rel=0.03)
    assert (run(p.salt(0.1), grey).images == 255).mean() == pytest.approx(0.1, rel=0.1)
    assert (run(p.salt(0.01, 0, size=2), grey).images == 0).mean() == pytest.approx(0.038, rel=0.2)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (p.crop("centre", 4), "Did you mean 'center'"),
        (p.crop("center"), "as `shape`"),
        (p.rotate([1, 2, 3, 4]), r"use P\("),
        (p.add(1).invert(), "float images in the range 0 to 1"),
        (p.multiply((1, 2)), "each of 3 channels"),
        (p.resize((0, 4)), "no pixels"),
        (p.scale(P([1, 2, 1, 1])).to_array(), "Resize or crop them first"),
        (p.update(B.masks, B.images[:, 1:]).flip(), "cannot be transformed together"),
        (p.update(B.images, B.images.reshape(4, -1)).flip(), "Expected rows, columns"),
    ],
)
def test_mistakes(template, message):
    with pytest.raises(ValueError, match=message):
        run(template)


def test_show_draws_each_image_with_its_class_and_mask():
    dataset = Dataset(4, ImagesBatch, (IMAGES, [1, 0, 1, 1], IMAGES[..., 0] > 50), classes=["a$", "b"])
    axes = dataset.next_batch(4).show(3).axes
    assert [(each.get_title(), len(each.images)) for each in axes] == [("b", 2), (r"a\$", 2), ("b", 2)]


def test_an_unknown_keyword_is_refused():
    batch = ImagesBatch.from_data(data={"images": np.zeros((1, 2, 2, 3), np.uint8)})
    with pytest.raises(TypeError, match="unexpected keyword argument 'prob'"):
        batch.flip(prob=0.5)


def test_a_random_resized_crop_is_a_box_in_its_ranges_and_takes_the_mask_along():
    places = np.broadcast_to(ROWS * 36 + COLUMNS, (300, 24, 36))
    batch = run(p.random_resized_crop((48, 72), (0.2, 0.6), (0.5, 2)), np.repeat(IMAGES[:1], 300, 0), masks=places)
    (top, left), (bottom, right) = divmod(batch.masks[:, 0, 0], 36), divmod(batch.masks[:, -1, -1], 36)
    heights, widths = bottom - top + 1, right - left + 1
    assert np.percentile(heights * widths / (24 * 36), [0, 100]) == pytest.approx([0.2, 0.6], abs=0.04)
    assert np.percentile(widths / heights, [0, 100]) == pytest.approx([0.5, 2], rel=0.15)
    assert (top.min(), left.min(), bottom.max(), right.max()) == (0, 0, 23, 35)
    for n in range(5):
        box = Image.fromarray(IMAGES[0]).crop(np.array([left, top, right + 1, bottom + 1])[:, n].tolist())
        assert abs(batch.images[n] - np.array(box.resize((72, 48), BILINEAR), int)).max() <= 1


def test_a_random_resized_crop_takes_images_of_any_size():
    images = [IMAGES[0], IMAGES[1, :1], IMAGES[2, :, :2], IMAGES[3, :1, :1]]
    assert run(p.random_resized_crop(8, scale=(0.9, 1)), images).images.shape == (4, 8, 8, 3)
    with pytest.raises(ValueError, match="as `scale`"):
        run(p.random_resized_crop(8, scale=(8, 100)))
