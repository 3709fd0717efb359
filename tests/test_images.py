import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from conftest import noise_photo, save_photo
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import jpeg2k_encode
from layouts import make_imagenet
from PIL import Image, ImageOps
from zoo import assert_same

import bicam
from bicam.datasets import cases_of, open_dataset
from bicam.images import Geometry, find_images, read_photo

GREY = np.asarray(ImageOps.grayscale(noise_photo()))
COLOUR = np.asarray(noise_photo())


@pytest.mark.parametrize("name", ["a b.PNG", "猫.webp", "x.TIFF", "phone.JPG", "phone.HEIC"])
@pytest.mark.parametrize("turn", [1, 3, 6, 8])
def test_a_rotated_phone_photo_is_read_upright(name, turn, tmp_path):
    upright = noise_photo(size=(120, 80))
    stored = upright.rotate({1: 0, 3: 180, 6: 90, 8: 270}[turn], expand=True)
    stored.getexif()[274] = turn
    stored.save(tmp_path / name, exif=stored.getexif().tobytes(), lossless=True, quality=100)
    error = np.abs(np.asarray(read_photo(tmp_path / name), int) - np.asarray(upright))
    assert error.mean() <= (3 if "phone" in name else 0)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("P", "png"), ("CMYK", "tif"), ("1", "bmp")]
)
def test_other_modes_convert_by_value(mode, suffix, tmp_path):
    stored = noise_photo().convert(mode)
    stored.save(path := tmp_path / f"x.{suffix}")
    assert np.array_equal(read_photo(path), stored.convert("RGB"))


def at_depth(levels, bits):
    return (levels * ((2**bits - 1) / 255)).round().astype(np.uint16)


def assert_reads_as(photo, expected, value_range=None):
    found = np.asarray(read_photo(photo, value_range), int)
    assert found.shape[:2] == expected.shape[:2]
    assert np.abs(found - np.atleast_3d(expected)).max() <= 1


def write_png(path, values, bits=None):
    """Pillow writes neither 16-bit colour nor an sBIT chunk."""
    height, width, bands = np.atleast_3d(values).shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[bands]
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, kind, 0, 0, 0)]
    chunks += [b"sBIT" + bytes([bits] * bands)] if bits else []
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_packed(path, values, bits):
    """A TIFF whose BitsPerSample is no multiple of 8."""
    digits = values[..., None] >> np.arange(bits)[::-1] & 1
    tifffile.imwrite(path, np.packbits(digits.reshape(len(values), -1), axis=1))
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name, value in (("ImageWidth", values.shape[1]), ("BitsPerSample", bits)):
            tiff.pages[0].tags[name].overwrite(value)
        tiff.pages[0].tags["ImageDescription"].overwrite("")


def write_netpbm(path, values, bits):
    header = f"P{5 if values.ndim == 2 else 6} 60 40 {2**bits - 1}\n"
    path.write_bytes(header.encode() + values.astype(">u2").tobytes())


def write_jpeg2000(path, values, bits):
    path.write_bytes(jpeg2k_encode(values, level=0, bitspersample=bits))


def write_with_maximum(path, values, maximum):
    tifffile.imwrite(path, values, extratags=[(281, "H", 1, maximum)])


@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("write", [write_png, tifffile.imwrite])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_a_16_bit_file_is_scaled_or_asks_for_its_range(bits, write, levels, tmp_path):
    write(path := tmp_path / "x", values := at_depth(levels, bits))
    assert_reads_as(path, levels, (0, 2**bits - 1))
    if bits == 16:
        assert_reads_as(path, levels)
    else:
        with pytest.raises(bicam.BicamError, match=f"ambiguous.*to {values.max()}.*--value-range"):
            read_photo(path)


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize(
    ("write", "levels"),
    [
        (write_png, GREY),
        (write_png, COLOUR),
        (lambda path, values, bits: write_png(path, values << 16 - bits, bits), GREY),
        (lambda path, values, bits: write_with_maximum(path, values, 2**bits - 1), GREY),
        (write_packed, GREY),
        (write_netpbm, GREY),
        (write_netpbm, COLOUR),
        (write_jpeg2000, GREY),
        (write_jpeg2000, COLOUR),
    ],
)
def test_the_declared_depth_is_used(write, levels, bits, tmp_path):
    write(path := tmp_path / "x", at_depth(levels, bits), bits)
    assert_reads_as(path, levels)


def test_the_brightest_pixel_is_no_declared_depth(tmp_path):
    values = at_depth(GREY, 16)
    write_with_maximum(tmp_path / "x", values, int(values.max()))
    assert_reads_as(tmp_path / "x", GREY)


def test_a_hot_pixel_does_not_hide_an_ambiguous_range():
    values = at_depth(GREY, 12)
    values[0, 0] = 65535
    with pytest.raises(bicam.BicamError, match="ambiguous"):
        read_photo(values)


@pytest.mark.parametrize("opened", [False, True])
def test_a_transparent_level_in_16_bits(opened, tmp_path):
    values = at_depth(GREY, 16)
    Image.fromarray(values).save(path := tmp_path / "x.png", transparency=int(values[0, 0]))
    found = read_photo(Image.open(path).copy() if opened else path, None, (255, 255, 255))
    assert np.array_equal(found.getchannel(0), np.where(values == values[0, 0], 255, GREY))


@pytest.mark.parametrize("write", [write_png, write_netpbm, write_jpeg2000, write_packed])
def test_a_truncated_deep_file_is_named(write, tmp_path):
    write(path := tmp_path / "cut", at_depth(GREY, 12), 12)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(bicam.BicamError, match=r"cannot read .*cut"):
        read_photo(path)


def test_an_open_file_keeps_its_declared_depth(tmp_path):
    write_png(tmp_path / "x", at_depth(COLOUR, 12), 12)
    assert_reads_as(Image.open(tmp_path / "x"), COLOUR)


@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
def test_16_bit_alpha(levels, tmp_path):
    write_png(tmp_path / "x", at_depth(stacked := np.dstack([levels, GREY[::-1]]), 16))
    image = Image.fromarray(stacked).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "red"), image).convert("RGB")
    assert np.array_equal(read_photo(tmp_path / "x", None, (255, 0, 0)), expected)


@given(st.integers(-3000, 3000), st.integers(256, 9000), st.sampled_from(["i2", "i4", "f4", "f8"]))
def test_a_value_range_is_a_window(low, width, kind):
    values = (low + (GREY * 2.0 - 100) * width / 255).round().astype(kind)
    assert_reads_as(values, (GREY * 2.0 - 100).clip(0, 255), (low, low + width))


def test_the_value_range_flag_reaches_the_photo(command, tmp_path, model):
    write_png(tmp_path / "xray.png", at_depth(GREY, 12))
    status, _, errors = command("explain", "xray.png")
    assert (status, "ambiguous" in errors) == (1, True)
    assert command("explain", "xray.png", "--value-range", "0,4095", "-o", "x.safetensors")[0] == 0
    assert_same(bicam.Explanation.load("x.safetensors").logits, model.predict(GREY), 0.02)


PLANAR = {"photometric": "rgb", "planarconfig": "separate"}


@pytest.mark.parametrize("saving", [{}, {"compression": "lzw", "byteorder": ">", "tile": (16, 16)}])
@pytest.mark.parametrize(
    ("values", "options", "levels"),
    [
        (255 - GREY, {"photometric": "miniswhite"}, GREY),
        (~at_depth(GREY, 16), {"photometric": "miniswhite"}, GREY),
        (COLOUR.transpose(2, 0, 1), PLANAR, COLOUR),
        (at_depth(COLOUR, 16).transpose(2, 0, 1), PLANAR, COLOUR),
        ((GREY / 255).astype("f2"), {}, GREY),
        (COLOUR / 255, {"photometric": "rgb"}, COLOUR),
        ((at_depth(GREY, 16) - 32768.0).astype("i2"), {}, GREY),
        ((GREY - 128.0).astype("i1"), {}, GREY),
        (np.rot90(at_depth(GREY, 16)), {"extratags": [(274, "H", 1, 6)]}, GREY),
    ],
)
def test_a_tiff_is_read_by_value(values, options, levels, saving, tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", values, **options, **saving)
    assert_reads_as(tmp_path / "x.tif", levels)


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits"])
@pytest.mark.parametrize("values", [GREY, at_depth(GREY, 16), GREY / np.float32(255)])
def test_a_tiff_that_libtiff_compressed(values, compression, tmp_path):
    Image.fromarray(values).save(tmp_path / "x.tif", compression=compression)
    assert_reads_as(tmp_path / "x.tif", GREY)
    with tifffile.TiffFile(tmp_path / "x.tif", mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(0)
    assert_reads_as(tmp_path / "x.tif", 255 - GREY)


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (GREY.astype("i2") * 16 - 1024, {}, "ambiguous.*int16"),
        (GREY * np.float32(3), {}, "ambiguous.*float32"),
        (GREY * np.float32("nan"), {}, "NaN"),
        (np.stack([GREY] * 5), {}, "stack of 5 pages"),
        (np.stack([GREY] * 5), {"metadata": None}, "stack of 5 pages"),
        (np.stack([GREY] * 5), {"imagej": True, "truncate": True}, "stack of 5 pages"),
        (np.stack([GREY] * 5), {"volumetric": True, "tile": (16, 16)}, "stack of 5 pages"),
        (np.dstack([GREY] * 5), {"planarconfig": "contig"}, "5 channels"),
    ],
)
def test_a_tiff_is_refused_with_the_cause(values, options, cause, tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", values, photometric="minisblack", **options)
    with pytest.raises(bicam.BicamError, match=rf"x\.tif.*{cause}"):
        read_photo(tmp_path / "x.tif")


@pytest.mark.parametrize("steps", [(1, 2, 4), (4, 1)], ids=["pyramid", "thumbnail first"])
def test_smaller_copies_are_no_stack(steps, tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as tiff:
        for step in steps:
            tiff.write(COLOUR[::step, ::step], metadata=None)
    assert_reads_as(tmp_path / "x.tif", COLOUR)


def exif_with(*entries):
    """Orientation 6, then entries of a tag, a type, a count and four bytes."""
    entries = [(274, 3, 1, b"\6"), *entries]
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "turns"),
    [
        (exif_with((282, 2, 3, b"72")), -1),  # A resolution as text.
        (exif_with((34665, 4, 1, b"\xff\xff")), -1),  # A pointer past the end.
        (b"Exif\0\0nonsense", 0),
    ],
)
def test_a_bad_exif_tag_refuses_neither_a_photo_nor_its_boxes(exif, turns, kind, tmp_path):
    (case,) = cases_of(open_dataset(make_imagenet(tmp_path)), slice(1))
    path, boxes = case.samples[0].path, np.asarray(case.regions())
    noise_photo().save(path, kind, exif=exif)
    assert np.array_equal(read_photo(path), np.rot90(Image.open(path), turns))
    assert np.array_equal(case.regions(), np.rot90(boxes, turns))


def test_boxes_fit_a_tiff_that_pillow_cannot_open(tmp_path):
    (case,) = cases_of(open_dataset(make_imagenet(tmp_path)), slice(1))
    boxes = np.asarray(case.regions())
    tifffile.imwrite(case.samples[0].path, COLOUR / 255, photometric="rgb")
    assert np.array_equal(case.regions(), boxes)


def test_transparency_goes_on_the_background(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 100, 0)).save(tmp_path / "a.png")
    Image.new("P", (2, 2)).save(tmp_path / "p.png", transparency=0)
    assert all(
        np.asarray(read_photo(tmp_path / name, None, (255,) * 3)).min() == 255
        for name in ("a.png", "p.png")
    )


def test_every_form_of_a_photo_gives_one_result(model, photo):
    array = np.array(Image.open(photo))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    values = bicam.explain(
        model, [photo, str(photo), Image.open(photo), array, tensor, tensor[None]]
    ).values
    assert torch.allclose(values, values[:1].expand(6, -1, -1, -1), atol=1e-6)
    with pytest.raises(bicam.BicamError, match="ambiguous"):
        bicam.explain(model, array / 255)


@pytest.mark.parametrize("keep", [0, 10, 300])
def test_a_broken_file_is_named(keep, photo):
    photo.write_bytes(photo.read_bytes()[:keep])
    with pytest.raises(bicam.BicamError, match=r"photo\.png"):
        read_photo(photo)


def test_a_huge_image_is_refused_from_its_header(photo):
    content, limit = photo.read_bytes(), Image.MAX_IMAGE_PIXELS
    header = b"IHDR" + struct.pack(">II", 20_000, 13_000) + content[24:29]
    photo.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(bicam.BicamError, match="250 megapixels"):
        read_photo(photo)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_a_folder_is_walked_without_hidden_files_or_loops(tmp_path):
    wanted = [save_photo(tmp_path / "a" / "x.JPG"), save_photo(tmp_path / "b.png")]
    save_photo(tmp_path / ".cache" / "y.png")
    (tmp_path / "._b.png").touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == wanted


@given(st.integers(1, 9), st.integers(1, 9), st.integers(9, 80), st.integers(9, 80))
def test_projection_is_bilinear_upsampling(rows, cols, height, width):
    values = torch.randn(rows, cols, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(values[None, None], (height, width), mode="bilinear")[0, 0]
    assert np.allclose(Geometry.whole(height, width).project(values.numpy()), expected, atol=1e-4)


@given(st.integers(60, 300), st.integers(60, 300), st.integers(32, 48))
def test_a_cropped_view_projects_back_onto_the_photo(height, width, size):
    ramps = np.zeros((height, width, 3), np.uint8)
    ramps[..., 0], ramps[..., 1] = np.linspace(0, 255, height)[:, None], np.linspace(0, 255, width)
    pixels, geometry = bicam.Preprocess(size, 32).pixels(Image.fromarray(ramps))
    seen = geometry.project(np.ones((2, 2), np.float32)) > 0
    assert seen.mean() == pytest.approx(
        32**2 / size**2 * min(height, width) / max(height, width), rel=0.1
    )
    for channel in (0, 1):
        back = geometry.project(pixels[channel].float().numpy())
        assert np.abs(back - ramps[..., channel])[seen].max() < 7
