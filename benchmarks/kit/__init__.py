"""Models that go to deepmd-kit and LAMMPS, and come from there."""
