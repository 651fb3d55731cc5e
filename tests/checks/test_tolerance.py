"""How far results may move, by what the steps declare or the user sets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pipeline.checks.tolerance import BF16, EXACT, FP16, INT8, OTHER_RUNTIME, ROUNDING, UserTolerance, measure
from tests.checks.chains import check, failure, scale
from tests.models import dense_model

TOLERANCES = [EXACT, ROUNDING, OTHER_RUNTIME, FP16, BF16, INT8, UserTolerance(1e9, 1e9), UserTolerance(0.1, None)]
VALUES = arrays(np.float32, (3, 40), elements=st.floats(-1000, 1000, width=32))


@pytest.mark.parametrize("tolerance", TOLERANCES)
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_never_equal_a_number(tolerance, odd):
    plain, spoilt = np.float32([1, 2, 3]), np.float32([1, odd, 3])
    assert measure(plain, spoilt, tolerance).lost_number
    assert measure(spoilt, plain, tolerance).lost_number
    assert not measure(spoilt, spoilt.copy(), tolerance).fault
    assert measure(spoilt, np.float32([1, odd, 3e20]), tolerance).fault


@pytest.mark.parametrize("tolerance", TOLERANCES)
def test_shapes_are_not_broadcast(tolerance):
    assert measure(np.ones((1, 3)), np.ones(3), tolerance).fault == "has shape [3] instead of [1, 3]"


def test_integers_are_exact_at_any_grade():
    assert measure(np.int64([2**60]), np.int64([2**60 + 1]), INT8).fault


def test_boxes_in_pixels_do_not_hide_an_error_in_the_scores_beside_them():
    expected = np.stack([np.full(100, 640, np.float32), np.full(100, 0.9, np.float32)])
    assert measure(expected, expected * np.float32([[1], [1.02]]), ROUNDING).fault


@given(VALUES)
def test_rounding_to_a_type_is_within_its_grade(values):
    assert not measure(values, values.astype(np.float16), FP16).fault
    assert not measure(values, values * np.float32(1 + 2**-22), ROUNDING).fault


@given(VALUES, VALUES)
def test_rtol_with_atol_means_what_it_means_in_numpy(expected, actual):
    assert (not measure(expected, actual, UserTolerance(0.5, 300)).fault) == np.allclose(actual, expected, 0.5, 300)


def test_a_step_gets_the_tolerance_that_it_declares(tmp_path):
    assert "no difference is allowed" in failure(tmp_path, dense_model(), scale("w", 1 + 2e-7)).what
    assert check(tmp_path, dense_model(), scale("w", 1 + 2e-7, "rounding"))["verdict"] == "close"
    assert failure(tmp_path, dense_model(), scale("w", 1.001, "rounding")).what.startswith("step 1")
    assert check(tmp_path, dense_model(), scale("w", 1.001, "precision"))["verdict"] == "close"


def test_the_user_can_widen_and_narrow_the_tolerance(tmp_path):
    assert check(tmp_path, dense_model(), scale("w"), rtol=0.03)["verdict"] == "close"
    assert check(tmp_path, dense_model(), scale("w"), atol=1)["verdict"] == "close"
    assert "rtol and atol" in failure(tmp_path, dense_model(), scale("w", 1.001, "precision"), atol=1e-6).what


def test_the_users_tolerance_is_for_all_steps_together(tmp_path):
    assert "step 2" in failure(tmp_path, dense_model(), scale("w"), scale("w"), rtol=0.03).what
