import numpy as np
import pytest
import torch

from fedcohort import InputError
from synthetic import QUICK_MLP, hospitals, pool, run, study


@pytest.mark.parametrize(
    ("device", "message"), [("tpu", "must be cpu"), ("cuda:99", "finds no GPU")]
)
def test_a_device_that_is_not_there_is_refused(device, message):
    with pytest.raises(InputError, match=message):
        run(study(), hospitals(), device=device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_matches_the_cpu(scans):
    import vertical

    sites, models = hospitals(), {"m": QUICK_MLP | {"optimizer": "adam"}}
    private = study({"m": QUICK_MLP | {"batch_size": 32}}) | {"privacy": {"epsilon": 4}}
    table, data = vertical.with_scans(scans, train_encoder=True)
    for study_table, given, new in (
        (study(models), sites, pool(sites)),
        (private, sites, pool(sites)),
        (table, data, data),
    ):
        risks = (
            run(study_table, given, device=device).models["m"].risk(new)
            for device in ("cpu", "cuda")
        )
        np.testing.assert_allclose(*risks, atol=1e-3)
