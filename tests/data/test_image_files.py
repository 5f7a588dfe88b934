"""Image files of every kind give the picture that a viewer shows."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, run, textures, train
from PIL import Image, PngImagePlugin
from test_folders import load

import data
import train_uda
from plumbing import images


def quarters(colours, dtype=np.uint8):
    return np.array(colours, dtype).reshape(2, 2, -1).repeat(32, 0).repeat(32, 1).squeeze()


COLOUR = quarters([[200, 30, 30], [30, 200, 30], [30, 30, 200], [255, 255, 255]])
GREY = quarters([0, 60, 130, 255])


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif, quality=98)


def palette(path):
    image = Image.fromarray(quarters([0, 1, 2, 3])).convert("P")
    image.putpalette([200, 30, 30, 30, 200, 30, 30, 30, 200, 0, 0, 0])
    image.save(path, transparency=3)


def saver(array, mode=None, **options):
    image = Image.fromarray(array)
    return lambda path: (image.convert(mode) if mode else image).save(path, quality=98, **options)


def mistyped(path):
    """Orientation 6, beside a resolution that is stored as text."""
    tags = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif, quality=98)


def tiff(pixels, bits, photometric):
    """A grey TIFF of 64 x 64, in forms that Pillow does not write."""
    digits = np.unpackbits(pixels.astype(">u2")[..., None].view(np.uint8), axis=2)[..., -bits:]
    body = np.packbits(digits).tobytes() if bits == 12 else pixels.astype("<u2").tobytes()
    tags = {256: 64, 257: 64, 258: bits, 259: 1, 262: photometric, 273: 110, 278: 64}
    fields = [struct.pack("<HHII", tag, 4, 1, v) for tag, v in (tags | {279: len(body)}).items()]
    return lambda path: path.write_bytes(
        b"II*\0\x08\0\0\0\x08\0" + b"".join(fields) + bytes(4) + body
    )


def clear_16_bits(path):
    """A PNG in which the value 7 is transparent. Pillow 10.1 reads that, but cannot write it."""
    saver(quarters([0, 15420, 33410, 7], np.uint16))(path)
    png, header = path.read_bytes(), 33  # the signature and the IHDR chunk
    with open(path, "wb") as file:
        file.write(png[:header])
        PngImagePlugin.putchunk(file, b"tRNS", struct.pack(">H", 7))
        file.write(png[header:])


HISTORY = PngImagePlugin.PngInfo()
HISTORY.add_itxt("XML:com.adobe.xmp", "<li>edit</li>" * 100_000, zip=True)
RGBA = quarters([[200, 30, 30, 255], [30, 200, 30, 255], [30, 30, 200, 255], [0, 0, 0, 0]])
FILES = {
    "IMG_1.JPG": (saver(COLOUR), COLOUR),
    "n01.JPEG": (saver(COLOUR.repeat(9, 0).repeat(5, 1)), COLOUR),
    "café au lait.Bmp": (saver(COLOUR), COLOUR),
    "a.tiff": (saver(COLOUR), COLOUR),
    "a.webp": (saver(COLOUR, lossless=True), COLOUR),
    "really-a-png.jpg": (saver(COLOUR, format="PNG"), COLOUR),
    "cmyk.jpg": (saver(COLOUR, "CMYK"), COLOUR),
    "rgba.png": (saver(RGBA), COLOUR),
    "palette.png": (palette, COLOUR),
    "phone.jpg": (rotated, COLOUR),
    "phone.png": (rotated, COLOUR),
    "grey.png": (saver(GREY), GREY),
    "grey-alpha.png": (saver(quarters([[0, 255], [60, 255], [130, 255], [0, 0]])), GREY),
    "16-bit.png": (saver(GREY.astype(np.uint16) * 257), GREY),
    "16-bit.tif": (saver((GREY.astype(np.uint16) * 257).astype(">u2")), GREY),
    "16-bit-clear.png": (clear_16_bits, GREY),
    "float.tif": (saver(GREY / np.float32(255)), GREY),
    "12-bit.tif": (tiff(GREY * (4095 / 255), 12, photometric=1), GREY),
    "min-is-white.tif": (tiff(65535 - GREY * 257.0, 16, photometric=0), GREY),
    "mistyped.jpg": (mistyped, COLOUR),
    "history.png": (saver(COLOUR, pnginfo=HISTORY), COLOUR),
    "a.avif": (saver(COLOUR), COLOUR),
    "a.jp2": (saver(COLOUR), COLOUR),
    "a.tga": (saver(COLOUR), COLOUR),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_gives_the_picture_that_a_viewer_shows(name):
    if Path(name).suffix.lower() not in Image.registered_extensions():
        pytest.skip("this Pillow lacks the format")
    save, shown = FILES[name]
    Path("photos").mkdir()
    save(Path("photos", name))
    (image,) = load("photos").train.x
    centres = image.permute(1, 2, 0)[4::8, 4::8].numpy().astype(int)
    assert np.abs(centres - np.atleast_3d(shown)[16::32, 16::32]).max() <= 3


def test_a_tiff_that_is_stored_turned_gives_the_upright_picture():
    upright = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 40), dtype="uint8"))
    upright.save("upright.png")
    upright.rotate(90, expand=True).save("sideways.tif", tiffinfo={274: 6})
    first, second = (images.decode(name, 16, 0).pixels for name in ("sideways.tif", "upright.png"))
    assert (first == second).all()


@pytest.mark.parametrize(
    ("method", "threads", "processes", "files", "workers"),
    [
        ("fork", 2, 1, 50_000, 2),
        ("fork", 64, 1, 50_000, 8),
        ("forkserver", 8, 1, 1000, 0),
        ("fork", 1, 1, 99, 0),
        ("fork", 1, 2, 50_000, 4),  # torchrun allows one thread, but the others only wait
    ],
)
def test_decoding_starts_the_workers_that_pay_off(
    method, threads, processes, files, workers, monkeypatch
):
    monkeypatch.setattr(images.multiprocessing, "get_start_method", lambda: method)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(images, "cores", lambda: 4)
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    assert images.count_workers(files) == workers


def save_grey(folder, white, dtype=np.uint16, suffix="png"):
    """Eight images whose white has this value. The first is dark."""
    pixels = textures(8)[0][..., 0] / 255
    pixels[0] /= 8
    Path(folder).mkdir()
    for i, image in enumerate(pixels * white):
        image = image if dtype == np.float32 else image.round()
        Image.fromarray(image.astype(dtype)).save(f"{folder}/{i}.{suffix}")
    return folder


@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
def test_any_depth_in_16_bit_files_gives_the_pictures_of_8_bits(white):
    deep, plain = load(save_grey("deep", white)), load(save_grey("plain", 255, np.uint8))
    assert deep.white == white and (deep.train.x.int() - plain.train.x).abs().max() <= 1


def test_floats_slightly_over_1_are_clipped():
    dataset = load(save_grey("floats", 1.03, np.float32, "tif"))
    assert len(dataset.train) == 8 and dataset.train.x.max() == 255


def test_new_pictures_get_the_white_of_the_run_and_all_domains_share_one():
    train("train_ssl", "--dataset", save_grey("deep", 4095), *QUICK[:6], "--epochs", 0)
    Path("dark").mkdir()
    shutil.copy("deep/0.png", "dark")
    for folder in "deep", "dark":
        run("probe", "--checkpoint", "out", "--dataset", folder, "--export", f"{folder}.npz")
    alone, among = (np.load(f"{folder}.npz")["x_train"][0] for folder in ("dark", "deep"))
    np.testing.assert_allclose(alone, among, atol=1e-5)

    args = train_uda.parse_args(["--domains", "dark", "deep", "--image-size", "16"])
    for folder in "dark", "deep":
        for label in "ab":
            shutil.copytree(folder, f"{folder}-{label}")
        for label in "ab":
            shutil.move(f"{folder}-{label}", f"{folder}/{label}")
    assert [domain.white for domain in data.load_domains(args).values()] == [4095, 4095]


def test_pictures_that_exceed_the_runs_white_are_refused_with_both_ranges():
    for label in "ab":
        Path("dim").mkdir(exist_ok=True)
        save_grey(f"dim/{label}", 1023)
    train("train_ssl", "--dataset", "dim", *QUICK[:6], "--epochs", 0)
    save_grey("bright", 4095)
    for flags in "--predict bright --out p.csv", "--dataset bright --export f.npz":
        done = run("probe", "--checkpoint", "out", *flags.split())
        assert done.returncode == 1 and "0 to 1023" in done.stderr and "0 to 4095" in done.stderr


@pytest.mark.parametrize(("first", "second"), [(4095, 1023), (1023, 4095)])
def test_init_hands_on_its_white_which_rises_if_the_new_pictures_need_that(first, second):
    train("train_ssl", "--dataset", save_grey("first", first), *QUICK[:6], "--epochs", 0)
    assert load(save_grey("second", second), "--init", "out").white == 4095
    saved = torch.load("out/checkpoint.pt")
    del saved["seen"], saved["white"]  # an old release took 65535, also for images of 8 bits
    torch.save(saved, "out/checkpoint.pt")
    assert load("second", "--init", "out").white == second
