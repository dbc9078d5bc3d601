"""`rollmesh check` and config errors show no key."""

import pytest

from rollmesh.errors import InputError
from rollmesh_cli.commands.check.job import print_as_json, print_summary


def test_check_and_validation_show_no_key(job, capsys):
    url = "reward.function=https://ada:hunter1@h.test/score?code=hunter2"
    config = job.load(
        url, "reward.kwargs.api_key=hunter3", "algorithm.kwargs={api_key='hunter4', tau=2}"
    )
    print_as_json(config, None)
    print_summary(config, None)
    assert "hunter" not in (shown := capsys.readouterr().out) and shown.count("h.test/score") == 2
    assert "loss decoupled_ppo, api_key = " in shown and "tau = 2" in shown
    for mistake in ('reward.kwargs={"api_key": "hunter3"}', 'reward.parts={api_key="hunter3"}'):
        with pytest.raises(InputError, match=r"reward\.") as error:
            job.load(mistake)
        assert "hunter" not in str(error.value)
