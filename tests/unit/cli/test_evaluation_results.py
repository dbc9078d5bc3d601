"""`rollmesh eval` does not overwrite a run's results."""

import pytest

from rollmesh.errors import InputError
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.run_metadata import RunMetadata, write_run_metadata
from rollmesh_cli.launcher.evaluation_results import protect_results


def test_eval_spares_a_runs_first_evaluation_which_a_repaired_run_repeats(job):
    folder, config = RunDir(job.run_dir), job.load()
    write_run_metadata(folder.metadata, RunMetadata(run_id="run", config=config))
    no_steps = config.model_copy(update={"run": config.run.model_copy(update={"steps": 0})})
    protect_results(folder, no_steps)
    folder.evals.write_text('{"name": "heldout", "step": 0}\n')
    protect_results(folder, config)
    with pytest.raises(InputError, match="already holds a run; choose another"):
        protect_results(folder, no_steps)
