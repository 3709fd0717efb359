import struct
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import noise_photo, save_photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import bicam
from bicam.images import Geometry, find_images, read_photo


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


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bits_are_scaled(suffix, tmp_path):
    grey = np.asarray(ImageOps.grayscale(noise_photo()))
    Image.fromarray(grey.astype(np.uint16) * 257).save(path := tmp_path / f"x.{suffix}")
    assert np.array_equal(np.asarray(read_photo(path))[..., 1], grey)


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
