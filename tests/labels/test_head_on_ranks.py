import torch
from labels import ranks_job
from making import assert_succeeded, run_ranks

import ladle


def test_three_ranks_keep_identical_rows_and_train_as_one_process_does(tmp_path):
    assert_succeeded(run_ranks(3, ranks_job.__file__, tmp_path))
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(3)]
    alone = [ranks_job.train(*case) for case in ranks_job.CASES]
    vocab = ladle.Vocab(tmp_path / "labels.db")
    for rank, result in enumerate(results):
        torch.testing.assert_close(result["trained"], results[0]["trained"], rtol=0, atol=0)
        torch.testing.assert_close(result["trained"], alone, rtol=1e-5, atol=1e-5)
        bodies = [state["body.weight"] for state in alone]
        torch.testing.assert_close(result["sharded"], bodies, rtol=1e-5, atol=1e-5)
        assert "rank 1 differs" in result["other seed"]
        assert "not be negative" in result["negative id"]
        assert (result["no rows"], result["own group"]) == ([7], [rank])
        assert vocab.decode(result["vocab"]) == [rank, "shared"]
