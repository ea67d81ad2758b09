"""Arrays that frameworks spread over devices and processes."""

import socket

import numpy as np
import pytest

from tests.support import needs


def test_jax_arrays_are_saved_by_shard_and_read_by_the_boxes_that_a_sharding_needs(run_job):
    eight_devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}

    (found,) = run_job("jax_shardings", [], env=eight_devices)

    assert found["pieces"] == [[[0, 0], [4, 12]], [[4, 0], [4, 12]]]
    assert found["read"] == [[[0, column], [8, 3]] for column in (0, 3, 6, 9)]
    assert "cannot divide a tensor of shape (8, 12)" in found["refusal"]


def test_two_jax_processes_save_their_rows_and_read_their_columns(run_job):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    two_devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}

    held = run_job("jax_ranks", [0, address], [1, address], env=two_devices)

    halves = np.hsplit(np.arange(32).reshape(4, 8), 2)
    assert held == [[half.tolist()] * 2 for half in halves]


def test_a_model_saved_on_four_ranks_with_fsdp_and_tensor_parallelism_resumes_on_any_number(
    run_job, loft, tmp_path
):
    needs.module("torch")

    (found,) = run_job("torch_ranks", [tmp_path / "meeting"], env={"GLOO_SOCKET_IFNAME": "lo"})

    saved = found["saved"]
    assert found["4"]["losses"] == saved["losses"]
    for size in "421":
        assert found[size]["weights"] == saved["weights"]
        assert found[size]["losses"] == pytest.approx(saved["losses"], rel=1e-4)
        assert found[size]["seeds"] == [100, 101, 102, 103]
    for refusal in found["4"]["refusals"] + found["2"]["refusals"]:
        assert "get_optimizer_state_dict(model, optimizer) first" in refusal
    assert "cannot be stored as rectangular slices" in saved["scattered"]
    whole = [array.tolist() for array in loft.load("spread")]
    assert whole == [np.arange(15).reshape(5, 3).tolist(), [[1]]] * 3
