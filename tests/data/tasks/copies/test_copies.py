import io

import numpy as np
import pytest
import skimage
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from PIL.Image import Resampling
from sklearn.datasets import load_digits

from univfast.data.tasks.copies import shortlist
from univfast.data.tasks.copies.search import SIGNATURE_LENGTH, find_copies, signature

NAMES = "astronaut", "coffee", "chelsea", "rocket", "camera", "brick"
PHOTOS = [
    Image.fromarray(getattr(skimage.data, name)()).convert("RGB").resize((200, 150))
    for name in NAMES
]


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file).convert("RGB")


def scaled(image, scale, method=Resampling.BICUBIC):
    return image.resize((round(image.width * scale), round(image.height * scale)), method)


def picture(pixels):
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).convert("RGB")


def distinct(images):
    return list({(image.size, image.tobytes()): image for image in images}.values())


def search(images, reads=None):
    def read(row):
        if reads is not None:
            reads.append(row)
        return images[row]

    return find_copies(np.stack([signature(image) for image in images]), read).tolist()


def noisy(pixels, count, deviation=3):
    generator = np.random.default_rng(0)
    return [picture(generator.normal(pixels, deviation)) for _ in range(count)]


def disc(colour, left=64):
    image = Image.new("RGB", (256, 256), (30, 30, 30))
    ImageDraw.Draw(image).ellipse([left, 64, left + 100, 164], fill=colour)
    return image.resize((64, 64))


def marked(image, left, top):
    pixels = np.array(image, float)
    pixels[top : top + 4, left : left + 4] += 60 if pixels[top, left].mean() < 128 else -60
    return picture(pixels)


def over_photo(digit):
    image = PHOTOS[1].copy()
    image.paste("red", mask=picture(15 * digit).convert("L").resize(image.size))
    return image


def tile(seed, level, contrast):
    """A faint texture, such as water, a forest or a dark frame."""
    generator = np.random.default_rng(seed)
    swell = skimage.filters.gaussian(generator.normal(size=(64, 64)), generator.uniform(0.8, 2))
    return picture(level + 0.5 + contrast * swell / swell.std())


def framed(image, frame):
    """The image behind an opaque or translucent drawing, at 96 x 96 pixels."""
    under, over = image.resize((96, 96)).convert("RGBA"), Image.new("RGBA", (96, 96))
    FRAMES[frame](ImageDraw.Draw(over))
    return Image.alpha_composite(under, over).convert("RGB")


def form(draw):
    draw.rectangle((0, 0, 95, 95), fill="white")
    draw.text((2, 0), "Name  Date  Sign\nFile  Edit  View", "black")
    draw.rectangle((20, 34, 90, 92), fill=(0, 0, 0, 0), outline="black")


FRAMES = {
    "margin": lambda draw: draw.rectangle((0, 0, 95, 95), outline="white", width=16),
    "letterbox": lambda draw: draw.rectangle((-20, 0, 115, 95), outline="black", width=18),
    "banner": lambda draw: draw.rectangle((0, 0, 95, 11), fill="white"),
    "round mask": lambda draw: draw.ellipse((-28, -28, 123, 123), outline="black", width=30),
    "timestamp": lambda draw: draw.text((2, 80), "2024-05-17 03:12", "yellow"),
    "watermark": lambda draw: draw.text((4, 36), "SAMPLE", (255, 255, 255, 70), font_size=22),
    "form": form,
}
STORED = {
    "PNG": lambda image, n: image,
    "JPEG": lambda image, n: saved(image, quality=(75, 90, 95)[n % 3]),
    "sizes": lambda image, n: image.resize((80 + n,) * 2),
}
SCENE = np.random.default_rng(0).uniform(10, 220, (20, 24, 3))
CHANGES = {
    "smaller JPEG": lambda image: saved(scaled(image, 0.75), quality=70),
    "quarter": lambda image: scaled(image, 0.25, Resampling.LANCZOS),
    "nearest": lambda image: scaled(image, 0.6, Resampling.NEAREST),
    "double": lambda image: saved(scaled(image, 2, Resampling.BILINEAR)),
    "square": lambda image: saved(image.resize((170, 170))),
    "JPEG 50": lambda image: saved(image, quality=50),
    "WebP": lambda image: saved(image, "WEBP", quality=70),
    "GIF": lambda image: saved(image, "GIF"),
    "CMYK": lambda image: saved(image.convert("CMYK")),
    "grey": lambda image: image.convert("L").convert("RGB"),
    "Rec. 709 grey": lambda image: picture(255 * skimage.color.rgb2gray(np.asarray(image)) + 0.5),
}
LOOK_ALIKES = {
    "8-pixel digits": lambda: [picture(15 * d) for d in load_digits().images[:300]],
    "28-pixel digits": lambda: [picture(15 * d).resize((28, 28)) for d in load_digits().images],
    "digits over a photo": lambda: [over_photo(d) for d in load_digits().images[:100]],
    "small defects": lambda: [marked(PHOTOS[3], 10 + 13 * n, 10 + 9 * n) for n in range(12)],
    "noisy scene": lambda: noisy(SCENE, 12),
    "noisy photo": lambda: noisy(PHOTOS[0], 6, deviation=2),
    "noisy colour": lambda: [noisy(np.full((30 + n, 32, 3), 90), n + 1)[n] for n in range(12)],
    "noise": lambda: noisy(np.full((16, 16, 3), 128), 50, deviation=60),
    "flat colours": lambda: [Image.new("RGB", (32 + n % 3, 32), (n, 90, 90)) for n in range(20)],
    "brighter shape": lambda: [disc((level,) * 3) for level in range(100, 130, 3)],
    "recoloured shape": lambda: [disc((200, 90, blue)) for blue in range(0, 250, 30)],
    "moved shape": lambda: [disc((200, 90, 40), left) for left in range(60, 70)],
    "moved photo": lambda: [PHOTOS[0].crop((n, 0, n + 150, 150)) for n in range(6)],
}


@pytest.mark.parametrize("change", CHANGES)
def test_copies_are_found(change):
    originals = PHOTOS[:4]
    images = PHOTOS + [CHANGES[change](image) for image in originals]
    assert search(images) == [*range(len(PHOTOS)), *range(len(originals))]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(range(len(PHOTOS))),
    st.floats(0.4, 2),
    st.sampled_from(Resampling),
    st.integers(50, 95),
)
def test_any_resized_jpeg_is_found(row, scale, method, quality):
    copy = saved(scaled(PHOTOS[row], scale, method), quality=quality)
    assert search([*PHOTOS, copy]) == [*range(len(PHOTOS)), row]


def test_a_nearly_flat_tile_is_found_beside_others():
    generator = np.random.default_rng(0)
    swells = skimage.filters.gaussian(generator.normal(0, 7, (8, 64, 64, 1)), (0, 3, 3, 0))
    tiles = [picture(generator.normal(swell + np.array([40, 70, 100]), 0.5)) for swell in swells]
    assert search([*tiles, CHANGES["smaller JPEG"](tiles[3])]) == [*range(8), 3]


@pytest.mark.parametrize("quality", [None, 90])
@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_look_alikes_stay_apart(kind, quality):
    images = LOOK_ALIKES[kind]()
    images = distinct([saved(image, quality=quality) for image in images] if quality else images)
    assert search(images) == list(range(len(images)))


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("frame", FRAMES)
def test_a_shared_frame_makes_no_copies(frame, stored):
    tiles = [tile(n, 60 + n // 4, 0.3 + 0.4 * (n % 4)) for n in range(12)] + PHOTOS
    images = [STORED[stored](framed(image, frame), n) for n, image in enumerate(tiles)]
    assert search(images) == list(range(len(images)))


@pytest.mark.parametrize("frame", FRAMES)
def test_two_images_alone_in_a_frame_stay_apart(frame):
    images = [framed(tile(n, 60, 1), frame).resize((90 + n,) * 2) for n in range(2)]
    assert search(images) == [0, 1]


@pytest.mark.parametrize("frame", FRAMES)
def test_copies_are_found_inside_a_frame(frame):
    images = [framed(image, frame) for image in PHOTOS + [tile(n, 60 + 4 * n, 3) for n in range(4)]]
    copies = [CHANGES["smaller JPEG"](image) for image in images]
    assert search(images + copies) == 2 * list(range(len(images)))


def test_a_darker_edit_is_not_taken_for_a_frame():
    photo = PHOTOS[0]
    images = [photo, CHANGES["smaller JPEG"](photo), photo.point(lambda level: 0.9 * level)]
    assert search(images) == [0, 0, 2]


@pytest.mark.parametrize(
    ("seed", "scale", "paper"), [(10, 0.5, 255), (17, 0.5, 255), (21, 0.5, 255), (5, 0.35, 0)]
)
def test_a_coarse_copy_of_a_drawing_is_not_taken_for_a_frame(seed, scale, paper):
    def drawing(seed):
        image, ends = Image.new("RGB", (105, 105), (paper,) * 3), np.random.default_rng(seed)
        ImageDraw.Draw(image).line(ends.integers(15, 90, 4).tolist(), (255 - paper,) * 3, 2)
        return image

    own = drawing(seed)
    coarse = saved(scaled(own, scale, Resampling.NEAREST), quality=50)
    assert search([own, saved(scaled(own, 1.5), quality=80), drawing(99), coarse])[:3] == [0, 0, 2]


def test_dozens_of_copies_are_joined_in_any_order():
    generator = np.random.default_rng(0)
    images = distinct(
        PHOTOS[:2]
        + [
            saved(scaled(PHOTOS[n % 2], generator.choice([0.5, 0.75, 1, 1.3])), quality=quality)
            for n, quality in enumerate(range(46, 96))
        ]
    )
    for order in (np.arange(len(images)), generator.permutation(len(images))):
        photos = (order % 2).tolist()
        assert search([images[row] for row in order]) == [photos.index(p) for p in photos]


def test_a_grey_copy_does_not_chain_two_colours():
    red, green = disc((200, 60, 60)), disc((60, 131, 60))  # Their luma is equal.
    assert search([red, green, CHANGES["grey"](red)]) in ([0, 1, 0], [0, 1, 1])


def test_a_small_copy_does_not_chain_two_defects():
    parts = [marked(scaled(PHOTOS[3], 2), left, 50) for left in (50, 300)]
    assert search([*parts, scaled(parts[0], 0.1)])[:2] == [0, 1]


@pytest.mark.parametrize("change", [CHANGES["double"], lambda image: saved(image, quality=90)])
def test_a_copy_does_not_chain_images_that_differ_by_noise(change):
    images = noisy(SCENE, 8)
    assert search([*images, change(images[2])]) == [*range(8), 2]


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from(["margin", "banner"]), st.permutations(range(14)), st.integers(2, 13))
def test_earlier_verdicts_save_reads_and_change_nothing(frame, order, first):
    def remembering(rows):
        signatures = np.stack([signature(images[row]) for row in rows])
        read = lambda place: reads.append(place) or images[rows[place]]  # noqa: E731
        return find_copies(signatures, read, [*map(str, rows)], verdicts).tolist()

    images = [framed(tile(n, 60, 0.5 + n / 2), frame) for n in range(7)]
    images += map(CHANGES["smaller JPEG"], images.copy())
    reads, verdicts, expected = [], {}, search(images)
    remembering(sorted(order[:first]))
    assert remembering(range(14)) == expected
    assert reads
    reads.clear()
    assert remembering(range(14)) == expected
    assert not reads


def test_different_photos_are_not_read():
    reads = []
    assert search(PHOTOS, reads) == list(range(len(PHOTOS)))
    assert not reads


@pytest.mark.parametrize("count", [60, 400])
def test_images_that_all_look_alike_are_seldom_read(count):
    reads = []
    assert search(noisy(SCENE, count), reads) == list(range(count))
    assert len(reads) < 40


def test_the_trees_of_a_large_set_find_what_the_exact_search_does(monkeypatch):
    monkeypatch.setattr(shortlist, "_EXACT_UP_TO", 200)
    monkeypatch.setattr(shortlist, "_LEAF", 150)
    generator = np.random.default_rng(0)
    images = [picture(p).resize((32, 32)) for p in generator.uniform(50, 200, (1000, 5, 5, 3))]
    copies = [CHANGES["smaller JPEG"](image) for image in images[:50]]
    assert search(images + copies) == [*range(1000), *range(50)]


def test_few_and_tiny_images():
    assert find_copies(np.empty((0, SIGNATURE_LENGTH), np.uint8), PHOTOS.__getitem__).size == 0
    assert search(PHOTOS[:1]) == [0]
    assert search([PHOTOS[0].resize(size) for size in [(1, 1), (300, 2), (2, 300)]]) == [0, 1, 2]


def test_signatures_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"got uint8 of shape \[2, 5\]"):
        find_copies(np.zeros((2, 5), np.uint8), PHOTOS.__getitem__)
