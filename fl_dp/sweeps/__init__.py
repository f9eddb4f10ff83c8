"""Sweeps that outlive their failed jobs, under any of Hydra's launchers.

A job may run on another machine, and only the sweeper gets what it returns. So each job
leaves a note in the sweep's folder, and the process that began the sweep gathers them at its end.
"""

from fl_dp.sweeps.conclusion import concluding
from fl_dp.sweeps.job import run_job
from fl_dp.sweeps.start import SweepStart

__all__ = ["SweepStart", "concluding", "run_job"]
