"""The command line without the survey and the probes, which take ten seconds for each class.

It serves tests of the ordinary trial. A bug that such a test expects must be found by that trial alone.
"""

from durabench.cli.app import main
from durabench.runs import run_faults

if __name__ == "__main__":
    assert run_faults.survey_jobs
    run_faults.survey_jobs = lambda candidate: []
    run_faults._PROBES.clear()
    main()
