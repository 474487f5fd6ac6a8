import numpy as np
import pytest

from mixvox.kernels.integer_layers import (
    LINEAR,
    RELU,
    apply_to_groups,
    apply_to_rows,
    compute_log2_q8,
    pack_group_layer,
    pack_row_layer,
)

RANDOM = np.random.default_rng(0)


def generate_values(max_value, *shape):
    return RANDOM.integers(-max_value, max_value, shape).astype(np.int16)


def apply_reference_layer(weights, inputs, activation):
    sums = inputs.astype(int) @ weights[:-1].astype(int) + 256 * weights[-1].astype(int) + 2048
    return np.clip(sums.astype(np.int32) >> 12, activation, 32767)


@pytest.mark.parametrize("max_value", [2000, 32768], ids=["ordinary", "overflowing"])
@pytest.mark.parametrize("activation", [LINEAR, RELU])
def test_row_layer_matches_reference(max_value, activation):
    weights, inputs, out = (
        generate_values(max_value, 38, 44),
        generate_values(max_value, 35, 38),
        np.zeros((35, 70), np.int16),
    )
    apply_to_rows(pack_row_layer(weights), inputs, out, activation)
    np.testing.assert_array_equal(out[:, :44], apply_reference_layer(weights, inputs[:, :37], activation))
    assert not out[:, 44:].any()
    with pytest.raises(ValueError, match="do not match"):
        apply_to_rows(pack_row_layer(weights), inputs[:, :36].copy(), out, activation)


def test_group_layer_changes_only_the_selected_groups():
    weights, planes, groups = generate_values(9000, 6, 8), generate_values(9000, 6, 96), np.array([0, 2, 3])
    input_offsets, original_planes = [14, 15, 16, 96 + 17, 96 + 19], planes.copy()
    apply_to_groups(pack_group_layer(weights, input_offsets, output_offset=2 * 96 + 16), planes, groups, RELU)
    for even in range(0, 64, 2):
        pair = slice(16 + even, 18 + even)
        expected = apply_reference_layer(weights, original_planes.ravel()[np.add(input_offsets, even)], RELU).reshape(
            4, 2
        )
        np.testing.assert_array_equal(planes[2:, pair], expected if even // 16 in groups else original_planes[2:, pair])


def test_log2_is_within_its_documented_error():
    values = np.unique(np.geomspace(1, 2**24 - 1, 3000).astype(int))
    assert np.abs([compute_log2_q8(value) for value in values] - 256 * np.log2(values)).max() <= 5
