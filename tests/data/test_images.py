import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 8), dtype=np.uint8)
GREY = Image.fromarray(PIXELS[0])


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.fixture
def root(tmp_path):
    for part in ("train", "test"):
        for pixels, name in zip(
            PIXELS, ["2/a.png", "2/b.PNG", "10/c.bmp", "10/d/e.tif"], strict=True
        ):
            save(Image.fromarray(pixels), tmp_path / part / name)
    return tmp_path


def load(root, **keys):
    paths = {"path": str(root / "train"), "test_path": str(root / "test")}
    return load_data(DataConfig(name="file", **{"normalize": False} | paths | keys))


def test_a_folder_is_a_class(root):
    for clutter in ("README.txt", "2/.DS_Store", "2/Thumbs.db"):
        (root / "train" / clutter).write_text("x")
    data = load(root)
    assert (data.classes, data.train.targets.tolist()) == (("2", "10"), [0, 0, 1, 1])
    assert torch.equal(data.train.inputs, torch.tensor(PIXELS[:, None]) / 255)
    parted = load(root, test_path=None)
    assert (len(parted.train), len(parted.held_out)) == (2, 2)


@pytest.mark.parametrize("form", ["RGB", "RGBA", "P", "16 bits", "rotated"])
def test_forms_of_one_image(root, form):
    image, exif = GREY, Image.Exif()
    if form == "16 bits":
        image = Image.fromarray(PIXELS[0].astype(np.uint16) * 257)
    elif form == "rotated":
        image, exif[0x0112] = GREY.rotate(90, expand=True), 6
    else:
        image = GREY.convert(form)
    save(image, root / "train/2/a.png", exif=exif)
    assert torch.equal(load(root).train.inputs, torch.tensor(PIXELS[:, None]) / 255)


def test_colour_and_other_sizes(root):
    save(Image.new("RGB", (20, 10), "red"), root / "train/2/b.PNG")
    with pytest.raises(InputError, match=r"b\.PNG is 20×10.*data\.image_size"):
        load(root)
    inputs = load(root, image_size=5).train.inputs
    assert inputs.shape == (4, 3, 5, 5)
    assert inputs[1].mean((1, 2)).tolist() == [1, 0, 0]
    scaled = load(root, image_size=5, normalize=True)
    assert scaled.train.inputs.mean((0, 2, 3)).abs().max() < 1e-5
    assert "scaled" in scaled.caveats[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("train/2/bad.png", r"Cannot read .*bad\.png"),
        ("train/2/photo.heic", "is not an image"),
        ("train/loose.png", "has no class"),
        ("test/3/a.png", "is a class that .* lacks"),
    ],
)
def test_stray_files(root, name, message):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text("x")
    with pytest.raises(InputError, match=message):
        load(root)


def test_wrong_keys(root):
    for keys, message in [
        ({"path": str(root)}, "splits, not classes"),
        ({"path": str(root / "test")}, "same as data.path"),
        ({"client": "site"}, "data.client .* folder of images"),
    ]:
        with pytest.raises(InputError, match=message):
            load(root, **keys)


TEN_BITS = np.random.default_rng(1).integers(0, 1024, (6, 8, 4), dtype=np.uint16)


def first_input(root, **keys):
    return load(root, **keys).train.inputs[0].numpy()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("order", ["<u2", ">u2"])
@pytest.mark.parametrize("rotated", [False, True])
def test_deep_greys_keep_their_levels(root, suffix, order, rotated):
    (root / "train/2/a.png").unlink()
    levels, exif = TEN_BITS[..., 0], Image.Exif()
    exif[0x0112] = 6 if rotated else 1
    image = Image.fromarray(np.rot90(levels, rotated).astype(order))
    save(image, root / f"train/2/a.{suffix}", exif=exif)
    inputs = load(root).train.inputs
    assert (inputs[0, 0].numpy() == levels / np.float32(65535)).all()
    assert torch.equal(inputs[1:], torch.tensor(PIXELS[1:, None]) / 255)
    assert len(np.unique(first_input(root, image_size=5))) > 20


@pytest.mark.parametrize(("colour_type", "channels"), [(2, 3), (6, 4), (4, 2)])
def test_deep_colours_keep_their_levels(root, colour_type, channels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    # Pillow cannot write these.
    levels = TEN_BITS[..., :channels].astype(">u2")
    if has_alpha := channels != 3:
        levels[..., -1] = 65535
    header = b"IHDR" + struct.pack(">2I5B", 8, 6, 16, colour_type, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in levels))
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, rows, b"IEND")))
    (root / "train/2/a.png").write_bytes(content)
    expected = TEN_BITS.transpose(2, 0, 1)[: channels - has_alpha] / np.float32(65535)
    assert np.array_equal(first_input(root), expected)


def test_a_deep_tiff_may_say_that_white_is_zero(root):
    (root / "train/2/a.png").unlink()
    save(Image.fromarray(TEN_BITS[..., 0]), root / "train/2/a.tif", tiffinfo={262: 0})
    assert first_input(root)[0] == pytest.approx(1 - TEN_BITS[..., 0] / 65535, abs=1e-6)


def test_a_pgm_is_scaled_by_the_white_that_it_states(root):
    (root / "train/2/a.png").unlink()
    content = b"P5 8 6 1023\n" + TEN_BITS[..., 0].astype(">u2").tobytes()
    (root / "train/2/a.pgm").write_bytes(content)
    assert first_input(root)[0] == pytest.approx(TEN_BITS[..., 0] / 1023, abs=1e-5)


@pytest.mark.parametrize("levels", [np.full((6, 8), -5, np.int32), np.ones((6, 8), np.float32)])
def test_pixels_without_a_known_white_are_refused(root, levels):
    save(Image.fromarray(levels), root / "train/2/c.tif")
    with pytest.raises(InputError, match=r"c\.tif .* from 0 to 65,535"):
        load(root)
