"""From a NIfTI file to three axial slices, the same whichever way the file is oriented."""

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

MAX_VOXELS, MAX_PIXEL_BYTES = 2**28, 2**33
_SHOWN = 20
_UNREADABLE = OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError


def read_scans(scan: Scan, paths: list[Path | None]) -> Array:
    """[row, channel, height, width] from 0 to 255. Raises InputError that names every bad file."""
    shape = len(paths), len(scan.slices), scan.size, scan.size
    if np.prod(shape) > MAX_PIXEL_BYTES:
        raise InputError(
            f"{len(paths):,} scans of size {scan.size} are more than {MAX_PIXEL_BYTES >> 30} GB."
        )
    images = np.zeros(shape, np.uint8)

    def problem(row: int) -> str:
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
        problems = list(dict.fromkeys(filter(None, pool.map(problem, range(len(paths))))))
    if problems:
        more = [f"So it is with {len(problems) - _SHOWN:,} more."] * (len(problems) > _SHOWN)
        raise InputError("\n".join([*problems[:_SHOWN], *more]))
    return images


def slices(scan: Scan, path: Path) -> Array:
    """[channel, height, width], with the front at the top and square pixels."""
    volume, spacing = _upright(scan, path)
    heights = np.minimum(np.multiply(scan.slices, volume.shape[2]).astype(int), volume.shape[2] - 1)
    planes = np.nan_to_num(volume[:, ::-1, heights].T.astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(planes, [0.5, 99.5])
    if not high > low:
        raise ValueError("its slices are blank")
    extent = np.multiply(volume.shape[:2], spacing[:2])
    width, height = np.maximum(np.rint(extent / extent.max() * scan.size), 1).astype(int).tolist()
    top, left = (scan.size - height) // 2, (scan.size - width) // 2
    found = np.zeros((len(planes), scan.size, scan.size), np.uint8)
    for channel, plane in zip(found, np.clip((planes - low) / (high - low), 0, 1), strict=True):
        resized = Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR)
        channel[top : top + height, left : left + width] = np.rint(np.asarray(resized) * 255)
    return found


def _upright(scan: Scan, path: Path) -> tuple[Array, Array]:
    """The voxels with axes to the right, front and top; and the size of one."""
    image = nibabel.load(path)
    if not isinstance(image, nibabel.AnalyzeImage):
        raise ValueError("it is not NIfTI")
    shape, header = image.shape, image.header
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
        axes, spacing = orientations.axcodes2ornt(scan.orientation), np.array(header.get_zooms())
    else:
        raise ValueError("its header has no orientation. Give the scan's orientation in the study")
    if sorted(axes[:, 0]) != [0, 1, 2] or not (spacing[:3] > 0).all():
        raise ValueError("its orientation or voxel size is impossible")
    voxels = np.asarray(image.dataobj).reshape(shape[:3])
    return orientations.apply_orientation(voxels, axes), spacing[np.argsort(axes[:, 0])]
