import subprocess
import sys

from helpers import ENV, ROOT


def test_an_optimiser_starts_under_the_fixtures_without_the_other_files_imports():
    """As with `pytest tests/test_appendix.py`, where nothing has loaded torch's compiler yet."""
    test = "tests/test_appendix.py::test_more_clusters_than_dimensions_can_be_white_and_centred"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, cwd=ROOT, env=ENV, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout
