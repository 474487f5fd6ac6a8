"""`ModelFile` validates every entry that it returns, and its errors say what is wrong."""

import numpy as np
import pytest

from mixvox.errors import MixvoxError
from mixvox.models.file import ModelFile

MODEL = ModelFile.from_arrays("test", {"matrix": np.full((2, 3), 5.0), "infinite": np.array([np.inf])}, gain=7)


def test_getters_return_valid_entries():
    assert MODEL.get_bounded_array("matrix", 0, 5, 2, range(1, 4)).tolist() == [[5, 5, 5]] * 2
    assert MODEL.get_number("gain", 0, 7) == 7


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: MODEL.get_array("absent", np.float64), "'absent': the array is missing"),
        (lambda: MODEL.get_array("matrix", np.float64, 2, range(1, 3)), "expected shape (2, 1 to 2), got (2, 3)"),
        (lambda: MODEL.get_array("matrix", np.float64, 2), "expected shape (2), got (2, 3)"),
        (lambda: MODEL.get_array("matrix", np.int16, 2, 3), "expected int16, got float64"),
        (lambda: MODEL.get_array("infinite", np.float64, 1), "it contains NaN or infinity"),
        (lambda: MODEL.get_bounded_array("matrix", 0, 1, 2, 3), "expected values from 0 to 1, got 5 to 5"),
        (lambda: MODEL.get_number("gain", 0, 1), "'gain': expected a number from 0 to 1, got 7"),
        (lambda: MODEL.get_number("absent", 0, 1), "got None"),
    ],
)
def test_getters_reject_invalid_entry_and_name_cause(call, expected_message):
    with pytest.raises(MixvoxError, match=f"model {MODEL.hash} has no valid") as error_info:
        call()
    assert str(error_info.value).endswith(expected_message)
