import signal

import pytest
import torch
from making import assert_succeeded, run_ranks
from torch_front import training


def assert_same_weights(got, expected, what):
    assert (expected - training.weights_of(training.new_model())).abs().max() > 0.01
    assert (got - expected).abs().max() < 1e-6, what


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_train_and_evaluate_as_one_process_does(tmp_path, world_size):
    assert_succeeded(run_ranks(world_size, training.__file__, "all", tmp_path))
    expected = [training.plain(*case) for case in training.CASES]
    for rank in range(world_size):
        results = torch.load(tmp_path / f"{rank}.pt")
        for framework in ("ddp", "accelerate", "lightning"):
            for got, wanted, case in zip(results[framework], expected, training.CASES, strict=True):
                assert_same_weights(got, wanted, (framework, case))
        for checkpoint, got in results["resumed"].items():
            assert_same_weights(got, training.plain(*training.LONG_CASE), checkpoint)
        assert results["evaluated"].tolist() == list(range(0, 20, 2))


def test_a_job_killed_on_3_ranks_and_resumed_on_2_ends_as_if_it_had_run_through(tmp_path):
    killed = run_ranks(3, training.__file__, "killed", tmp_path)
    assert -signal.SIGKILL in [rank.returncode for rank in killed]
    assert torch.load(tmp_path / "checkpoint.pt")["loader"]["rows"] == 24
    assert not (tmp_path / "0.pt").exists()
    assert_succeeded(run_ranks(2, training.__file__, "killed", tmp_path))
    expected = training.plain(*training.LONG_CASE)
    for rank in range(2):
        assert_same_weights(torch.load(tmp_path / f"{rank}.pt"), expected, rank)
