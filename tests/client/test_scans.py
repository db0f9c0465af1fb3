import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest

import synthetic
import vertical
from fedcohort import InputError, examples
from fedcohort.simulating.site_data import read_parties
from fedcohort_client.vertical.party_rows import read_party
from fedcohort_client.vertical.scans import read_scans
from fedcohort_strategies.designs.vertical.study import Scan
from fedcohort_strategies.studies import read_study

SCAN = Scan(type="scan", size=64)


def saved(folder, image, name="scan.nii.gz"):
    nibabel.save(image, folder / name)
    return folder / name


def test_byte_order_and_orientation_change_nothing(public_data, tmp_path):
    path = public_data / "nifti-oddities" / "anatomical.nii"
    image = nibabel.load(path)
    assert image.get_data_dtype().byteorder == ">"
    native = nibabel.Nifti1Image(np.asarray(image.dataobj).astype("<f4"), image.affine)
    turned = native.as_reoriented([[2, -1], [0, 1], [1, -1]])
    single = nibabel.Nifti1Pair(np.asarray(native.dataobj)[..., None], image.affine)
    others = {"native.nii": native, "turned.nii.gz": turned, "single.hdr": single}
    expected, *resaved_scans = read_scans(
        SCAN, [path, *(saved(tmp_path, i, n) for n, i in others.items())]
    )
    assert expected.std() > 30
    for resaved_scan in resaved_scans:
        np.testing.assert_array_equal(resaved_scan, expected)


def test_slices_are_axial_by_height_with_the_front_on_top(tmp_path):
    volume = np.zeros((20, 20, 100), np.float32)
    volume[10:, 10:, 62] = 1
    ((low, middle, high),) = read_scans(
        SCAN, [saved(tmp_path, nibabel.Nifti1Image(volume, np.eye(4)))]
    )
    assert (low.max(), high.max(), middle[:30, 34:].min(), middle[34:].max()) == (0, 0, 255, 0)


def test_each_bad_file_is_named_at_once(public_data, tmp_path):
    oddities = public_data / "nifti-oddities"
    whole = sorted((public_data / "ixi" / "scans").iterdir())[0].read_bytes()
    (tmp_path / "cut.nii.gz").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "cut.nii").write_bytes((oddities / "anatomical.nii").read_bytes()[:-10])
    (tmp_path / "text.nii").write_text("not a scan")
    saved(tmp_path, nibabel.Nifti1Image(np.arange(64.0).reshape(4, 4, 4), None), "adrift.nii")
    paths = [*tmp_path.iterdir(), tmp_path / "absent.nii", oddities / "example4d.nii.gz"]
    with pytest.raises(InputError) as error:
        read_scans(SCAN, paths)
    lines = str(error.value).splitlines()
    assert [str(path) in line for path, line in zip(paths, lines, strict=True)] == [True] * 6
    assert "4D, with 2 volumes" in lines[-1]
    assert read_scans(
        SCAN.model_copy(update={"orientation": "RAS"}), [tmp_path / "adrift.nii"]
    ).any()


def test_a_folder_is_read_by_its_pattern(scans, tmp_path):
    table, data = vertical.with_scans(scans)
    table["features"]["t1"]["files"] = "{subject}-*.nii.gz"
    shutil.copytree(scans / "scans", tmp_path / "part 1")
    study = synthetic.parse(table)
    listed, named = (read_party(study, "imaging", source) for source in (tmp_path, data["imaging"]))
    assert listed.digest == named.digest


def test_the_oasis_study_reads_synthetic_files_in_its_owners_layout(tmp_path):
    (study,), _ = examples.write("oasis-2", tmp_path)
    visits = pd.DataFrame(
        {"Subject ID": ["OAS2_0001", "OAS2_0001", "OAS2_0002"], "Visit": [1, 2, 1]}
    )
    others = {
        "Group": "Demented",
        "M/F": "M",
        "Age": 80,
        "EDUC": 12,
        "SES": [2, 2, None],
        "MMSE": 23,
    }
    others |= {"CDR": 0.5, "eTIV": 1678.29, "nWBV": 0.736, "ASF": 1.046}
    visits.assign(**others).to_excel(tmp_path / "demographics.xlsx", index=False)
    image = nibabel.Nifti1Pair(np.arange(512, dtype="i2").reshape(8, 8, 8, 1), np.eye(4))
    for subject, visit in visits.values:
        (raw := tmp_path / "raw" / "OAS2_RAW_PART1" / f"{subject}_MR{visit}" / "RAW").mkdir(
            parents=True
        )
        for scan in (1, 2):
            nibabel.save(image, raw / f"mpr-{scan}.nifti.hdr")
    data = {"clinic": tmp_path / "demographics.xlsx", "imaging": tmp_path / "raw"}
    clinic, imaging = read_parties(read_study(study), data).values()
    assert imaging.keys == np.repeat(clinic.keys, 2).tolist()
    assert "CDR" not in read_study(study).features
