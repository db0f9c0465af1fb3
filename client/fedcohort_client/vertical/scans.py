"""Turns a NIfTI file into axial slices, the same whichever way the file is oriented."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from PIL import Image

from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_strategies.designs.vertical.study import Scan

MAX_VOXELS = 2**28
MAX_PIXEL_BYTES = 2**33
_PROBLEMS_SHOWN = 20
_UNREADABLE = OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError


def read_scans(scan: Scan, paths: list[Path | None]) -> Array:
    """Read each row's scan, or raise one InputError that names the bad files.

    Returns [row, channel, height, width] from 0 to 255, which is all 0 for a row with no scan.
    """
    shape = len(paths), len(scan.slices), scan.size, scan.size
    if np.prod(shape) > MAX_PIXEL_BYTES:
        raise InputError(
            f"{len(paths):,} scans of size {scan.size} are more than {MAX_PIXEL_BYTES >> 30} GB."
        )
    images = np.zeros(shape, np.uint8)

    def load(row: int) -> str:
        """Fill in the row's image, and return what prevented that, if anything."""
        try:
            if path := paths[row]:
                images[row] = slices(scan, path)
        except FileNotFoundError:
            return f"The scan {paths[row]} does not exist."
        except _UNREADABLE as error:
            reason = str(error).splitlines()[0].rstrip(".")
            return f"The scan {paths[row]} cannot be used: {reason}."
        return ""

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        problem_of_row = list(pool.map(load, range(len(paths))))
    problems = [problem for problem in dict.fromkeys(problem_of_row) if problem]
    if problems:
        lines = problems[:_PROBLEMS_SHOWN]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"So it is with {len(problems) - _PROBLEMS_SHOWN:,} more.")
        raise InputError("\n".join(lines))
    return images


def slices(scan: Scan, path: Path) -> Array:
    """Cut a scan's axial slices, with the front at the top and square pixels.

    Returns [channel, height, width], with a channel for each slice.
    """
    volume, spacing = _upright(scan, path)
    depth = volume.shape[2]
    levels: Array = np.minimum(np.multiply(scan.slices, depth).astype(int), depth - 1)
    front_first: Array = volume[:, ::-1, levels].T.astype(np.float32)
    planes: Array = np.nan_to_num(front_first, posinf=0, neginf=0)
    low, high = np.percentile(planes, [0.5, 99.5])
    if not high > low:
        raise ValueError("its slices are blank")
    brightness: Array = np.clip((planes - low) / (high - low), 0, 1)
    extent: Array = np.multiply(volume.shape[:2], spacing[:2])
    pixels: Array = np.rint(extent / extent.max() * scan.size)
    width, height = np.maximum(pixels, 1).astype(int).tolist()
    top = (scan.size - height) // 2
    left = (scan.size - width) // 2
    channels = np.zeros((len(planes), scan.size, scan.size), np.uint8)
    for channel, plane in zip(channels, brightness, strict=True):
        resized = Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR)
        channel[top : top + height, left : left + width] = np.rint(np.asarray(resized) * 255)
    return channels


def _upright(scan: Scan, path: Path) -> tuple[Array, Array]:
    """Return the voxels with axes to the right, front and top, and a voxel's size along each."""
    image = nibabel.load(path)
    if not isinstance(image, nibabel.AnalyzeImage):
        raise ValueError("it is not NIfTI")
    shape = image.shape
    header = image.header
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise ValueError("it is not a volume")
    if (volumes := int(np.prod(shape[3:]))) != 1:
        raise ValueError(f"it is 4D, with {volumes} volumes. Save the one to use as its own file")
    if np.prod(shape, dtype=float) > MAX_VOXELS or image.get_data_dtype().kind not in "iuf":
        raise ValueError(f"it must hold at most {MAX_VOXELS:,} voxels, of one real number each")
    if header.get("sform_code") or header.get("qform_code"):
        axes = orientations.io_orientation(image.affine)
        spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
    elif scan.orientation:
        axes = orientations.axcodes2ornt(scan.orientation)
        spacing = np.array(header.get_zooms())
    else:
        raise ValueError("its header has no orientation. Give the scan's orientation in the study")
    new_axis = axes[:, 0]
    if sorted(new_axis) != [0, 1, 2] or not (spacing[:3] > 0).all():
        raise ValueError("its orientation or voxel size is impossible")
    voxels = np.asarray(image.dataobj).reshape(shape[:3])
    return orientations.apply_orientation(voxels, axes), spacing[np.argsort(new_axis)]
